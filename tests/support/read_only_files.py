"""A writer for each kind of checkpoint that we only read. It takes a folder and arrays, and gives the path to open."""

import io
import zipfile

import jax_files
import pickled_files
import safetensors.numpy
import tensorflow_files
import torch
from packed_files import ARCHIVERS, COMPRESSORS


def _torch_saved(arrays):
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, file := io.BytesIO())
    return file.getvalue()


def _writer(name, content_of):
    def write(folder, arrays):
        (folder / name).write_bytes(content_of(arrays))
        return folder / name

    return write


def _compressed(name, compression):
    return _writer(name, lambda arrays: COMPRESSORS[compression](_torch_saved(arrays)))


def _packed(name, archiver):
    def content_of(arrays):
        return ARCHIVERS[archiver]({"config.json": b"{}", "model.safetensors": safetensors.numpy.save(arrays)})

    return _writer(name, content_of)


def write_unzipped(folder, arrays):
    with zipfile.ZipFile(io.BytesIO(_torch_saved(arrays))) as archive:
        archive.extractall(folder)
    return folder / "archive"


WRITERS = {
    "flax": jax_files.write_flax,
    "orbax": jax_files.write_orbax,
    "orbax-uncompressed": jax_files.write_orbax_uncompressed,
    "orbax-files": jax_files.write_orbax_files,
    "tensorflow": tensorflow_files.write_tensorflow_checkpoint,
    "tensorflow-v1": tensorflow_files.write_tensorflow_v1,
    "saved-model": tensorflow_files.write_saved_model,
    "frozen-graph": tensorflow_files.write_frozen_graph,
    "pickled-npy": pickled_files.write_pickled_npy,
    "pickled-npz": pickled_files.write_pickled_npz,
    "joblib": pickled_files.write_joblib,
    "fsdp1": pickled_files.write_fsdp1,
    "unzipped": write_unzipped,
    "gzip": _compressed("model.pt.gz", "gzip"),
    "zstd": _compressed("model.pt.zst", "zstd"),
    "tar": _packed("model.tar", "tar"),
    "tar.gz": _packed("model.tar.gz", "tar.gz"),
    "zip": _packed("model.zip", "zip"),
}
