"""`track` against the reads that it needs: each checkpoint twice, apart from the last."""

from functools import partial

import models
import safetensors.torch
import torch
from harness import Row, script, tensorsmith

CHECKPOINTS = 4
LAYERS = {torch.float32: 5, torch.bfloat16: 10}  # which make 1 GB
READ_IN_TURN = """
import sys
from concurrent.futures import ThreadPoolExecutor
def read(path):
    buffer = bytearray(1 << 19)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer): pass
with ThreadPoolExecutor(2) as pool:
    list(pool.map(read, sys.argv[1:]))
"""


def write_run(folder, dtype):
    folder.mkdir()
    state = models.language_model(LAYERS[dtype])
    for step in range(CHECKPOINTS):
        saved = {name: (tensor * 1.01**step).to(dtype) for name, tensor in state.items()}
        safetensors.torch.save_file(saved, folder / f"step-{step}.safetensors")


def rows(folder):
    for dtype in LAYERS:
        name = str(dtype).removeprefix("torch.")
        run = models.made(folder / f"run-{name}", partial(write_run, dtype=dtype))
        files = sorted(run.iterdir())
        reads = {"its reads, on two threads": script(READ_IN_TURN, *files, *files[:-1])}
        yield Row(f"Track {CHECKPOINTS} checkpoints of 1 GB of {name}", tensorsmith("track", run), reads, 0.5)
