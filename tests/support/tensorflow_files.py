"""TensorFlow's files, written without it."""

import struct
from functools import cache
from pathlib import Path

import numpy as np

CODES = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "complex64": 8, "int64": 9, "bool": 10,
    "bfloat16": 14, "uint16": 17, "complex128": 18, "float16": 19, "uint32": 22, "uint64": 23, "float8_e5m2": 24,
    "float8_e4m3fn": 25, "float8_e4m3fnuz": 26, "float8_e5m2fnuz": 28,
}  # fmt: skip
STRING, VARIANT = 7, 21
SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_LANES = 1 << 14


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


@cache
def _after_zeros(count):
    """What so many zero bytes do to each bit of a CRC-32C's register."""
    if count == 1:
        bits = [1 << bit for bit in range(32)]
        for _ in range(8):
            bits = [crc >> 1 ^ (0x82F63B78 if crc & 1 else 0) for crc in bits]
        return np.array(bits, "u4")
    return _advanced(_after_zeros(count // 2), count - count // 2)


def _advanced(registers, count):
    return np.bitwise_xor.reduce((registers[:, None] >> np.arange(32, dtype="u4") & 1) * _after_zeros(count), axis=1)


@cache
def _word_tables(count):
    halves = np.arange(1 << 16, dtype="u4")
    return _advanced(halves, count), _advanced(halves << 16, count)


def masked_crc(data):
    """CRC-32C is linear, so each column of words is summed by itself, and the columns are then joined."""
    data = np.frombuffer(data, "u1")
    lanes = min(_LANES, 1 << (len(data) // 4).bit_length())
    words = np.concatenate([np.zeros(-len(data) % (4 * lanes) or 4 * lanes, "u1"), data]).view("<u4").reshape(-1, lanes)
    sums = words[0]
    for row in words[1:]:
        low, high = _word_tables(4 * lanes)
        sums = low.take(sums & 0xFFFF) ^ high.take(sums >> 16) ^ row
    while len(sums) > 1:
        sums = _advanced(sums[: len(sums) // 2], 2 * len(sums)) ^ sums[len(sums) // 2 :]
    ones = np.array([0xFFFFFFFF], "u4")
    crc = int((_advanced(sums, 4) ^ (_advanced(ones, len(data)) if len(data) else ones) ^ ones)[0])
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _shared(first, second):
    return next(
        (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def snappy(data):
    """Greedy, with each of the three kinds of copy in turn."""
    out, seen, literal, position = [varint(len(data))], {}, 0, 0

    def flush():
        if length := position - literal:
            tag = bytes([length - 1 << 2]) if length <= 60 else b"\xf8" + (length - 1).to_bytes(3, "little")
            out.append(tag + data[literal:position])

    while position < len(data):
        earlier = seen.get(data[position : position + 4])
        seen[data[position : position + 4]] = position
        if earlier is None:
            position += 1
            continue
        flush()
        length = _shared(data[earlier : earlier + 64], data[position : position + 64])
        distance = position - earlier
        if length < 12 and distance < 2048:
            out.append(bytes([1 | length - 4 << 2 | distance >> 8 << 5, distance & 0xFF]))
        else:
            kind, width = (2, 2) if len(out) % 2 and distance < 2**16 else (3, 4)
            out.append(bytes([kind | length - 1 << 2]) + distance.to_bytes(width, "little"))
        literal = position = position + length
    flush()
    return b"".join(out)


def _block(records):
    parts, restarts, previous, size = [], [], b"", 0
    for number, (key, value) in enumerate(records):
        shared = _shared(previous, key) if number % 16 else 0
        restarts += [] if number % 16 else [size]
        parts += [varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:], value]
        previous, size = key, size + len(parts[-2]) + len(value)
    restarts = restarts or [0]
    return b"".join([*parts, struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))])


def write_table(path, records, *, compress=False, in_a_block=1000):
    records = sorted(records.items())
    with open(path, "wb") as file:

        def put(some):
            data = snappy(_block(some)) + b"\1" if compress else _block(some) + b"\0"
            handle = varint(file.tell()) + varint(len(data) - 1)
            file.writelines([data, masked_crc(data)])
            return handle

        blocks = [records[start : start + in_a_block] for start in range(0, len(records), in_a_block)]
        listing = [(some[-1][0], put(some)) for some in blocks]
        file.write((put([]) + put(listing)).ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57))
    return path


def _shape(shape):
    return b"".join(field(2, field(1, length)) for length in shape)


def _slices(array, cuts):
    """(extents, piece) for each, given an axis and the places at which it is cut."""
    whole = [(0, -1)] * array.ndim
    if cuts is None:
        return [(whole, array)]
    axis, places = cuts
    pieces = zip([0, *places], np.split(array, places, axis), strict=True)
    return [([*whole[:axis], (start, piece.shape[axis]), *whole[axis + 1 :]], piece) for start, piece in pieces]


def _slice_message(extents):
    return b"".join(field(1, b"" if length < 0 else field(1, start) + field(2, length)) for start, length in extents)


def _slice_key(name, extents):
    def signed(number):
        if number == -1:
            return b"\x7f"
        length = next(length for length in range(1, 9) if number < 2 ** (7 * length - 1))
        return int("1" * length + format(number, f"0{7 * length}b"), 2).to_bytes(length, "big")

    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + name.encode() + b"\0\1" + rank + b"".join(signed(number) for pair in extents for number in pair)


def _lone_string(text):
    length = struct.pack("<I", len(text))
    return varint(len(text)) + masked_crc(length) + text, masked_crc(length + masked_crc(length) + text)


def write_bundle(prefix, values, *, shards=1, cuts=None, big_endian=False, **table):
    """A value is an array, bytes for a string, or (code, shape, bytes). `cuts` has an axis and places, by name."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    paths = [Path(f"{prefix}.data-{shard:05}-of-{shards:05}") for shard in range(shards)]
    for path in paths:
        path.write_bytes(b"")
    records = {b"": field(1, shards) + field(2, int(big_endian)) + field(3, field(1, 1))}

    def put(key, code, shape, data, crc=None):
        shard = (len(records) - 1) % shards
        with paths[shard].open("ab") as file:
            place = field(3, shard) + field(4, file.tell()) + field(5, file.write(data))
        records[key] = field(1, code) + field(2, _shape(shape)) + place + b"\x35" + (crc or masked_crc(data))

    def put_array(key, array):
        put(key, CODES[array.dtype.name], array.shape, (array.byteswap() if big_endian else array).tobytes())

    for name, value in values.items():
        if isinstance(value, bytes):
            put(name.encode(), STRING, (), *_lone_string(value))
        elif isinstance(value, tuple):
            put(name.encode(), *value)
        elif name in (cuts or {}):
            entry = field(1, CODES[value.dtype.name]) + field(2, _shape(value.shape))
            for extents, piece in _slices(value, cuts[name]):
                put_array(_slice_key(name, extents), piece)
                entry += field(7, _slice_message(extents))
            records[name.encode()] = entry
        else:
            put_array(name.encode(), value)
    return write_table(Path(f"{prefix}.index"), records, **table)


def listed_values(array):
    """In the field of TensorProto that their dtype has."""
    name = array.dtype.name
    if fixed := {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}.get(name):
        return field(fixed, array.tobytes())
    if name.startswith("float8"):
        return field(18, array.tobytes())
    number = {"int64": 10, "bool": 11, "float16": 13, "bfloat16": 13, "uint32": 16, "uint64": 17}.get(name, 7)
    numbers = array.view("u2") if number == 13 else array
    return field(number, b"".join(varint(int(each)) for each in numbers.flat))


def write_old_checkpoint(path, arrays, *, cuts=None, **table):
    records, declared = {}, b""
    for name, array in arrays.items():
        meta = field(1, name.encode()) + field(2, _shape(array.shape)) + field(3, CODES[array.dtype.name])
        for extents, piece in _slices(array, (cuts or {}).get(name)):
            meta += field(4, _slice_message(extents))
            saved = field(1, name.encode()) + field(2, _slice_message(extents)) + field(3, listed_values(piece))
            records[_slice_key(name, extents)] = field(2, saved)
        declared += field(1, meta)
    records[b""] = field(1, declared + field(2, field(1, 1)))
    return write_table(path, records, **{"in_a_block": 1, **table})


def node(name, operation, **attributes):
    """As a field of a graph."""
    entries = (field(5, field(1, key.encode()) + field(2, value)) for key, value in attributes.items())
    return field(1, b"".join([field(1, name.encode()), field(2, operation.encode()), *entries]))


def constant(name, code, shape, values):
    return node(name, "Const", dtype=field(6, code), value=field(8, field(1, code) + field(2, _shape(shape)) + values))


def saved_model(graph):
    return field(1, 1) + field(2, field(1, field(4, b"serve")) + field(2, graph))


def write_tensorflow_checkpoint(folder, arrays):
    write_bundle(folder / "model.ckpt-1000", arrays)
    (folder / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-1000"\n')
    return folder / "model.ckpt-1000.index"


def write_saved_model(folder, arrays):
    """Its variables are real, but its graph only declares one."""
    folder = folder / "saved_model"
    values = {name + SUFFIX: array for name, array in arrays.items()}
    write_bundle(folder / "variables" / "variables", {**values, "_CHECKPOINTABLE_OBJECT_GRAPH": b"\n\0"})
    (folder / "saved_model.pb").write_bytes(saved_model(node("w", "VarHandleOp")))
    return folder


def write_tensorflow_v1(folder, arrays):
    """Only float32, float64 and the complex types are written quickly, since the others are lists of varints."""
    return write_old_checkpoint(folder / "model.ckpt", arrays)


def write_frozen_graph(folder, arrays):
    with (folder / "frozen.pb").open("wb") as file:
        for name, array in arrays.items():
            file.write(constant(name, CODES[array.dtype.name], array.shape, field(4, array.tobytes())))
    return folder / "frozen.pb"
