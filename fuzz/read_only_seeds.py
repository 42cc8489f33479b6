"""Small checkpoints of the kinds that are only read, by the tests' own writers."""

import sys
from pathlib import Path

import numpy as np
from target import Scene

import tensorsmith as ts

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from meta_files import write_meta
from packed_files import COMPRESSORS, files_under, tar_of, zip_of
from read_only_files import WRITERS

STATE = {"a": np.arange(6, dtype="f4").reshape(2, 3), "ids": np.int64([1, 2, 3, 4])}


def scenes_of(scratch, *kinds):
    """One for each file of each."""
    for kind in kinds:
        (folder := scratch / kind).mkdir()
        opened = WRITERS[kind](folder, STATE).relative_to(folder).as_posix()
        files = files_under(folder)
        yield from (Scene(files, name, opened) for name in files if files[name])


def meta(scratch):
    write_meta(scratch / "meta", dim=8, n_layers=1, n_heads=2, multiple_of=2, vocab_size=4)
    files = files_under(scratch / "meta")
    return [Scene(files, name, ".") for name in files]


def containers():
    model = ts.encode(STATE, "safetensors")
    yield from (compress(model) for compress in COMPRESSORS.values())
    members = {"m/model.safetensors": model, "m/config.json": b"{}", "m/link.pt": "model.safetensors"}
    yield tar_of(members).rstrip(b"\0") + bytes(1536)
    yield COMPRESSORS["gzip"](tar_of(members))
    yield zip_of({"a.safetensors": model, "b.npy.gz": COMPRESSORS["gzip"](ts.encode({"a": STATE["a"]}, "npy"))})
