"""The manual's examples do what it says."""

import os
import re
import shutil
from pathlib import Path

import exported_models
import llama_cpp_programs
import manual
import pytest
import tiny_models
import torch
from distributed import LocalCluster
from example_inputs import write_inputs
from web_server import serving_as_hub

import tensorsmith as ts

PAGES = [*manual.ROOT.glob("*.md"), *manual.ROOT.glob("docs/*.md")]


def text_of(page):
    return (manual.ROOT / page).read_text("utf-8")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(autouse=True)
def _among_the_inputs(inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, copy_function=os.link, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def loaded(folder):
    loader = pytest.importorskip("transformers").AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def weights(folder):
    return {name: weight.float() for name, weight in loaded(folder).state_dict().items()}


def assert_rounded_from(folder, expected):
    torch.testing.assert_close(weights(folder), expected, rtol=2**-8, atol=1e-7)


def with_adapter():
    return pytest.importorskip("peft").PeftModel.from_pretrained(loaded("base"), "adapter").merge_and_unload()


@pytest.mark.consumer
def test_the_readme():
    names, warnings = manual.follow(text_of("README.md"))
    assert (len(names["state_dict"]), warnings) == (39, [])
    assert tiny_models.error_of("served", loaded("base")) < tiny_models.TOLERANCES["fp8"]
    assert tiny_models.error_of("served", with_adapter()) > 2 * tiny_models.TOLERANCES["fp8"]
    ids, logits = llama_cpp_programs.evaluated(Path("model.gguf").absolute(), exported_models.PROMPT)
    adapted, plain = (
        llama_cpp_programs.error(logits, exported_models.output_of(model.float(), ids))
        for model in (with_adapter(), loaded("base"))
    )
    assert adapted < 0.3 < plain


@pytest.mark.parametrize("page", ["commands", "comparing", "llama-cpp", "managers", "quantization", "tensors"])
def test_a_page_that_shows_its_results(page):
    assert len(manual.blocks(text := text_of(f"docs/{page}.md"))) > 1
    assert manual.follow(text)[1] == []


@pytest.mark.parametrize(
    ("page", "copies"), [("converting", ["new-model", "grafted"]), ("consolidating", ["whole", "actor"])]
)
@pytest.mark.consumer
def test_a_page_whose_folders_hold_the_base(page, copies):
    manual.follow(text_of(f"docs/{page}.md"))
    for folder in copies:
        assert tiny_models.error_of(folder, loaded("base")) == 0


@pytest.mark.consumer
def test_model_folders():
    manual.follow(text_of("docs/models.md"))
    assert len(loaded("pruned").model.layers) == 2
    pytest.importorskip("diffusers").DiffusionPipeline.from_pretrained("small", variant="fp16")


@pytest.mark.consumer
def test_merging():
    manual.follow(text_of("docs/merging.md"))
    base, adapted = weights("base"), with_adapter()
    assert tiny_models.error_of("merged", adapted) < 0.02
    assert tiny_models.error_of("served", adapted) < tiny_models.TOLERANCES["fp8"]

    sweep = [weights(folder) for folder in Path("sweep").iterdir()]
    assert_rounded_from("mean", {name: sum(each[name] for each in sweep) / 3 for name in base})

    name = "model.layers.3.self_attn.v_proj.weight"
    code, maths, both = (weights(folder)[name] - base[name] for folder in ("code", "maths", "both"))
    agree = (code * maths > 0) & (code.abs() > 2 * code.abs().median()) & (maths.abs() > 2 * maths.abs().median())
    assert agree.sum() > 100
    torch.testing.assert_close(both[agree], (code + maths)[agree] / 2, rtol=0, atol=3e-4)

    pruned = loaded("base")
    del pruned.model.layers[1:3]
    assert tiny_models.error_of("pruned", pruned) == 0


@pytest.mark.consumer
def test_the_python_guide():
    _, (warning,) = manual.follow(text_of("docs/python.md"))
    assert "experts" in warning
    assert len(loaded("shorter").model.layers) == 3

    code, maths = weights("code"), weights("maths")
    assert_rounded_from("blend", {name: 0.25 * code[name] + 0.75 * maths[name] for name in code})

    split = loaded("split")
    assert type(split).__name__ == "MistralForCausalLM"
    torch.testing.assert_close(tiny_models.logits(split), tiny_models.logits(loaded("phi3")))

    ts.assert_close(ts.open("stacked"), weights("moe"), rtol=0, atol=0)
    assert tiny_models.error_of("stacked", loaded("moe")) == 0


def test_training_runs():
    text = text_of("docs/training-runs.md")
    updates = manual.follow(text)[0]["updates"]
    (examples,) = [block for language, block in manual.blocks(text) if language == "sh"]
    assert [manual.printed_by(line).startswith("SUSPECT") for line in examples.splitlines()] == [True, False]
    assert max(filter(updates.get, updates), key=updates.get) == 1500


def test_remote_storage(bucket, tmp_path, monkeypatch):
    ts.convert("base", f"s3://{bucket.name}/old/")
    with (
        serving_as_hub(tmp_path / "base") as hub,
        LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster,
    ):
        settings = {"ENDPOINT": hub.url, "HUB_CACHE": str(tmp_path / "cache"), "HUB_OFFLINE": "0", "TOKEN": "hf_dummy"}
        for name, value in settings.items():
            monkeypatch.setenv(f"HF_{name}", value)
        text = text_of("docs/remote.md").replace("tcp://head:8786", cluster.scheduler_address)
        manual.follow(text.replace("s3://bucket/", f"s3://{bucket.name}/"))
    assert {"new/model.safetensors", "fp8/model.safetensors"} < {each.key for each in bucket.objects.all()}


def test_on_a_gpu(device):
    names, _ = manual.follow(text_of("docs/cuda.md").replace("cuda:0", device))
    assert names["on_host"].shape == (256,)
    assert ts.diff("model.safetensors", "base").equal


def anchors_of(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors_of(target), (page.name, path, anchor)
