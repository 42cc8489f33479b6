"""Commands on distributed checkpoints, as whole processes. Run as a script, this is one rank that writes one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import models
import torch
from harness import Row, script, tensorsmith

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from sharded_files import write_dcp

RANKS = 2
TORCH_CONSOLIDATE = """
import os, sys, torch, safetensors.torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
merged = sys.argv[2] + ".pt"
dcp_to_torch_save(sys.argv[1], merged)
safetensors.torch.save_file(torch.load(merged, mmap=True, weights_only=True), sys.argv[2])
os.remove(merged)
"""


def save_as_rank(path, rendezvous, rank, layers, width):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    state = models.language_model(layers, width)
    state = {name: distribute_tensor(each, mesh, [Shard(0)], src_data_rank=None) for name, each in state.items()}
    dcp.save(state, checkpoint_id=path)
    dist.barrier()


def dcp_folder(folder, layers=5, width=2048):
    """Five layers make 1 GB of float32."""

    def make(path):
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, __file__, path, Path(scratch, "rendezvous").as_uri()]
            ranks = [subprocess.Popen([*command, *map(str, (n, layers, width))], env=environment) for n in range(RANKS)]
            try:
                if any(rank.wait() for rank in ranks):
                    raise RuntimeError("a rank failed to save its part")
            finally:
                for rank in ranks:
                    rank.kill()

    return models.made(folder / f"dcp-{layers}x{width}", make)


def many_ranks_folder(folder, ranks):
    """Little data, under an index as large as a real model's."""

    def make(path):
        generator = torch.Generator().manual_seed(0)
        names = (f"model.layers.{n // 10}.mlp.experts.{n % 10}.down_proj.weight" for n in range(1000))
        state = {name: torch.randn(256, 16 << n % 3, generator=generator) for n, name in enumerate(names)}
        write_dcp(path, state, ranks)

    return models.made(folder / f"dcp-1000-on-{ranks}", make)


def rows(folder):
    source, out = dcp_folder(folder), folder / "out.safetensors"
    yield Row(
        "1 GB distributed checkpoint of two ranks to safetensors",
        tensorsmith("convert", source, out, output=out),
        {"dcp_to_torch_save + safetensors": script(TORCH_CONSOLIDATE, source, out, output=out)},
        5,
    )
    for ranks in (64, 256):
        source, work = many_ranks_folder(folder, ranks), f"a distributed checkpoint of 1,000 tensors on {ranks} ranks"
        yield Row(f"Inspect {work}", tensorsmith("inspect", source), {})
        yield Row(f"Convert {work}", tensorsmith("convert", source, out, output=out), {}, is_long=True)


if __name__ == "__main__":
    save_as_rank(*sys.argv[1:3], *map(int, sys.argv[3:]))
    os._exit(0)  # gloo's threads can abort while the interpreter shuts down
