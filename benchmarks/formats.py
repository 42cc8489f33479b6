"""Listing a GGUF file, and each writer against our own safetensors writer."""

import gguf
import models
import numpy as np
from converting import ZTENSOR_LIST
from harness import Row, script, tensorsmith

GGUF_LIST = "import sys, gguf; print([(t.name, t.shape) for t in gguf.GGUFReader(sys.argv[1]).tensors])"


def vocabulary_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{n}" for n in range(260_000)])
    writer.add_token_types([1] * 260_000)
    for n in range(300):
        writer.add_tensor(f"blk.{n}.weight", np.ones((32, 32), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rows(folder):
    path = models.made(folder / "vocabulary.gguf", vocabulary_gguf)
    yield Row("List a GGUF with 260,000 tokens", tensorsmith("inspect", path), {"gguf": script(GGUF_LIST, path)}, 20)
    yield Row("List that GGUF", tensorsmith("inspect", path), {"ztensor": script(ZTENSOR_LIST, path)})

    def writing(source, extension, *options):
        out = folder / f"out{extension}"
        return tensorsmith("convert", source, out, *options, output=out)

    model, single = models.model_pt(folder), models.row_major_pt(folder)
    for source, size, extensions in ((model, 2, ".pt .gguf .npz .h5 .ndlist .bpk"), (single, 1, ".npy .dat")):
        for extension in extensions.split():
            peers = {"our safetensors": writing(source, ".safetensors")}
            yield Row(f"Write {size} GB as `{extension}`", writing(source, extension), peers, 0.5)
    peers = {"our safetensors": writing(model, ".safetensors")}
    yield Row("Quantise 2 GB to q8_0 `.gguf`", writing(model, ".gguf", "--quantize", "q8_0"), peers, 0.5)
