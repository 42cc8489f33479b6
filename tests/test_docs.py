"""The manual's examples do what it says."""

import doctest
import re
import shlex
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from sharded_files import write_zero

import tensorsmith as ts

ROOT = Path(__file__).parent.parent


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("clone")
def test_the_python_guide():
    failed, attempted = doctest.testfile(str(ROOT / "docs/python.md"), module_relative=False, encoding="utf-8")
    assert (failed, attempted > 20) == (0, True)


@pytest.fixture
def inputs_of_recipes(tmp_path):
    head = torch.randn(8, 4)
    state = {"h.mlp.weight": torch.randn(4, 2), "h.norm.weight": torch.ones(4), "h.bias": torch.ones(4)}
    state |= {"embed.weight": head, "lm_head.weight": head}
    torch.save({f"_orig_mod.{name}": each for name, each in state.items()}, tmp_path / "model.pt")
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "last.ckpt")
    for name, factor in (("old-model", 1), ("base", 1), ("tuned", 2)):
        (tmp_path / name).mkdir()
        torch.save({key: each * factor for key, each in state.items()}, tmp_path / name / "pytorch_model.bin")
        (tmp_path / name / "config.json").write_text('{"model_type": "llama"}')
    fp8 = {"w.weight": head.to(torch.float8_e4m3fn), "w.weight_scale": torch.tensor(2.0)}
    ts.save(fp8, f"{tmp_path}/fp8-model/")
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": state, "optimizer": {"step": torch.ones(1)}}, checkpoint_id=tmp_path / "dcp-folder")
    write_zero(tmp_path / "shard-folder", stage=2)


@pytest.mark.usefixtures("inputs_of_recipes")
@pytest.mark.parametrize("recipe", re.findall(r"```sh\n(.*?)\n```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL))
def test_a_recipe(cli, recipe):
    for line in recipe.splitlines():
        _, command, *arguments = shlex.split(line)
        outcome = cli(command, *arguments)
        assert (outcome.status, outcome.err) == (int(command == "diff"), "")


@pytest.mark.usefixtures("clone")
def test_the_readme_shows_what_is_printed(cli):
    (console,) = re.findall(r"```console\n\$ (.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    for example in console.split("$ "):
        line, _, shown = example.partition("\n")
        pattern = re.sub(r" in [\d.]+ s", " in ... s", shown)
        assert doctest.OutputChecker().check_output(pattern, cli(*shlex.split(line)[1:]).out, doctest.ELLIPSIS)
