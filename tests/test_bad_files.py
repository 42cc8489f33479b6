"""Damaged and extreme files give values or a TensorsmithError, quickly and in little memory."""

import random
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tensorsmith as ts

sys.path.append(str(Path(__file__).parent.parent / "fuzz"))
from seeds import seeds
from target import exercise


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return seeds(tmp_path_factory.mktemp("seeds"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", ["pytorch", "safetensors", "gguf", "numpy", "onnx", "djl", "burn"])
def test_seeded_mutations(inputs, target):
    assert all(map(exercise, inputs[target]))
    chance, outcomes = random.Random(0), set()
    for _ in range(600):
        data = bytearray(chance.choice(inputs[target]))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + 1] = chance.choice([b"", b"\0", b"\xff", chance.randbytes(1), data[at : at + 2]])
        outcomes.add(exercise(data))
    assert outcomes == {True, False}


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
