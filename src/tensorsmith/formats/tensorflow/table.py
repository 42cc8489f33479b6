"""LevelDB's sorted table, in which TensorFlow keeps an index, or a whole checkpoint of the old kind.

    data blocks | the block that lists them | a footer of 48 bytes, which says where that is and ends with MAGIC

A block is records, the offsets of some of them, and the count of those. After it come a byte that names its
compression, and a masked CRC-32C. A record is three varints, the end of its key and its value. The varints are how
much of the key it shares with the one before, and the lengths of the other two parts.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorsmith.base import limits
from tensorsmith.errors import FormatError
from tensorsmith.formats.protobuf import BYTES, Field, Wire, varint_in
from tensorsmith.formats.tensorflow.signs import FOOTER_BYTES, has_footer
from tensorsmith.storage.base import InMemory, Storage
from tensorsmith.storage.crc32c import crc32c

_TRAILER_BYTES = 5
_PLAIN, _SNAPPY = 0, 1
_LONGEST_LENGTHS = 15  # three varints of 32 bits
_BYTES_IN_A_STEP = 8


def unmasked(stored: int) -> int:
    """LevelDB stores a CRC rotated and shifted, since that of data which has CRCs in it would be weak."""
    rotated = (stored - 0xA282EAD8) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def _from_snappy(data: bytes, steps: limits.Budget, text_bytes: limits.Budget) -> bytes:
    """The decoded size, and then elements that each have bytes, or repeat earlier ones. A tag's low bits say which."""
    size, position = varint_in(data, 0)
    text_bytes.spend(size)
    out = bytearray()
    while position < len(data) and len(out) < size:
        steps.spend()
        upper, kind = divmod(data[position], 4)
        width = (max(0, upper - 59), 1, 2, 4)[kind]
        operand = int.from_bytes(data[position + 1 : position + 1 + width], "little")
        position += 1 + width
        if kind == 0:
            length = 1 + (operand if width else upper)
            out += data[position : position + length]
            position += length
            continue
        length, distance = (4 + upper % 8, upper // 8 * 256 + operand) if kind == 1 else (1 + upper, operand)
        if not 0 < distance <= len(out):
            raise ValueError("a Snappy block repeats bytes from before its start")
        start = len(out) - distance
        out += (out[start : start + length] * (1 + length // distance))[:length]  # which may overlap itself
    if len(out) != size or position != len(data):
        raise ValueError("a Snappy block has the wrong size")
    return bytes(out)


class Table:
    def __init__(self, storage: Storage) -> None:
        if not has_footer(storage):
            raise FormatError(
                f"{storage.path}: the file is truncated or damaged: it doesn't end as TensorFlow's tables do. "
                f"If it was downloaded, fetch it again."
            )
        self._file = Wire(storage)
        self.steps, self._text_bytes = self._file.steps, self._file.text_bytes
        footer = storage.read(storage.size - FOOTER_BYTES, FOOTER_BYTES)
        after_unused_handle = varint_in(footer, varint_in(footer, 0)[1])[1]
        listing = self._block(footer[after_unused_handle:], check=True)
        self._handles = [wire.content(value) for _, wire, value in self._records_in(listing)]

    def records(self, *, check: bool) -> Iterator[tuple[bytes, Wire, Field]]:
        """Each key, and where its value is. Unless they are checked or compressed, values stay in the file."""
        for handle in self._handles:
            yield from self._records_in(self._block(handle, check=check))

    def _block(self, handle: bytes, *, check: bool) -> Storage:
        offset, position = varint_in(handle, 0)
        size, storage = varint_in(handle, position)[0], self._file.storage
        trailer = storage.read(offset + size, _TRAILER_BYTES)
        self.steps.spend(30)
        if trailer[0] == _PLAIN and not check:
            return storage.window(offset, size)
        self.steps.spend(size // _BYTES_IN_A_STEP)
        data = storage.read(offset, size)
        if crc32c(data + trailer[:1]) != unmasked(int.from_bytes(trailer[1:], "little")):
            raise self._file.damaged(offset, "the block that starts there fails its CRC checksum")
        if trailer[0] not in (_PLAIN, _SNAPPY):
            raise self._file.damaged(offset, "the block that starts there has a compression that TensorFlow doesn't")
        if trailer[0] == _SNAPPY:
            data = _from_snappy(data, self.steps, self._text_bytes)
        return InMemory(storage.path, data)

    def _records_in(self, block: Storage) -> Iterator[tuple[bytes, Wire, Field]]:
        wire = Wire(block)
        wire.steps, wire.text_bytes = self.steps, self._text_bytes
        restarts = int.from_bytes(block.read(block.size - 4, 4), "little")
        end = block.size - 4 * (restarts + 1)
        block.require(0, end)
        key, position = b"", 0
        while position < end:
            lengths = wire.read(position, min(_LONGEST_LENGTHS, end - position))
            shared, used = varint_in(lengths, 0)
            unshared, used = varint_in(lengths, used)
            value_size, used = varint_in(lengths, used)
            start = position + used + unshared
            position = start + value_size
            if position > end or shared > len(key):
                raise ValueError("a record doesn't fit its block")
            self.steps.spend(3)
            self._text_bytes.spend(shared + unshared)
            key = key[:shared] + wire.read(start - unshared, unshared)
            yield key, wire, Field(0, BYTES, start, position)
