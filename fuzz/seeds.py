"""Write the inputs that fuzzing starts from, a folder for each target: `python fuzz/seeds.py FOLDER`."""

import argparse
import gzip
import io
import json
import pickle
import sys
import warnings
import zipfile
from pathlib import Path

import gguf
import msgpack
import numpy as np
import onnx
import torch

import tensorsmith as ts

STATE = {"a.weight": np.arange(6, dtype="f4").reshape(2, 3), "ids": np.int64([1, 2]), "half": np.float16(1)}


def saved(save, *arguments, **options):
    save(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


def pytorch():
    dense = torch.eye(3)
    contents = [
        {"w": dense.T, "epoch": 1, "args": argparse.Namespace(lr=0.1), "array": np.ones((2, 2)), "best": np.float32(1)},
        torch.nn.Linear(2, 1),
        [dense.to_sparse(), dense.to_sparse_csr(), torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8)],
        [torch.ones(1, dtype=torch.complex64).conj(), torch.empty(2, device="meta"), dense.to(torch.float8_e5m2)],
    ]
    for content in contents:
        for protocol, is_zip in ((2, False), (5, False), (2, True)):
            options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
            yield saved(lambda stream, content=content, options=options: torch.save(content, stream, **options))
    yield pickle.dumps(STATE, 0)


def numpy():
    yield saved(np.save, np.asfortranarray(np.ones((2, 3), ">f4")))
    yield saved(np.save, np.zeros(2, [("a", "i1")]))
    yield saved(np.savez, **STATE)
    yield saved(np.savez_compressed, **STATE)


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
    yield ts.encode(STATE, "burnpack")


def without_checksums(data):
    """So that a mutation reaches the pickle inside."""
    if zipfile.is_zipfile(io.BytesIO(data)):
        for member in zipfile.ZipFile(io.BytesIO(data)).infolist():
            data = data.replace(member.CRC.to_bytes(4, "little"), bytes(4))
    return data


def seeds(scratch):
    with warnings.catch_warnings(action="ignore"):
        return {
            "pytorch": list(map(without_checksums, pytorch())),
            "safetensors": [ts.encode(STATE, "safetensors")],
            "gguf": gguf_files(scratch),
            "numpy": list(numpy()),
            "onnx": list(onnx_files()),
            "djl": [ts.encode(STATE, "ndlist")],
            "burn": list(burn()),
        }


if __name__ == "__main__":
    (root := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for target, inputs in seeds(root).items():
        (root / target).mkdir(exist_ok=True)
        for number, data in enumerate(inputs):
            (root / target / f"seed-{number}").write_bytes(data)
