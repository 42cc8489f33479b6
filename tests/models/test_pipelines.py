"""Pipelines and other folders of components open and convert as a whole, and diffusers runs the result."""

import multiprocessing
import re
import shutil
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from library_models import (
    config_of,
    convert,
    files_in,
    image,
    load_causal_model,
    logits,
    pipeline,
    save,
    save_causal_model,
)
from s3_server import operation

import tensorsmith as ts

pytestmark = pytest.mark.consumer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One pipeline in several forms. The variant has other values, and the autoencoder lacks it."""
    top, model = tmp_path_factory.mktemp("pipelines"), pipeline()
    model.save_pretrained(top / "plain")
    model.save_pretrained(top / "bin", safe_serialization=False)
    model.save_pretrained(top / "sharded", max_shard_size="30KB")
    model.to(torch.float16).save_pretrained(top / "variants", variant="fp16", max_shard_size="30KB")
    shutil.copytree(top / "plain", top / "variants", dirs_exist_ok=True)
    for file in (top / "variants/vae").glob("*fp16*"):
        file.unlink()
    return top


@pytest.fixture(scope="module")
def expected(saved):
    return image(saved / "plain")


@pytest.mark.parametrize(
    ("form", "options"),
    [("plain", {"max_shard_size": "30KB", "verify": True}), ("bin", {}), ("sharded", {"resume": True})],
)
def test_a_pipeline_makes_the_same_image(saved, expected, tmp_path, form, options):
    result = convert(saved / form, tmp_path, **options)
    assert (result.warnings, result.left_out) == ((), ())
    assert not list(tmp_path.rglob("*.bin"))
    assert torch.equal(image(tmp_path), expected)


def test_a_cast_pipeline_runs_without_being_told_its_dtype(saved, expected, tmp_path):
    assert convert(saved / "plain", tmp_path, dtype="bf16").warnings == ()
    assert {each["dtype"] for each in ts.inspect(tmp_path)["tensors"]} == {"bfloat16"}
    torch.testing.assert_close(image(tmp_path), expected, atol=0.05, rtol=0)


def test_a_variant_keeps_its_name_and_a_component_may_lack_it(saved, expected, tmp_path):
    result = convert(saved / "variants", tmp_path, variant="fp16", max_shard_size="20KB")
    assert result.warnings == ()
    assert "--variant fp16 for 'vae'" in result.left_out[0]
    assert all(("fp16" in file.name) == (file.parent.name != "vae") for file in tmp_path.rglob("*.safetensors*"))
    assert torch.equal(image(tmp_path, variant="fp16"), image(saved / "variants", variant="fp16"))
    assert not torch.equal(image(tmp_path, variant="fp16"), expected)


def test_without_a_variant_the_default_weights_are_taken(saved, tmp_path):
    convert(saved / "variants", tmp_path)
    assert files_in(tmp_path) == files_in(saved / "plain")
    with pytest.raises(ts.TensorsmithError, match="The variants are 'fp16'"):
        ts.open(saved / "variants", variant="bf16")


def test_in_place_no_old_shard_stays(saved, expected, tmp_path):
    shutil.copytree(saved / "sharded", tmp_path, dirs_exist_ok=True)
    with pytest.raises(ts.TensorsmithError, match="--force"):
        convert(tmp_path, tmp_path)
    result = convert(tmp_path, tmp_path, force=True)
    assert "unet/diffusion_pytorch_model.safetensors.index.json" in result.replaced
    assert files_in(tmp_path) == files_in(saved / "plain")
    assert torch.equal(image(tmp_path), expected)


def test_other_processes_write_the_same_bytes(saved, tmp_path):
    options = {"variant": "fp16", "dtype": "bf16", "max_shard_size": "20KB", "config": {"unet.sample_size": 16}}
    here, there = tmp_path / "here", tmp_path / "there"
    convert(saved / "variants", here, **options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        convert(saved / "variants", there, **options, scheduler=pool)
    assert files_in(here) == files_in(there)
    assert all((here / name).read_bytes() == (there / name).read_bytes() for name in files_in(here))


def test_one_component_is_a_model_with_its_config(saved, tmp_path):
    from transformers import CLIPTextModel

    assert convert(saved / "plain", tmp_path, root="text_encoder", dtype="bf16").warnings == ()
    model, report = CLIPTextModel.from_pretrained(tmp_path, output_loading_info=True)
    assert (model.dtype, any(report.values())) == (torch.bfloat16, False)


def test_a_component_s_config_is_edited_as_the_warning_advises(saved, expected, tmp_path):
    options = {"exclude": "text_encoder.*.layers.1.*", "force": True}
    (warning,) = convert(saved / "plain", tmp_path, **options).warnings
    assert "--config text_encoder.num_hidden_layers=1" in warning
    assert convert(saved / "plain", tmp_path, **options, config={"text_encoder.num_hidden_layers": 1}).warnings == ()
    assert config_of(tmp_path / "text_encoder")["num_hidden_layers"] == 1
    assert image(tmp_path).shape == expected.shape


@pytest.mark.parametrize(
    ("key", "advice"),
    [("cross_attention_dim", "--config unet.cross_attention_dim="), ("scheduler.steps_offset", "parts with weights")],
)
def test_a_key_needs_its_component(saved, tmp_path, key, advice):
    with pytest.raises(ts.TensorsmithError, match=advice):
        convert(saved / "plain", tmp_path, config={key: 0})


def test_what_is_no_longer_a_pipeline_is_said(saved, tmp_path):
    assert "no tensor of 'vae'" in convert(saved / "plain", tmp_path / "a", exclude="vae.*").warnings[0]
    with pytest.warns(UserWarning, match="now in one file"):
        ts.convert(saved / "plain", tmp_path / "a.safetensors")
    with pytest.raises(ts.TensorsmithError, match="would have none"):
        convert(saved / "plain", tmp_path / "b", rename=r"^vae\.=decoder.")


def test_saving_like_a_pipeline(saved, expected, tmp_path):
    with ts.open(saved / "bin") as model:
        assert save({name: model[name].numpy() for name in model}, tmp_path, like=model).warnings == ()
    assert torch.equal(image(tmp_path), expected)


def test_every_command_knows_the_same_names(saved, cli):
    names = [each["name"] for each in ts.inspect(saved / "plain")["tensors"]]
    in_unet = sum(name.startswith("unet.") for name in names)
    assert {name.partition(".")[0] for name in names} == {"text_encoder", "unet", "vae"}
    assert cli("show", saved / "plain", "unet.conv_in.bias").out.startswith("unet.conv_in.bias: float32 [8]")
    assert ts.diff(saved / "bin", saved / "sharded").equal
    assert ts.diff(saved / "bin", saved / "sharded/unet", root_a="unet").equal
    assert not ts.diff(saved / "plain", saved / "variants", variant="fp16").equal
    assert ts.verify(saved / "sharded").tensors == len(names)
    assert ts.verify(saved / "sharded", root="unet").tensors == in_unet
    assert ts.verify(saved / "sharded", include="unet.*").tensors == in_unet
    assert ts.verify(saved / "sharded", exclude="unet.*").tensors == len(names) - in_unet


def test_a_dry_run_and_the_summary_name_the_other_files(saved, cli, tmp_path):
    assert "Copied 'model_index.json', 'scheduler/scheduler_config.json'" in cli("convert", saved / "plain", "o/").out
    (tmp_path / "o/vae/config.json").write_text("mine")
    copying, replacing, _ = cli("convert", saved / "plain", "o/", "--force", "--dry-run").out.splitlines()[-3:]
    assert re.fullmatch("Would copy .*'tokenizer/tokenizer.json'.*", copying)
    assert re.fullmatch("Would replace .*'vae/config.json'.*", replacing)
    assert (tmp_path / "o/vae/config.json").read_text() == "mine"


def test_a_folder_of_components_without_an_index(tmp_path):
    for name, layers in (("draft", 1), ("draft.v2", 2)):
        save_causal_model(tmp_path / "in" / name, num_hidden_layers=layers)
    assert convert(tmp_path / "in", tmp_path / "out", config={"draft.v2.use_cache": False}).warnings == ()
    assert files_in(tmp_path / "out") == files_in(tmp_path / "in")
    for name, uses_cache in (("draft", True), ("draft.v2", False)):
        before, after = (load_causal_model(tmp_path / side / name) for side in ("in", "out"))
        assert torch.equal(logits(before), logits(after))
        assert after.config.use_cache == uses_cache


def test_a_subfolder_called_model_is_taken_and_its_neighbours_are_named(tmp_path):
    for name in ("model", "reward"):
        ts.save({"w": [1.0]}, f"{tmp_path / name}/")
    assert ts.inspect(tmp_path)["left_out"] == ["the other models in 'reward'"]


@pytest.mark.parametrize(("is_in_place", "variant"), [(True, "tuned"), (False, None)])
def test_a_pipeline_s_draft_is_converted_into_its_folder(saved, bucket, s3_server, tmp_path, is_in_place, variant):
    source, url = shutil.copytree(saved / "plain", tmp_path / "source"), f"s3://{bucket.name}/p/"
    for file in source.rglob("*.safetensors") if variant else ():
        file.rename(file.with_suffix(f".{variant}.safetensors"))
    for name in files_in(source):
        bucket.put_object(Key=f"p/{name}", Body=(source / name).read_bytes())

    s3_server.fault = lambda request: "refuse" if operation(request) == "COPY" and "/vae/d" in request.path else None
    with pytest.raises(ts.TensorsmithError, match=r"\.tensorsmith-") as caught:
        ts.convert(url if is_in_place else source, url, variant=variant, dtype="bf16", force=True)
    s3_server.fault = lambda request: None
    draft = re.search(r"whole in (\S+),", str(caught.value))[1]
    with warnings.catch_warnings(action="ignore"):
        ts.convert(f"{draft}/", url, force=True)

    keys = [each.key.removeprefix("p/") for each in bucket.objects.all() if ".tensorsmith-" not in each.key]
    assert sorted(keys) == files_in(source)
    convert(source, tmp_path / "direct", variant=variant, dtype="bf16")
    assert ts.diff(url, tmp_path / "direct", variant=variant).equal
