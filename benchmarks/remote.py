"""Reading over HTTP on loopback, with and without a delay, and two Dask workers against one."""

import sys
from pathlib import Path

import models
from distributed import LocalCluster
from harness import Row, tensorsmith

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from web_server import serving


def rows(folder):
    model, out = models.model_pt(folder), folder / "out.safetensors"
    with serving(folder, delay=0.05) as slow, serving(folder) as fast:
        delayed, direct = (
            tensorsmith("convert", f"{server.url}/{model.name}", out, "--dtype", "bf16", output=out)
            for server in (slow, fast)
        )
        yield Row("2 GB over HTTP to bfloat16, 50 ms a request", delayed, {"with no delay": direct}, 0.7)
        archive = models.compressed_npz(folder)
        delayed = tensorsmith("convert", f"{slow.url}/{archive.name}", out, output=out)
        local = tensorsmith("convert", archive, out, output=out)
        yield Row("A deflated 248 MB `.npz` over HTTP, 50 ms a request", delayed, {"from the disk": local})
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as two, LocalCluster(n_workers=1, **options) as one:
        command = [
            "convert",
            model,
            out := folder / "out",
            "--dtype",
            "bf16",
            "--max-shard-size",
            "130MB",
            "--threads",
            "1",
        ]
        on_two, on_one = (
            tensorsmith(*command, "--scheduler", each.scheduler_address, output=out) for each in (two, one)
        )
        yield Row("2 GB to bfloat16 shards on two Dask workers", on_two, {"one worker": on_one})
