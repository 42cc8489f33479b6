"""CRC-32C, with Castagnoli's polynomial. As in zlib, a polynomial's highest bit is its constant term."""

from functools import lru_cache

from tensorsmith._native import crc32c as crc32c

_POLYNOMIAL = 0x82F63B78
_ONE, _X_TO_THE_8 = 1 << 31, 1 << 23


def _product(a: int, b: int) -> int:
    product = 0
    for degree in range(32):
        if a & _ONE >> degree:
            product ^= b
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product


@lru_cache(maxsize=256)
def _shift(nbytes: int) -> int:
    """x to the power of that many bytes' bits."""
    if nbytes < 2:
        return _X_TO_THE_8 if nbytes else _ONE
    return _product(_shift(nbytes // 2), _shift(nbytes - nbytes // 2))


def combine(first: int, second: int, second_bytes: int) -> int:
    """The CRC of two stretches together, from that of each."""
    return _product(first, _shift(second_bytes)) ^ second
