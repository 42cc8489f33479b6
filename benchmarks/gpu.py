"""The CUDA engine against torch. It needs a GPU, CuPy and a CUDA build of torch: `python benchmarks/gpu.py`."""

import tempfile
from pathlib import Path

import models
import safetensors.torch
import tables
import torch
from harness import Row, call, measure

import tensorsmith as ts


def finished(function):
    def run():
        result = function()
        torch.cuda.synchronize()  # the whole device, so our stream too
        return result

    return call(run)


def rows(folder, manager):
    path = models.made(
        folder / "same.safetensors", lambda path: safetensors.torch.save_file(models.language_model(), path)
    )

    def scoped(function):
        def run():
            with manager.child() as child:
                function(child)

        return finished(run)

    peers = {"safetensors": finished(lambda: safetensors.torch.load_file(path, device="cuda"))}
    yield Row("Load 2 GB to the GPU", scoped(lambda child: child.load(path)), peers, 2)
    theirs = torch.randn(8192, 8192, device="cuda")
    ours = ts.asarray(theirs)
    for dtype in ("bfloat16", "float16", "float8_e4m3fn"):
        peers = {"torch": finished(lambda dtype=dtype: theirs.to(getattr(torch, dtype)))}
        yield Row(f"float32 to {dtype}", finished(lambda dtype=dtype: ours.astype(dtype, overflow="ieee")), peers, 1)
        yield Row("The same, checking for overflow", finished(lambda dtype=dtype: ours.astype(dtype)), peers)
    yield Row("Transposed copy", finished(ours.T.copy), {"torch": finished(theirs.T.contiguous)}, 1)


if __name__ == "__main__":
    (data := Path(tempfile.gettempdir(), "tensorsmith-benchmarks")).mkdir(exist_ok=True)
    with ts.Manager(device="cuda:0") as gpu:
        print(f"{torch.cuda.get_device_name()}\n")
        print(tables.table([measure(row, 9) for row in rows(data, gpu)]))
