"""Inputs near the size of memory, which take 60 GB of disk. Each runs once, and without a peer."""

import models
from comparing import READ
from harness import Command, Row, script, tensorsmith

import tensorsmith as ts


def rows(folder):
    out = folder / "out.safetensors"
    for name, work, shapes in (
        ("20GB", "20 GB float32 `.pt`", models.language_model_shapes(layers=27, width=4096, hidden=9728)),
        ("one-tensor", "One tensor of 4.8 GB in a `.pt`", {"w": (40_000, 30_000)}),
    ):
        model = models.made(
            folder / f"{name}.pt", lambda path, shapes=shapes: ts.generate(path, shapes, fill="uniform")
        )
        ours = tensorsmith("convert", model, out, "--dtype", "bfloat16", output=out)
        yield Row(f"{work} to bfloat16", ours, {}, floors={"cp": Command(["cp", model, out], output=out)}, is_long=True)
        copy = models.made(
            folder / f"{name}.safetensors", lambda path, model=model: ts.convert(model, path, dtype="bf16")
        )
        ours, floors = tensorsmith("diff", model, copy, "--rtol", "0.004"), {"read": script(READ, model, copy)}
        yield Row("Diff those two", ours, {}, floors=floors, is_long=True)
        model.unlink()
        copy.unlink()
