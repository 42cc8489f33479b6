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
ZTENSOR_CONVERT = "import sys, ztensor; ztensor.convert(*sys.argv[1:], align=4096)"
ZTENSOR_LIST = """
import json, sys, ztensor
print(json.dumps([[t.name, t.dtype, t.shape] for t in ztensor.index(sys.argv[1]).values()]))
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

    def repacking(what, source, target=None):
        """ztensor always syncs its file, and we do when we replace one."""
        ours = tensorsmith("convert", source, out, "--force", output=out, replaces=True)
        peers = {"ztensor": script(ZTENSOR_CONVERT, source, out, output=out)}
        return Row(f"{what} to each tool's own container, synced", ours, peers, target)

    model = models.model_pt(folder)
    yield conversion("2 GB float32 `.pt` to bfloat16 safetensors", model, "bfloat16", 5)
    yield conversion("2 GB `.pt` to safetensors, kept in float32", model, "float32", None)
    yield repacking("2 GB `.pt`", model)
    for peer, code, target in (("torch", TORCH_LIST, 7), ("ztensor", ZTENSOR_LIST, None)):
        yield Row(
            "List that file as JSON", tensorsmith("inspect", model, "--json"), {peer: script(code, model)}, target
        )
    yield conversion("One 1 GB column-major tensor to bfloat16", models.column_major_pt(folder), "bfloat16", None)
    for count in (10_000, 100_000):
        yield conversion(f"{count:,} tensors of 4 kB to bfloat16", models.many_tensors_pt(folder, count), "bfloat16", 5)
    yield repacking("10,000 tensors", models.many_tensors_pt(folder, 10_000), 1 / 1.5)
