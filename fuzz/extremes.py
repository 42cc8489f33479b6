"""Files past each limit, given to the command line under a 1 GiB memory cap: `python fuzz/extremes.py [WORD]`.

Mutation never builds these: most are a few bytes repeated millions of times.
"""

import gzip
import io
import resource
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import h5py

TENSOR = b"ctorch._utils\n_rebuild_tensor_v2\nq\0((U\7storagectorch\nFloatStorage\nU\0010U\3cpuK\1tQK\0))tq\0010" + b"0"
FLAX_ARRAY = b"\xc7\x0b\x01\x93\x90\xa5uint8\xc4\x01\0"
BURN = b"\x82\xa8metadata\x81\xa5float\xa3f32\xa4item"


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def pickled(*parts):
    return zipped({"a/data.pkl": b"\x80\2" + b"".join(parts) + b".", "a/data/0": bytes(4)})


def text(length):
    return b"X" + struct.pack("<I", length) + b"k" * length


def as_bytes(data):
    return b"B" + struct.pack("<I", len(data)) + data


def nested_files(depth):
    data = pickled(b"N")
    for _ in range(depth):
        data = pickled(as_bytes(data))
    return data


def repeated_entry(count, member):
    """A zip whose directory lists its one member again and again, each time under another name."""
    data = zipped({"00000000.npy": member})
    start, end = data.rindex(b"PK\1\2"), data.rindex(b"PK\5\6")
    directory = b"".join(data[start:end].replace(b"00000000", b"%08d" % n) for n in range(count))
    return data[:start] + directory + struct.pack("<4s6xH2IH", b"PK\5\6", count % 2**16, len(directory), start, 0)


def text_of(name):
    return b"\x8c" + bytes([len(name)]) + name


def memoized(*names):
    """As entries 0, 1 and so on of a memo that is long enough for shortcuts. A name with a space is a global."""
    codes = [b"c%s\n" % name.replace(b" ", b"\n") if b" " in name else text_of(name) for name in names]
    return b"".join(code + b"\x94" for code in codes) + b"N" + b"\x94" * 300


def tensors_of_many_forms(count):
    start = memoized(b"torch._utils _rebuild_tensor_v2", b"storage", b"torch FloatStorage", b"collections OrderedDict")
    tensor = b"h\0((h\1h\2h\1h\1J%st\x94QK\0))\x89h\3)R\x94t\x94R\x94"
    return pickled(start, *(tensor % n.to_bytes(4, "little") for n in range(count)))


def dcp_index(body):
    module = b"torch.distributed.checkpoint.metadata "
    classes = [module + name for name in (b"Metadata", b"ChunkStorageMetadata", b"MetadataIndex")]
    classes += [b"torch Size", b"torch.distributed.checkpoint.filesystem _StorageInfo"]
    fields = [b"offsets", b"sizes", b"fqn", b"index", b"offset", b"relative_path", b"length"]
    start = b"\x80\4" + text_of(module.strip()) + text_of(b"Metadata")
    return start + memoized(*classes, *fields) + body + b"."


def dcp_of_boxes(count):
    box = b"h\1)\x81\x94}\x94(h\5h\3J%s\x85\x94\x85\x94R\x94h\6h\3)\x85\x94R\x94ub"
    return dcp_index(b"".join(box % n.to_bytes(4, "little") for n in range(count)))


def dcp_of_places(count):
    key = b"h\2)\x81\x94}\x94(h\7h\7h\x08Nh\x09h\3)\x85\x94R\x94ub"
    place = b"h\4)\x81\x94}\x94(h\x0ah\7h\x09J\0\0\0\1h\x0bJ\0\0\0\1ub"
    return dcp_index((key + place) * count)


def safetensors(header):
    return struct.pack("<Q", len(header)) + header


def gguf(tensors, values, body):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, values) + body


def message(number, content):
    length, size = bytearray(), len(content)
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def onnx(graph):
    return b"\x08\x08" + message(7, graph) + message(8, b"")


def nested_graphs(depth, output, graph):
    for _ in range(depth):
        graph = message(1, message(2, output) + message(5, message(6, graph)))
    return onnx(graph)


def linked_groups(depth, links):
    with h5py.File(stream := io.BytesIO(), "w") as file:
        group = file["/"]
        for _ in range(depth):
            group, outer = group.create_group("0"), group
            for name in range(1, links):
                outer[str(name)] = group
    return stream.getvalue()


