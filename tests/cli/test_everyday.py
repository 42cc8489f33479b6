"""What people do all day: look through a model, mistype an option, and wait for a long job."""

import gzip
import os
import re
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from oracles import random_array

import tensorsmith as ts
from tensorsmith.cli import convert
from tensorsmith.cli.options import Parser
from tensorsmith.jobs.options import Converting, declared


@pytest.fixture
def state(tmp_path):
    arrays = {"model.embed.weight": random_array((50, 8))}
    for n in range(12):
        arrays[f"model.layers.{n}.attn.weight"] = random_array((8, 8), seed=n)
        arrays[f"model.layers.{n}.mlp.weight"] = random_array((16, 8), seed=20 + n)
    arrays["head.weight"] = random_array((2, 8))
    arrays["model.layers.7.mlp.weight"][3, 3] = 2000
    ts.save(arrays, tmp_path / "a.safetensors")
    return arrays


def rows(outcome):
    return outcome.out.split("\n\n")[1].splitlines()[1:]


def test_a_tree_has_each_branch_s_totals(cli, state):
    tree = [
        re.split(r"(?<=\S) +", row)[:3]
        for row in rows(cli("inspect", "a.safetensors", "--depth", "4", "--sort", "size"))
    ]
    assert tree == [
        ["model", "25", "2,704"],
        ["  layers", "24", "2,304"],
        ["    {0..11}", "24", "2,304"],
        ["      mlp", "12", "1,536"],
        ["      attn", "12", "768"],
        ["  embed", "1", "400"],
        ["    weight", "1", "400"],
        ["head", "1", "16"],
        ["  weight", "1", "16"],
    ]
    branches = cli("inspect", "a.safetensors", "--depth", "1", "--sort", "name", "--json").json["tree"]
    assert [(each["name"], each["nbytes"], each["tree"]) for each in branches] == [
        ("head", 64, []),
        ("model", 10816, []),
    ]
    assert cli("inspect", "a.safetensors", "--depth", "0").is_error("from 1")


def test_sorting(cli, state):
    def names(*options):
        return [each["name"] for each in cli("inspect", "a.safetensors", "--json", *options).json["tensors"]]

    assert [name for name in names("--sort", "name") if "attn" in name] == [name for name in state if "attn" in name]
    assert names("--stats", "--sort", "std") == sorted(state, key=lambda name: -state[name].std())
    assert rows(cli("inspect", "a.safetensors", "--sort", "size"))[0].startswith("model.layers.{0..11}.mlp")
    assert cli("inspect", "a.safetensors", "--sort", "max").is_error("--stats")


def test_folded_statistics_keep_the_order_that_was_asked_for(cli, tmp_path):
    ts.save({"fc1": [9.0], "h.0.w": [5.0], "h.1.w": [4.0], "fc2": [1.0]}, tmp_path / "b.safetensors")
    table = rows(cli("inspect", "b.safetensors", "--stats", "--sort", "max"))
    assert [row.split()[0] for row in table] == ["fc1", "h.{0..1}.w", "fc2"]


def test_statistics_fold_and_an_outlier_stays_apart(cli, state):
    table = {row.split()[0]: row for row in rows(cli("inspect", "a.safetensors", "--stats", "--sort", "max"))}
    assert len(table) == 5
    assert [name for name, row in table.items() if "outlier" in row] == list(table)[:1] == ["model.layers.7.mlp.weight"]
    others = np.stack([state[f"model.layers.{n}.mlp.weight"] for n in range(12) if n != 7])
    figures = table["model.layers.{0..6,8..11}.mlp.weight"].split()[7:11]
    assert list(map(float, figures)) == pytest.approx([others.min(), others.max(), others.mean(), others.std()], 1e-3)


def test_diff_shows_the_column_that_it_is_sorted_by(cli, tmp_path):
    ts.save({"large": [110.0], "small": [2.0]}, tmp_path / "a.safetensors")
    ts.save({"large": [100.0], "small": [1.0]}, tmp_path / "b.safetensors")
    header, *lines = cli("diff", "a.safetensors", "b.safetensors").out.split("\n\n")[1].splitlines()
    end = header.index("rel rmse") + len("rel rmse")
    assert [(line.split()[0], line[:end].split()[-1]) for line in lines] == [("small", "1"), ("large", "0.1")]


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("inspect a --tree", "'--depth'"),
        ("inspect a --stat", "'--stats'"),
        ("convert a b.pt --quant q8_0", "'--quantize'"),
        ("convert a b.pt --quantise q8_0", "'--quantize'"),
        ("convert a b.pt --overwrite", "'--force'"),
        ("convert a b.pt --shard-size 1GB", "'--max-shard-size'"),
        ("convert a b.pt --tree", "--tree. See"),
        ("convert a b.pt --device=cpu", "--device=cpu. See"),
        ("convert a b.pt --device cpu", "arguments: --device. See"),
        ("convert a --device cpu b.pt", "arguments: --device. See"),
        ("inspect a b", "arguments: b. See"),
        ("convert a b.pt --dtype int4", "--quantize"),
        ("convert a b.pt --dtype Q4_K_M", "--quantize"),
        ("convert a b.pt --dtype flaot16", "'float16'"),
        ("convert a b.pt --dtype float24", "The dtypes are"),
    ],
)
def test_suggestions_make_sense(cli, typed, advice):
    assert cli(*typed.split()).is_error(advice)


def test_every_option_of_convert_has_a_task():
    convert.add_arguments(parser := Parser(""))
    assert {f"--{name.replace('_', '-')}" for name in declared(Converting)} - set(parser.options) == {"--progress"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_each_pass_has_a_bar_with_its_rate_and_the_time_left(tmp_path):
    ts.save({"w": random_array((2000, 2000))}, tmp_path / "a.safetensors")
    (tmp_path / "a.safetensors.gz").write_bytes(gzip.compress((tmp_path / "a.safetensors").read_bytes(), 1))
    code = """
import time
from tensorsmith import cli
from tensorsmith.cli import progress
from tensorsmith.storage.compression import Cursor
progress._PATIENCE, read = 0, Cursor.read
Cursor.read = lambda *given: time.sleep(0.005) or read(*given)
cli.main()
"""
    terminal, child = os.openpty()
    command = [sys.executable, "-c", code, "convert", "a.safetensors.gz", "b.pt"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=child, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(child)
        shown = b""
        with open(terminal, "rb", buffering=0) as screen, suppress(OSError):  # as Linux ends a terminal's input
            while piece := screen.read(4096):
                shown += piece
    assert process.returncode == 0
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", shown.decode())
    for action in ("Decompressing", "Writing"):
        assert re.search(rf"{action}[^\r\n]*B/s +\d:\d\d:\d\d", text)


def test_a_second_look_at_a_tensor_is_a_pass_of_its_own(side_passes):
    ts.diff({"w": np.ones((3, 2)).cumsum(0)}, {"w": np.ones((3, 2)).cumsum(0).T.copy()}, progress=lambda *_: None)
    assert ("Reading", 48, 48) in side_passes


@pytest.mark.parametrize("reason", ["force", "verify"])
def test_syncing_is_a_pass_of_its_own(tmp_path, side_passes, reason):
    path = tmp_path / "w.safetensors"
    if reason == "force":
        path.touch()
    ts.save({"w": np.zeros(40 << 20, np.uint8)}, path, **{reason: True})
    size = path.stat().st_size
    counts = [(done, total) for action, done, total in side_passes if action == "Syncing"]
    steps = [16 << 20, 32 << 20] if sys.platform == "linux" else []
    assert counts == [(done, size) for done in (*steps, size)]
