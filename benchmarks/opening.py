"""`ts.load` against `torch.load`, each format that is only read against safetensors, and compressed files."""

import sys
from functools import partial
from pathlib import Path

import models
import safetensors.torch
import torch
from harness import Row, call, script, tensorsmith

import tensorsmith as ts

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from meta_files import write_meta
from read_only_files import WRITERS

LAYERS = 5  # which make 1 GB of float32
OUTPUT_BYTES, LOADED_BYTES = 600 * 2**20, 2500 * 2**20
UNCOMPRESSED = {
    "flax": "Flax",
    "orbax-uncompressed": "Orbax without compression",
    "tensorflow": "a TensorFlow checkpoint",
    "tensorflow-v1": "a TensorFlow checkpoint from before 0.12",
    "saved-model": "a SavedModel",
    "frozen-graph": "a frozen graph",
    "pickled-npy": "a pickle in `.npy`",
    "pickled-npz": "pickles in `.npz`",
    "joblib": "joblib",
    "fsdp1": "four ranks of FSDP1",
    "unzipped": "an unzipped `.pt`",
    "tar": "a folder in a tar",
}
# With the module that opens each. zlib-ng is the fastest gzip in Python, and faster than the `gzip` command.
COMPRESSED = {
    "gzip": ("`.pt.gz`", "zlib_ng.gzip_ng"),
    "tar.gz": ("`.tar.gz`", "zlib_ng.gzip_ng"),
    "zstd": ("`.pt.zst`", "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"),
}
DECOMPRESS_TWICE = """
import importlib, sys
for _ in range(2):
    with importlib.import_module(sys.argv[2]).open(sys.argv[1]) as file:
        while file.read(2**17):
            pass
"""


def touched(load, path, **options):
    """A write to each page, so that a mapped file gains nothing by putting off its work."""
    state = load(path, **options)
    for tensor in state.values():
        tensor.view(-1)[:: 4096 // tensor.itemsize].neg_()
    return state


def loading_rows(folder):
    path = models.model_pt(folder)

    def loading(load, **options):
        return call(partial(touched, load, path, **options), warm_bytes=LOADED_BYTES)

    ours, work = loading(ts.load, framework="torch"), "`ts.load` of 2 GB as torch's tensors, each page written"
    yield Row(work, ours, {"torch.load": loading(torch.load)}, 2)
    yield Row(work, ours, {"torch.load(mmap=True)": loading(torch.load, mmap=True)})


def written(folder, kind):
    """The source, in a folder of its own."""

    def make(path):
        path.mkdir()
        arrays = {name: tensor.numpy() for name, tensor in models.language_model(LAYERS).items()}
        (path / ".source").write_text(str(WRITERS[kind](path, arrays).relative_to(path)))

    own = models.made(folder / f"opening-{kind}", make)
    return own / (own / ".source").read_text()


def rows(folder):
    yield from loading_rows(folder)

    def converting(source):
        out = folder / "out.safetensors"
        return tensorsmith("convert", source, out, "--dtype", "bf16", output=out, warm_bytes=OUTPUT_BYTES)

    plain = models.made(
        folder / "opening.safetensors", lambda path: safetensors.torch.save_file(models.language_model(LAYERS), path)
    )
    peers = {"from safetensors": converting(plain)}
    for kind, name in UNCOMPRESSED.items():
        yield Row(f"1 GB of {name} to bfloat16", converting(written(folder, kind)), peers, 0.5)
    meta = models.made(folder / "opening-meta", partial(write_meta, dim=2048, n_layers=9, n_heads=16, vocab_size=16000))
    whole = models.made(folder / "opening-meta.safetensors", partial(ts.convert, meta))
    yield Row(
        "1 GB of Meta's bfloat16, joined from two ranks", converting(meta), {"from safetensors": converting(whole)}, 0.5
    )
    yield Row("1 GB of Orbax with zstd to bfloat16", converting(written(folder, "orbax")), peers)
    for kind, (name, module) in COMPRESSED.items():
        source = written(folder, kind)
        twice = {"decompressing it twice": script(DECOMPRESS_TWICE, source, module)}
        yield Row(f"1 GB in {name} to bfloat16", converting(source), twice, 1 / 1.5)
