"""DJL's files, built byte by byte."""

import struct


def utf(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack(">H", len(data)) + data


def shape(lengths, letters=None):
    rank = len(lengths)
    return struct.pack(f">i{rank}qi", rank, *lengths, rank) + (letters or "?" * rank).encode("utf-16-be")


def header(name, dtype, lengths, version=3, letters=None):
    start = utf("NDAR") + struct.pack(">i", version) if version else b""
    naming = b"" if version < 2 else b"\0" if name is None else b"\1" + utf(name)
    return start + naming + utf("DENSE") + utf(dtype) + shape(lengths, letters)


def record(array, name=None, version=3, order="<", letters=None):
    data = array.astype(array.dtype.newbyteorder(order)).tobytes()
    dtype = "BOOLEAN" if array.dtype == bool else array.dtype.name.upper()
    rest = (order.encode() if version > 2 else b"") + struct.pack(">i", len(data)) + data
    return header(name, dtype, array.shape, version, letters) + rest


def ndlist(*records):
    return struct.pack(">i", len(records)) + b"".join(records)


def parameter(name, array, version=3):
    return struct.pack(">HB", ord("P"), 1) + utf(name) + record(array, name, version)


def model(body):
    inputs, properties = utf("data0") + shape((-1, 3)), utf("Epoch") + utf("7")
    one = struct.pack(">i", 1)
    return b"DJL@" + one + utf("mlp") + utf("FLOAT32") + one + inputs + one + properties + body
