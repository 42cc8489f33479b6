"""`diff` as a whole process, and its kernels in memory."""

import models
import numpy as np
import safetensors.torch
from harness import Row, call, script, tensorsmith
from in_memory import matrix

import tensorsmith as ts
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.statistics import summarize

TORCH_DIFF = """
import sys, torch, safetensors.torch
a, b = torch.load(sys.argv[1], mmap=True, weights_only=True), safetensors.torch.load_file(sys.argv[2])
for name, tensor in a.items():
    if not torch.allclose(tensor, other := b[name].float(), rtol=0, atol=0):
        print(name, (tensor - other).abs().max().item())
"""
READ = """
import sys, threading
def read(path, buffer):
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer): pass
for path in sys.argv[1:]:
    threading.Thread(target=read, args=(path, bytearray(1 << 19))).start()
"""


def numpy_statistics(a):
    return a.min(), a.max(), a.mean(), a.std(), np.count_nonzero(a == 0), np.isnan(a).sum(), np.isinf(a).sum()


def rows(folder):
    model = models.model_pt(folder)
    for work, name, change, target in (
        ("Diff the 2 GB `.pt` and its safetensors copy", "same", lambda t: t, 8),
        ("Diff when every element differs", "tuned", lambda t: t * 1.01, None),
        ("Diff against its bfloat16 copy", "rounded", lambda t: t.bfloat16(), None),
    ):

        def make(path, change=change):
            safetensors.torch.save_file({key: change(t) for key, t in models.language_model().items()}, path)

        other = models.made(folder / f"{name}.safetensors", make)
        ours = tensorsmith("diff", model, other, status=int(name != "same"))
        yield Row(work, ours, {"torch": script(TORCH_DIFF, model, other)}, target, {"read": script(READ, model, other)})
    a = matrix()
    b = a * np.float32(1 + 1e-6)
    yield Row(
        "Compare in memory", call(lambda: ts.assert_close(a, b)), {"`allclose`": call(lambda: np.allclose(a, b))}, 8
    )
    ours = call(lambda: summarize([ts.asarray(a)], Executor()))
    yield Row("Statistics in memory", ours, {"NumPy": call(lambda: numpy_statistics(a))}, 5)
