"""Jobs on other processes, and jobs that are resumed."""

import json
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from distributed import Client, LocalCluster
from oracles import assert_holds

import tensorsmith as ts

STATE = {f"module.layers.{n}.weight": torch.randn(300, 200).T for n in range(24)}
OPTIONS = {"dtype": "bf16", "rename": r"^module\.=", "keep_dtype": "*.3.*", "max_shard_size": "250kB"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def source(tmp_path):
    torch.save(STATE, tmp_path / "a.pt")
    ts.convert(tmp_path / "a.pt", tmp_path / "local", **OPTIONS)
    return tmp_path / "a.pt"


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        yield cluster


def test_the_command_line_on_dask(cli, cluster, source, tmp_path):
    options = ["--dtype", "bf16", "--rename", r"^module\.=", "--keep-dtype", "*.3.*", "--max-shard-size", "250kB"]
    assert cli("convert", "a.pt", "out/", *options, "--scheduler", cluster.scheduler_address).status == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "local")
    command = ["diff", "a.pt", "out", "--rename-a", r"^module\.=", "--json"]
    assert cli(*command, "--scheduler", cluster.scheduler_address).json == cli(*command).json
    assert cli("convert", "a.pt", "b.gguf", "--scheduler", cluster.scheduler_address).is_error("safetensors only")


def test_a_client_stands_for_its_cluster(cluster, source, tmp_path):
    with Client(cluster, set_as_default=False) as client:
        ts.convert(source, tmp_path / "out", **OPTIONS, scheduler=client)
    assert contents(tmp_path / "out") == contents(tmp_path / "local")


def test_a_worker_that_is_killed_costs_only_its_tasks(cluster, source, tmp_path):
    with Client(cluster, set_as_default=False) as client:
        victims = list(client.run(os.getpid).values())[:1]

    def kill_one(done, total):
        assert done < total or not victims
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)

    ts.convert(source, tmp_path / "out", **OPTIONS, scheduler=cluster.scheduler_address, progress=kill_one)
    assert contents(tmp_path / "out") == contents(tmp_path / "local")


def test_a_worker_s_error_is_ours_and_leaves_nothing(cluster, tmp_path):
    torch.save({**STATE, "bad": torch.tensor([1e9])}, tmp_path / "a.pt")
    with pytest.raises(OverflowError, match="'bad'"):
        ts.convert(
            tmp_path / "a.pt",
            tmp_path / "out",
            dtype="f16",
            max_shard_size="250kB",
            scheduler=cluster.scheduler_address,
        )
    assert os.listdir(tmp_path) == ["a.pt"]


class RunsTwice(ThreadPoolExecutor):
    def submit(self, function, *arguments):
        sent = pickle.dumps((function, arguments))
        assert len(sent) < 3000  # a description, and no tensor data
        function(*arguments)
        function, arguments = pickle.loads(sent)
        return super().submit(function, *arguments)


def test_any_executor_will_do_and_tasks_are_safe_to_repeat(source, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorsmith.commands.diff.command._TASK_BYTES", 500_000)
    with RunsTwice(2) as pool:
        ts.convert(source, tmp_path / "out", **OPTIONS, scheduler=pool)
        report = ts.diff(source, tmp_path / "out", rename_a=OPTIONS["rename"], scheduler=pool)
    assert contents(tmp_path / "out") == contents(tmp_path / "local")
    assert report == ts.diff(source, tmp_path / "out", rename_a=OPTIONS["rename"])


def kill_halfway(source):
    code = (
        "import os, sys, tensorsmith as ts\n"
        "def progress(done, total): 2 * done > total and os.kill(os.getpid(), 9)\n"
        f"ts.convert(sys.argv[1], 'out', **{OPTIONS!r}, progress=progress)"
    )
    assert subprocess.run([sys.executable, "-c", code, source], cwd=source.parent).returncode == -9
    return {path.name: path.stat().st_mtime_ns for path in source.parent.glob(".tensorsmith-*/new/*")}


def test_resuming_keeps_the_finished_shards(source, tmp_path):
    finished = kill_halfway(source)
    assert (len(finished) > 3, (tmp_path / "out").exists()) == (True, False)
    ts.convert(source, tmp_path / "out", **OPTIONS, resume=True)
    assert finished.items() <= {path.name: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}.items()
    assert contents(tmp_path / "out") == contents(tmp_path / "local")
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "local", "out"]


@pytest.mark.parametrize("change", ["source", "plan"])
def test_resuming_keeps_nothing_of_another_source_or_plan(source, tmp_path, change):
    finished = kill_halfway(source)
    state = {name: -tensor for name, tensor in STATE.items()} if change == "source" else STATE
    if change == "source":
        torch.save(state, source)
    ts.convert(source, tmp_path / "out", **OPTIONS, overflow="saturate" if change == "plan" else "error", resume=True)
    assert not finished.items() & {(path.name, path.stat().st_mtime_ns) for path in (tmp_path / "out").iterdir()}
    assert_holds(tmp_path / "out", {"layers.3.weight": state["module.layers.3.weight"]}, include="*.3.*")


def test_resuming_tells_apart_sources_of_the_same_size_and_age(tmp_path):
    for name, (a, b) in {"base": (0.0, 0.0), "x": (1.0, 1e9), "y": (2.0, 3.0)}.items():
        ts.save({"a": [a], "b": [b]}, tmp_path / name, format="safetensors")
        os.utime(tmp_path / name, (1, 1))
    options = {"last_wins": True, "resume": True, "max_shard_size": 2, "dtype": "f16"}
    with pytest.raises(OverflowError):
        ts.convert([tmp_path / "base", tmp_path / "x"], tmp_path / "out", **options)
    ts.convert([tmp_path / "base", tmp_path / "y"], tmp_path / "out", **options)
    assert ts.open(tmp_path / "out")["a"].tolist() == [2]


def test_options_given_as_iterators_reach_the_workers(source, tmp_path):
    options = OPTIONS | {name: iter([OPTIONS[name]]) for name in ("rename", "keep_dtype")}
    with RunsTwice(2) as pool:
        ts.convert(source, tmp_path / "out", **options, scheduler=pool)
    assert contents(tmp_path / "out") == contents(tmp_path / "local")


def test_resuming_keeps_nothing_that_another_config_decoded(tmp_path):
    """Blocks of 2 rows and of 3 both give these 4 rows two scales."""
    weight, scales = torch.ones(4, 1).to(torch.float8_e4m3fn), torch.tensor([[1.0], [2.0]])
    ts.save({"a.weight": weight, "a.weight_scale_inv": scales, "b": torch.ones(9)}, f"{tmp_path}/fp8/")

    def convert(rows, **options):
        config = tmp_path / "fp8/config.json"
        config.write_text(json.dumps({"quantization_config": {"quant_method": "fp8", "weight_block_size": [rows, 1]}}))
        os.utime(config, (rows, rows))
        ts.convert(tmp_path / "fp8", tmp_path / "out", dequantize=True, max_shard_size=16, resume=True, **options)

    def stop_at_the_end(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(2, progress=stop_at_the_end)
    assert list(tmp_path.glob(".tensorsmith-*/new/*00001-of*"))
    convert(3)
    assert ts.open(tmp_path / "out")["a.weight"].tolist() == [[1], [1], [1], [2]]
