"""Write the inputs that fuzzing starts from, a folder for each target: `python fuzz/seeds.py FOLDER`."""

import argparse
import array
import gzip
import io
import json
import pickle
import struct
import sys
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import gguf
import h5py
import msgpack
import numpy as np
import onnx
import safetensors.torch
import torch
from job_seeds import JOBS
from read_only_seeds import containers, meta, scenes_of
from sharded_seeds import dcp, deepspeed, dtensor
from target import Scene

import tensorsmith as ts

STATE = {"a.weight": np.arange(6, dtype="f4").reshape(2, 3), "ids": np.int64([1, 2]), "half": np.float16(1)}
READ_ONLY = {
    "flax": ["flax"],
    "orbax": ["orbax", "orbax-files"],
    "tensorflow": ["tensorflow", "tensorflow-v1", "saved-model", "frozen-graph"],
    "pickled-arrays": ["pickled-npy", "pickled-npz", "joblib"],
    "unzipped": ["unzipped"],
    "fsdp1": ["fsdp1"],
}


def saved(save, *arguments, **options):
    save(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


def torch_contents():
    dense = torch.eye(3)
    return [
        {"w": dense.T, "epoch": 1, "args": argparse.Namespace(lr=0.1), "array": np.ones((2, 2)), "best": np.float32(1)},
        torch.nn.Linear(2, 1),
        [dense.to_sparse(), dense.to_sparse_csr(), torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8)],
        [torch.ones(1, dtype=torch.complex64).conj(), torch.empty(2, device="meta"), dense.to(torch.float8_e5m2)],
    ]


def torch_saved(content, **options):
    return saved(lambda stream: torch.save(content, stream, **options))


def pickles():
    for content in torch_contents():
        for protocol in (2, 5):
            yield torch_saved(content, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    yield pickle.dumps(STATE, 0)
    yield pickle.dumps({"nested": torch.ones(2), "log": [{"a": 1}] * 70, (1, "k"): np.ma.array([1], mask=[1])}, 4)
    yield pickle.dumps(STATE, 2) + pickle.dumps(STATE["ids"], 4)
    yield pickle.dumps({"pickle": pickle.dumps(STATE), "npy": saved(np.save, STATE["ids"]), "bytes": b"\xff" * 40}, 2)
    yield pickle.dumps([ts.encode(STATE, "safetensors"), array.array("f", [1]), (bytes(8), (2,), "float32")], 4)
    slices = {"w": {"OriginShape": (2, 2), "slices": ["a", "b"]}}
    yield pickle.dumps({"a": np.uint16([1, 2]), "b": np.uint16([3, 4]), "UnpackBigParamInfor@@": slices}, 4)


def zips():
    yield from map(torch_saved, torch_contents()[:2])
    yield saved(lambda stream: torch.jit.save(torch.jit.script(torch.nn.Linear(2, 1)), stream))
    yield saved(np.savez, **STATE)
    yield saved(np.savez_compressed, **STATE)
    with mock.patch("zipfile.ZIP64_LIMIT", 1):
        yield saved(np.savez, **STATE)


def tar():
    def dumps(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    members = {
        "pickle": b"}U\1wU\0013Qs.",
        "tensors": dumps(1, (3, 2, torch.FloatTensor)) + struct.pack("<i4x5q", 2, 2, 3, 1, 2, 1),
        "storages": dumps(1, (1, "cpu", torch.FloatStorage)) + struct.pack("<q48x", 12) + dumps([(2, 1, 4, 8)]),
    }
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    yield stream.getvalue()[: 7 * 512]


def npy():
    yield saved(np.save, np.asfortranarray(np.ones((2, 3), ">f4")))
    yield saved(np.save, np.zeros(2, [("a", "i1")])) + saved(np.save, np.ones(1))


def hdf5():
    for version in ("earliest", "latest"):
        with h5py.File(stream := io.BytesIO(), "w", libver=version) as file:
            file["g/a"], file["soft"] = STATE["a.weight"], h5py.SoftLink("/g/a")
            file["g"].attrs["text"] = "words"
            file.attrs["table"] = np.arange(70, dtype="u1")
            file.create_dataset("packed", data=np.arange(9, dtype=">i2"), compression="gzip")
        yield stream.getvalue()


def djl():
    def text(value):
        return len(value).to_bytes(2) + value

    yield (ndlist := ts.encode(STATE, "ndlist"))
    one, shape = struct.pack(">i", 1), struct.pack(">iqi", 1, 3, 1) + b"\0?"
    header = b"DJL@" + one + text(b"mlp") + text(b"FLOAT32") + one + text(b"x") + shape + one + text(b"k") + text(b"v")
    yield header + b"\0P\1" + text(b"weight") + ndlist[4:]


def model_folders():
    """The index and the config, with weights that make dequantising read the config."""
    shards = {
        "a.safetensors": {"w.weight": torch.ones(3, 4).to(torch.float8_e4m3fn), "w.weight_scale_inv": torch.ones(2, 2)},
        "b.safetensors": {"x_blocks": torch.ones(1, 1, 16).byte(), "x_scales": torch.ones(1, 1).byte()},
    }
    index = {"metadata": {}, "weight_map": {name: file for file, shard in shards.items() for name in shard}}
    groups = {"g": {"weights": {"block_structure": "2x2", "group_size": 2}}}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2], "config_groups": groups}}
    files = {file: safetensors.torch.save(shard) for file, shard in shards.items()}
    files |= {"model.safetensors.index.json": json.dumps(index).encode(), "config.json": json.dumps(config).encode()}
    return [Scene(files, name, ".") for name in files]


