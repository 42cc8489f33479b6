"""CRC-32C, with Castagnoli's polynomial. It is in Python, and so only for indexes, never for a tensor's data."""

from functools import cache

_REVERSED_POLYNOMIAL = 0x82F63B78


@cache
def _table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ _REVERSED_POLYNOMIAL * (crc & 1) for crc in table]
    return table


def crc32c(data: bytes) -> int:
    table, crc = _table(), 0xFFFFFFFF
    for byte in data:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    return crc ^ 0xFFFFFFFF