def compressed_again_and_again(data, times):
    for _ in range(times):
        data = gzip.compress(data, 1)
    return data


def tar_of_members(count):
    return gzip.compress(tarfile.TarInfo("empty").tobuf() * 1000, 1) * (count // 1000)


def tar_of_one_long_name(length):
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, length
    return gzip.compress(header.tobuf(tarfile.GNU_FORMAT) + b"k" * length, 1)


# Each has the limit that must refuse it, and makes its file for n, the limit on entries.
CASES = {
    "pickle of lists": ("STEPS", lambda n: pickled(b"]" * 11 * n)),
    "pickle of dicts": ("STEPS", lambda n: pickled(b"}" * 11 * n)),
    "pickle of memos": ("STEPS", lambda n: pickled(b"N", b"\x94" * 11 * n)),
    "pickle of old strings": ("STEPS", lambda n: pickled(b"U\0" * 11 * n)),
    "pickle of one shared list of pairs": (
        "STEPS",
        lambda n: pickled(b"ccollections\nOrderedDict\nq\0(", b"NN\x86" * (n // 10), b"l\x85q\1", b"h\0h\1R" * 1000),
    ),
    "pickle of one shared path": (
        "STEPS",
        lambda n: pickled(b"cpathlib\nPosixPath\nq\0(", b"K\0" * (n // 10), b"tq\1(", b"h\0h\1R" * 1000, b"l"),
    ),
    "pickle of one long line": ("HEADER_BYTES", lambda n: pickled(b"V", b"k" * 110 * n, b"\n")),
    "pickle of one shared long key": ("HEADER_BYTES", lambda n: pickled(text(n), b"q\0", b"}h\0Ns" * 1000)),
    "pickle of long names": (
        "HEADER_BYTES",
        lambda n: pickled(TENSOR, text(900), b"q\2", b"}h\2" * 150, b"(", b"h\0h\1R" * (n // 10), b"l", b"s" * 150),
    ),
    "pickle of containers": ("ENTRIES", lambda n: pickled(b"(]]a", b"]" * 5 * n, b"]]]aal")),
    "pickle of plain values": ("STEPS", lambda n: pickled(b"(]]a]a", b"N" * 9 * n, b"]]a]a\x85l")),
    "pickle of tensors": ("ENTRIES", lambda n: pickled(TENSOR, b"(", b"h\0h\1R" * 2 * n, b"l")),
    "pickle that doubles": ("ENTRIES", lambda n: pickled(TENSOR, b"h\0h\1R", b"2\x86" * 40)),
    "pickle that nests": ("NESTING", lambda n: pickled(TENSOR, b"h\0h\1R", b"\x85" * (n // 2))),
    "pickle with zero strides": (
        "EXPANSION",
        lambda n: pickled(TENSOR.replace(b"))t", b"L%d\n\x85K\0\x85t" % 2**50), b"h\0h\1R"),
    ),
    "pickle after pickle": ("STEPS", lambda n: b"\x80\2N." * n),
    "pickle of bytes values": ("STEPS", lambda n: pickled(b"(", as_bytes(b"\xff" * 40) * (n // 2), b"l")),
    "pickle of files that nest": ("NESTING", lambda n: nested_files(30)),
    "pickle of pickles of text": (
        "HEADER_BYTES",
        lambda n: pickled(b"(", as_bytes(pickled(b"(", text(1000) * (n // 20), b"l")) * 100, b"l"),
    ),
    "pickle of safetensors headers": (
        "HEADER_BYTES",
        lambda n: pickled(b"(", as_bytes(safetensors(b"{}" + b" " * 10 * n)) * 20, b"l"),
    ),
    "pickle of tensors of many forms": ("STEPS", lambda n: tensors_of_many_forms(n // 2)),
    "dcp of boxes": ("STEPS", lambda n: dcp_of_boxes(n)),
    "dcp of places": ("STEPS", lambda n: dcp_of_places(n + n // 10)),
    "zip of members": ("ENTRIES", lambda n: repeated_entry(n + 1, b"")),
    "zip whose members overlap": ("EXPANSION", lambda n: repeated_entry(2000, bytes(10**7))),
    "safetensors header": ("HEADER_BYTES", lambda n: safetensors(b"{" + b" " * 110 * n)),
    "safetensors of lists": ("STEPS", lambda n: safetensors(b'{"a":[' + b"[]," * 30 * n + b"0]}")),
    "index of names": (
        "ENTRIES",
        lambda n: b'{"weight_map":{' + b",".join(b'"%d":"a"' % each for each in range(2 * n)) + b"}}",
    ),
    "gguf of tensors": ("ENTRIES", lambda n: gguf(2**40, 0, b"")),
    "gguf of strings": ("HEADER_BYTES", lambda n: gguf(0, 1, struct.pack("<QIIQ", 0, 9, 8, 2**40) + bytes(150 * n))),
    "gguf of arrays": (
        "STEPS",
        lambda n: gguf(0, 1, struct.pack("<QIIQ", 0, 9, 9, 2**40) + bytes(100 * n)),
    ),
    "npy after npy": (
        "STEPS",
        lambda n: b"\x93NUMPY\1\0\x31\0{'descr':'|u1','fortran_order':False,'shape':()} \0" * (n // 5),
    ),
    "onnx of fields": ("STEPS", lambda n: onnx(message(1, b"\x12\0" * 10 * n))),
    "onnx of tensors": ("STEPS", lambda n: onnx(b"\x2a\0" * 2 * n)),
    "onnx that nests": ("NESTING", lambda n: nested_graphs(300, b"y", b"")),
    "onnx of long names": ("HEADER_BYTES", lambda n: nested_graphs(100, b"y" * 1000, b"\x2a\0" * (n // 10))),
    "ndlist of arrays": ("ENTRIES", lambda n: b"\x7f\0\0\0\0\4NDAR"),
    "burnpack of lists": ("STEPS", lambda n: b"NRUB" + struct.pack("<HI", 1, 90 * n) + b"\x80" * 90 * n),
    "burn of lists": ("ENTRIES", lambda n: gzip.compress(BURN + b"\xdd" + (5 * n).to_bytes(4) + b"\x90" * 5 * n)),
    "burn of numbers": (
        "STEPS",
        lambda n: gzip.compress(BURN + b"\x81\xa5value\xdd" + (90 * n).to_bytes(4) + bytes(90 * n), 1),
    ),
    "burn that nests": ("NESTING", lambda n: BURN + b"\x91" * n + b"\0"),
    "burn json, gzipped": ("HEADER_BYTES", lambda n: gzip.compress(b'{"StateNamed":' + b" " * 200 * n, 1)),
    "gzip of members": ("STEPS", lambda n: gzip.compress(b"k") * n),
    "gzip that nests": ("NESTING", lambda n: compressed_again_and_again(b"k", 100)),
    "tar of members": ("STEPS", lambda n: tar_of_members(n)),
    "tar of one long name": ("STEPS", lambda n: tar_of_one_long_name(100 * n)),
    "flax of lists": ("ENTRIES", lambda n: b"\x92" + FLAX_ARRAY + b"\xdd" + (5 * n).to_bytes(4) + b"\x90" * 5 * n),
    "flax of numbers": ("ENTRIES", lambda n: b"\x92" + FLAX_ARRAY + b"\xdd" + (90 * n).to_bytes(4) + bytes(90 * n)),
    "flax that nests": ("NESTING", lambda n: b"\x92" + FLAX_ARRAY + b"\x91" * n + b"\0"),
    "tensorflow of nodes": ("STEPS", lambda n: message(1, message(1, b"n") + message(2, b"NoOp")) * 5 * n),
    "hdf5 that doubles": ("ENTRIES", lambda n: linked_groups(40, 2)),
    "hdf5 that nests": ("NESTING", lambda n: linked_groups(300, 1)),
}


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))


def main(word=""):
    is_sound = True
    with tempfile.NamedTemporaryFile() as file:
        for name, (variable, make) in CASES.items():
            if word in name:
                Path(file.name).write_bytes(make(1_000_000))
                command, started = [sys.executable, "-m", "tensorsmith", "verify", file.name], time.monotonic()
                done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, timeout=120)
                is_refused = done.returncode == 2 and f"TENSORSMITH_MAX_{variable}" in done.stderr
                is_sound &= is_refused
                outcome = variable if is_refused else f"WRONG: {(done.stderr or done.stdout)[-200:]}"
                print(f"{time.monotonic() - started:5.1f} s  {name}: {outcome}", flush=True)
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