def gguf_files(folder):
    writer = gguf.GGUFWriter(path := folder / "seed.gguf", "llama")
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_token_list([str(n) for n in range(70)])
    writer.add_tensor("w", np.zeros((1, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return [path.read_bytes(), ts.encode(STATE, "gguf")]


def onnx_files():
    tensors = [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in STATE.items()]
    tensors += [onnx.helper.make_tensor("varints", onnx.TensorProto.INT32, [2], [1, -2])]
    constant = onnx.helper.make_node("Constant", [], ["c"], value=tensors[0])
    inner = onnx.helper.make_graph([constant], "inner", [], [], tensors[:1])
    branch = onnx.helper.make_node("If", ["x"], ["y"], then_branch=inner)
    yield onnx.helper.make_model(onnx.helper.make_graph([branch], "outer", [], [], tensors)).SerializeToString()
    onnx.external_data_helper.set_external_data(tensors[0], "input", 2, 24)  # any bytes will do, so its own
    tensors[0].ClearField("raw_data")
    ints = onnx.helper.make_node("Constant", [], ["c"], value_ints=[1, 300])
    yield onnx.helper.make_model(onnx.helper.make_graph([ints], "external", [], [], tensors[:1])).SerializeToString()


def burn():
    metadata = {
        "float": "f32",
        "int": "i32",
        "format": "burn_core::record::file::Named",
        "version": "0.20",
        "settings": "Full",
    }
    new, old = {"bytes": bytes(8), "shape": [2], "dtype": "F32"}, {"value": [1.0, 2.0], "shape": [2]}
    for tensor in (new, old):
        record = {"metadata": metadata, "item": {"layers": [{"weight": {"id": "0" * 13, "param": tensor}}, None]}}
        yield from (packed := msgpack.packb(record), gzip.compress(packed), json.dumps(record, default=list).encode())


def without_checksums(data):
    """So that a mutation reaches the pickle inside."""
    if zipfile.is_zipfile(io.BytesIO(data)):
        for member in zipfile.ZipFile(io.BytesIO(data)).infolist():
            data = data.replace(member.CRC.to_bytes(4, "little"), bytes(4))
    return data


def scenes(scratch):
    """Of each target, which is one parser or a few that work together."""
    with warnings.catch_warnings(action="ignore"):
        single_files = {
            "pickle": pickles(),
            "zip": map(without_checksums, zips()),
            "tar": tar(),
            "safetensors": [ts.encode(STATE, "safetensors")],
            "gguf": gguf_files(scratch),
            "npy": npy(),
            "hdf5": hdf5(),
            "onnx": onnx_files(),
            "djl": djl(),
            "burnpack": [ts.encode(STATE, "burnpack")],
            "burn": burn(),
            "containers": containers(),
        }
        return {
            **{target: list(map(Scene.of, contents)) for target, contents in single_files.items()},
            "folder": model_folders(),
            "dcp": list(dcp(scratch)),
            "dtensor": list(dtensor()),
            "deepspeed": list(deepspeed()),
            "meta": meta(scratch),
            **{target: list(scenes_of(scratch, *kinds)) for target, kinds in READ_ONLY.items()},
            **{target: list(jobs(scratch)) for target, jobs in JOBS.items()},
        }


if __name__ == "__main__":
    (root := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for target, several in scenes(Path(scratch)).items():
            (root / f"{target}.scenes").write_bytes(pickle.dumps(several))
            (root / target).mkdir(exist_ok=True)
            for number, scene in enumerate(several):
                (root / target / f"seed-{number}").write_bytes(bytes([number]) + scene.seed)
