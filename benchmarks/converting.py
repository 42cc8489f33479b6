"""`convert` and `inspect`, as whole processes."""

import models
from harness import Command, Row, script, tensorsmith

TORCH_CONVERT = """
import sys, torch, safetensors.torch
state = torch.load(sys.argv[1], mmap=True, weights_only=True)
dtype = getattr(torch, sys.argv[3])
safetensors.torch.save_file({name: t.to(dtype).contiguous() for name, t in state.items()}, sys.argv[2])
"""
TORCH_LIST = """
import json, sys, torch
state = torch.load(sys.argv[1], mmap=True, weights_only=True)
print(json.dumps([[name, str(t.dtype), list(t.shape)] for name, t in state.items()]))
"""


def rows(folder):
    out = folder / "out.safetensors"

    def conversion(work, source, dtype, target):
        return Row(
            work,
            tensorsmith("convert", source, out, "--dtype", dtype, output=out),
            {"torch + safetensors": script(TORCH_CONVERT, source, out, dtype, output=out)},
            target,
            {"cp": Command(["cp", source, out], output=out)},
        )

    model = models.model_pt(folder)
    yield conversion("2 GB float32 `.pt` to bfloat16 safetensors", model, "bfloat16", 5)
    yield conversion("The same, kept in float32", model, "float32", None)
    yield Row(
        "List that file as JSON",
        tensorsmith("inspect", model, "--json"),
        {"torch": script(TORCH_LIST, model)},
        7,
    )
    yield conversion("One 1 GB column-major tensor to bfloat16", models.column_major_pt(folder), "bfloat16", None)
    yield conversion("10,000 tensors of 4 kB to bfloat16", models.many_tensors_pt(folder, 10_000), "bfloat16", None)
