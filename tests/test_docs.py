"""The manual's examples do what it says."""

import doctest
import glob
import re
import shlex
import warnings
from pathlib import Path

import exported_models
import pytest
import tiny_models
import torch
import torch.distributed.checkpoint as dcp
from example_run import write_diverged_run
from packed_files import zip_of
from sharded_files import write_zero

import tensorsmith as ts

ROOT = Path(__file__).parent.parent
CONVERTING, MERGING = (ROOT / "docs/recipes.md").read_text("utf-8").split("## Merging")


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)\n```", text, re.DOTALL)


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
    torch.save({"state": {0: {"exp_avg": head}}, "param_groups": [{"lr": 0.1}]}, tmp_path / "optimizer.pt")
    members = {"policy.pth": "model.pt", "policy.optimizer.pth": "optimizer.pt"}
    (tmp_path / "agent.zip").write_bytes(
        zip_of({name: (tmp_path / file).read_bytes() for name, file in members.items()})
    )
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
@pytest.mark.parametrize("recipe", blocks("sh", CONVERTING))
def test_a_recipe(cli, recipe):
    for line in recipe.splitlines():
        _, command, *arguments = shlex.split(line)
        outcome = cli(command, *arguments)
        assert (outcome.status, outcome.err) == (int(command == "diff"), "")


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs the recipe for merging that writes this folder."""
    monkeypatch.chdir(tmp_path)

    def run(folder):
        for text in blocks("yaml", MERGING):
            Path(text.split()[1]).write_text(text)
        (recipe,) = [text for text in blocks("(?:sh|python)", MERGING) if folder in text]
        if not recipe.startswith("tensorsmith"):
            exec(recipe, {})
            return
        arguments = [path for word in shlex.split(recipe)[1:] for path in sorted(glob.glob(word)) or [word]]
        outcome = cli(*arguments)
        assert (outcome.status, outcome.err) == (0, "")

    return run


def llama_plus(change, folder=None):
    model = tiny_models.built("llama", torch.float32)
    with torch.no_grad():
        model.model.norm.weight += torch.as_tensor(change)
    if folder:
        model.save_pretrained(folder)
    return model


@pytest.mark.consumer
def test_the_recipe_for_an_adapter(follow):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(tiny_models.saved("llama", "base"), peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained("adapter")
    follow("merged/")
    assert tiny_models.error_of("merged", adapted.merge_and_unload()) < tiny_models.TOLERANCES["fp8"]
    assert tiny_models.error_of("merged", tiny_models.built("llama")) > 2 * tiny_models.TOLERANCES["fp8"]


@pytest.mark.consumer
def test_the_recipe_for_a_mean(follow):
    for step, change in ((100, 1), (200, 2), (300, 6)):
        llama_plus(change, f"run/checkpoint-{step}")
    follow("mean/")
    assert tiny_models.error_of("mean", llama_plus(3)) < 1e-5


@pytest.mark.consumer
def test_the_recipe_for_two_tuned_models(follow):
    for folder, change in (("base", 0), ("code", [2, 0.1] * 64), ("maths", [0.1, -3] * 64)):
        llama_plus(change, folder)
    follow("both/")
    assert tiny_models.error_of("both", llama_plus([2, -3] * 64)) < 1e-5


@pytest.mark.consumer
def test_the_recipe_for_dropping_layers(follow):
    model = tiny_models.saved("llama", "base", num_hidden_layers=4, dtype=torch.float32)
    follow("pruned/")
    del model.model.layers[1:3]
    assert tiny_models.error_of("pruned", model) == 0


@pytest.mark.consumer
def test_the_recipe_for_splitting(follow):
    model = tiny_models.saved("phi3", "phi3", num_key_value_heads=1, dtype=torch.float32)
    follow("split/")
    loader = pytest.importorskip("transformers").AutoModelForCausalLM
    split, report = loader.from_pretrained("split", output_loading_info=True)
    assert (type(split).__name__, any(report.values())) == ("MistralForCausalLM", False)
    torch.testing.assert_close(tiny_models.logits(split), tiny_models.logits(model))


@pytest.mark.consumer
def test_the_recipe_for_stacking(follow):
    model = tiny_models.saved("qwen3-moe", "moe", dtype=torch.float32)
    with pytest.warns(UserWarning, match="experts"):
        follow("stacked/")
    ts.assert_close(ts.open("stacked"), model.state_dict(), rtol=0, atol=0)
    assert tiny_models.error_of("stacked", model) == 0


@pytest.mark.consumer
def test_the_examples_for_llama_cpp(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peft = pytest.importorskip("peft")
    base = exported_models.saved("llama", "base", hidden_size=256, intermediate_size=256)
    base.name_or_path = "base"
    peft.get_peft_model(base, peft.LoraConfig()).save_pretrained("adapter")
    (examples,) = blocks("sh", (ROOT / "docs/llama-cpp.md").read_text("utf-8"))
    for line in examples.splitlines():
        outcome = cli(*shlex.split(line, comments=True)[1:], "--force")
        assert (outcome.status, outcome.err) == (0, "")
    assert ts.diff("base", "restored").equal


@pytest.mark.usefixtures("clone", "diverged_run")
@pytest.mark.parametrize("page", ["README.md", "docs/commands.md", "docs/training-runs.md"])
def test_a_page_shows_what_is_printed(cli, page):
    (console,) = re.findall(r"```console\n\$ (.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    for example in console.split("$ "):
        line, _, shown = example.partition("\n")
        pattern = re.sub(r" in [\d.]+ s", " in ... s", shown)
        assert doctest.OutputChecker().check_output(pattern, cli(*shlex.split(line)[1:]).out, doctest.ELLIPSIS)


@pytest.fixture
def diverged_run(tmp_path):
    write_diverged_run(tmp_path)


@pytest.mark.usefixtures("clone", "diverged_run")
def test_the_page_on_training_runs(cli):
    text = (ROOT / "docs/training-runs.md").read_text("utf-8")
    for line in "\n".join(blocks("sh", text)).splitlines():
        arguments = shlex.split(line, comments=True)[1:]
        outcome = cli(*[path for word in arguments for path in sorted(glob.glob(word)) or [word]])
        assert (outcome.status, outcome.err) == (int("--exclude" not in line), "")
    exec(*blocks("python", text), names := {"ts": ts})
    assert max(filter(names["updates"].get, names["updates"]), key=names["updates"].get) == 1500
