"""Damaged and extreme files give values or a TensorsmithError, quickly and in little memory."""

import json
import os
import random
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import tensorsmith as ts
from tensorsmith.base import limits

sys.path.append(str(Path(__file__).parents[2] / "fuzz"))
import extremes
import seeds
from mutations import with_one_change


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return seeds.scenes(tmp_path_factory.mktemp("seeds"))


# libhdf5 is left out: damage may crash it, which would take the test run with it.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "target",
    [
        "pickle",
        "zip",
        "tar",
        "safetensors",
        "gguf",
        "npy",
        "onnx",
        "djl",
        "burnpack",
        "burn",
        "folder",
        "dcp",
        "dtensor",
        "deepspeed",
        "meta",
        "containers",
        *seeds.READ_ONLY,
        *seeds.JOBS,
    ],
)
def test_seeded_mutations(scenes, target, tmp_path):
    chance, outcomes = random.Random(0), set()
    for number, scene in enumerate(scenes[target]):
        scene.set_up(folder := tmp_path / str(number))
        assert scene.exercise(folder, scene.seed)
        for _ in range(300 // len(scenes[target])):
            data = bytearray(scene.seed)
            for _ in range(chance.randint(1, 3)):
                at = chance.randrange(len(data) or 1)
                data[at : at + 1] = chance.choice([b"", b"\0", b"\xff", chance.randbytes(1), data[at : at + 2]])
            well_formed = chance.random() < 0.5 and with_one_change(scene.mutated, scene.seed, chance)
            outcomes.add(scene.exercise(folder, well_formed or data))
    assert outcomes == {True, False}


@pytest.mark.parametrize("case", extremes.CASES)
def test_a_file_past_a_limit_is_refused_by_that_limit(case, tmp_path, monkeypatch):
    """At a hundredth of the size and of the limits. `fuzz/extremes.py` runs them in full."""
    for limit in (limits.HEADER_BYTES, limits.STEPS, limits.ENTRIES):
        monkeypatch.setenv(limit.variable, str(limit.default // 100))
    variable, make = extremes.CASES[case]
    (path := tmp_path / "input").write_bytes(make(10_000))
    for job in (partial(ts.inspect, hash=True), ts.verify):
        with pytest.raises(ts.TensorsmithError, match=f"TENSORSMITH_MAX_{variable}"):
            job(path)


def test_a_shared_long_list_is_not_turned_into_text_each_time(tmp_path):
    log = ["x" * 900] * 1000
    torch.save({"w": torch.ones(1), "logs": dict.fromkeys(range(50000), log), "epoch": 3}, tmp_path / "a.pt")
    with mock.patch("json.dumps", wraps=json.dumps) as dumps, ts.open(tmp_path / "a.pt") as checkpoint:
        assert (json.loads(checkpoint.metadata["logs.0"]), checkpoint.metadata["epoch"]) == (log, "3")
        assert 0 < dumps.call_count < 100


def test_a_limit_that_is_no_number_is_named(cli, tmp_path):
    torch.save(torch.ones(1), tmp_path / "a.pt")
    outcome = cli("inspect", "a.pt", env=os.environ | {"TENSORSMITH_MAX_STEPS": "lots"})
    assert outcome.is_error("TENSORSMITH_MAX_STEPS must be a number")


@pytest.mark.parametrize(
    "command", ["convert a.pt b.safetensors", "verify a.pt", "inspect a.pt --hash", "diff a.pt a.pt", "show a.pt w"]
)
def test_a_small_file_cant_ask_for_endless_work(cli, tmp_path, command):
    torch.save({"w": torch.ones(1).expand(2**50), "small": torch.ones(1)}, tmp_path / "a.pt")
    cap = lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))  # noqa: E731
    assert cli(*command.split(), preexec_fn=cap).is_error("TENSORSMITH_MAX_EXPANSION")
    assert ts.verify(tmp_path / "a.pt", include="small").ok


def test_a_reader_that_stops_listening_is_no_error(tmp_path):
    ts.save({f"t{n}x": [1] for n in range(5000)}, tmp_path / "a.safetensors")
    command = [sys.executable, "-m", "tensorsmith", "inspect", tmp_path / "a.safetensors"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
