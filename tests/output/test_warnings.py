"""An output that won't be what its user thinks gets a warning whose advice works. Any other gets none."""

import json
import re
import shutil

import pytest
import torch
from library_models import causal_model, convert, load_causal_model, logits, pipeline, save_causal_model, with_lora
from sharded_files import write_dcp

import tensorsmith as ts

pytestmark = pytest.mark.consumer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_causal_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Its config also has an entry for each layer."""
    return save_causal_model(tmp_path_factory.mktemp("tied"), "qwen3", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    with_lora(causal_model()).save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "fp16", "max_shard_size": "20KB", "dedupe": True},
        {"config": {"max_position_embeddings": 32, "my_own_note": "tuned"}},
        {"exclude": "lm_head.*", "config": {"tie_word_embeddings": True}},
        {"exclude": "model.layers.3.*", "config": {"num_hidden_layers": 3}},
    ],
)
def test_no_warning_for_a_model_that_loads(base, tied, tmp_path, options):
    for source in (base, tied):
        assert convert(source, tmp_path / source.name, **options).warnings == ()
        assert logits(load_causal_model(tmp_path / source.name)).isfinite().all()


def test_a_warning_is_a_line_on_stderr(base, cli):
    outcome = cli("convert", base, "out/", "--exclude", "model.layers.3.*")
    assert (outcome.status, outcome.err.count("\n")) == (0, 1)
    assert outcome.err.startswith("warning: model.layers.* has 3 layers")
    assert "add --config num_hidden_layers=3" in outcome.err


def test_a_gap_between_layers(base, tmp_path):
    options = {"exclude": "model.layers.2.*", "force": True}
    (warning,) = convert(base, tmp_path, **options).warnings
    assert "from 0 to 2 with --rename and add --config num_hidden_layers=3" in warning
    mended = convert(base, tmp_path, **options, rename=r"layers\.3\.=layers.2.", config={"num_hidden_layers": 3})
    assert mended.warnings == ()
    expected = causal_model()
    del expected.model.layers[2]
    assert torch.equal(logits(load_causal_model(tmp_path)), logits(expected))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"config": {"num_hidden_layers": 6}}, "gets random weights"),
        ({"config": {"num_hidden_layers": 2}}, "never used"),
        ({"config": {"vocab_size": 30}}, "--config vocab_size=24"),
        ({"config": {"intermediate_size": 64}}, "--config intermediate_size=48"),
        ({"config": {"tie_word_embeddings": False}}, "no head of its own"),
        ({"exclude": "model.norm.*"}, "'model.norm.weight'"),
        ({"exclude": "model.norm.*", "config": {"max_position_embeddings": 99}}, "'model.norm.weight'"),
        ({"permute": "*up_proj.weight=1,0", "config": {"use_cache": False}}, "has the shape [32, 48]"),
    ],
)
def test_a_config_that_no_longer_fits(tied, tmp_path, options, said):
    (warning,) = convert(tied, tmp_path, **options).warnings
    assert said in warning
    with pytest.raises((AssertionError, RuntimeError), match=r"_keys|mismatched"):
        load_causal_model(tmp_path)


def test_a_misspelt_key(base, tmp_path):
    (warning,) = convert(base, tmp_path, config={"num_hiden_layers": 2}).warnings
    assert "Did you mean 'num_hidden_layers'?" in warning


@pytest.mark.parametrize("file", ["", "adapter_model.safetensors"])
def test_an_adapter_as_a_second_source(base, adapter, tmp_path, file):
    (warning,) = convert([base, adapter / file], tmp_path).warnings
    assert "is an adapter, and was not merged" in warning


def test_a_bare_cast_to_float8(base, tmp_path):
    (warning,) = convert(base, tmp_path / "out", dtype="float8_e4m3fn", dry_run=True).warnings
    assert "writes no scales" in warning


def test_a_model_folder_written_to_gguf(base, adapter, tmp_path):
    for source in (base, adapter):
        with pytest.warns(UserWarning, match=r"llama\.cpp can't load.*add --target llama\.cpp"):
            ts.convert(source, tmp_path / f"{source.name}.gguf")
    assert ts.convert(base / "model.safetensors", tmp_path / "tensors.gguf").warnings == ()


def test_an_adapter_that_the_destination_already_has(base, adapter, tmp_path):
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    (warning,) = convert(base, tmp_path).warnings
    assert "delete its adapter_config.json" in warning
    assert not torch.equal(logits(load_causal_model(tmp_path)), logits(causal_model()))
    assert convert(tmp_path, tmp_path, force=True).warnings == ()
    (tmp_path / "adapter_config.json").unlink()
    assert torch.equal(logits(load_causal_model(tmp_path)), logits(causal_model()))


def kept(warning):
    return re.findall("'(.+?)'", warning.partition(" from the model")[0])


def test_settings_that_stay_from_the_model_that_is_replaced(base, tmp_path):
    transformers = pytest.importorskip("transformers")
    old = shutil.copytree(base, tmp_path / "old")
    (old / "chat_template.jinja").write_text("the old one")
    (old / "additional_chat_templates").mkdir()
    (old / "additional_chat_templates/tool_use.jinja").write_text("the old one, with tools")
    (old / "generation_config.json").write_text('{"eos_token_id": 7}')
    (old / "README.md").write_text("mine")
    assert convert(old, old, force=True).warnings == ()
    new = shutil.copytree(base, tmp_path / "new", ignore=shutil.ignore_patterns("generation_config.json"))

    (warning,) = convert(new, old, force=True).warnings
    assert transformers.AutoTokenizer.from_pretrained(old).chat_template["default"] == "the old one"
    assert load_causal_model(old).generation_config.eos_token_id == 7
    for name in kept(warning):
        (old / name).unlink()
    assert transformers.AutoTokenizer.from_pretrained(old).chat_template is None
    assert (
        load_causal_model(old).generation_config.eos_token_id == load_causal_model(new).generation_config.eos_token_id
    )
    assert (old / "README.md").exists()
    assert convert(new, old, force=True).warnings == ()


@pytest.mark.parametrize(
    ("brought", "left"),
    [
        ("preprocessor_config.json", "processor_config.json"),
        ("config.json", "config_sentence_transformers.json"),
        ("config.json", "quantize_config.json"),
        ("model.safetensors", "model.fp16.safetensors"),
    ],
)
def test_a_file_that_is_read_with_a_new_one_or_in_its_place(base, tmp_path, brought, left):
    old, new = (shutil.copytree(base, tmp_path / name) for name in ("old", "new"))
    (old / left).write_text("{}")
    (new / brought).touch()
    assert list(map(kept, convert(new, old, force=True).warnings)) == [[left]]


def test_a_variant_that_leaves_the_old_default_weights(base, tmp_path):
    old, new = (shutil.copytree(base, tmp_path / name) for name in ("old", "new"))
    (new / "model.safetensors").rename(new / "model.fp16.safetensors")
    assert list(map(kept, convert(new, old, force=True).warnings)) == [["model.safetensors"]]


def test_the_tokenizer_of_another_kind_of_model(base, tied, tmp_path):
    old = shutil.copytree(base, tmp_path / "old")
    for source, expected in ((base, []), (tied, [["tokenizer.json", "tokenizer_config.json"]])):
        new = shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("tokenizer*"))
        assert list(map(kept, convert(new, old, force=True).warnings)) == expected


@pytest.mark.parametrize("job", ["quantize", "lora", "merge", "cast"])
def test_a_variant_that_a_job_in_place_outdates(base, adapter, tmp_path, job):
    folder = shutil.copytree(base, tmp_path / "model")
    shutil.copy(folder / "model.safetensors", folder / "model.fp32.safetensors")
    if job == "merge":
        with pytest.warns(UserWarning, match="keeps") as caught:
            ts.merge([folder, base], f"{folder}/", weights=[1, 3], force=True)
        said = [str(each.message) for each in caught]
    else:
        options = {"quantize": {"quantize": "fp8"}, "lora": {"lora": adapter}, "cast": {"dtype": "bf16"}}[job]
        said = convert(folder, folder, force=True, **options).warnings
    assert list(map(kept, said)) == ([] if job == "cast" else [["model.fp32.safetensors"]])


def test_a_variant_beside_weights_of_another_format(base, adapter, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "model.fp32.safetensors")
    torch.save(causal_model().state_dict(), folder / "pytorch_model.bin")
    assert list(map(kept, convert(folder, folder, lora=adapter, force=True).warnings)) == [["model.fp32.safetensors"]]


def test_a_selection_outdates_the_variants_of_only_what_it_changes(tmp_path):
    for variant in (None, "fp32"):
        pipeline().save_pretrained(tmp_path, variant=variant, max_shard_size="20KB")
    assert convert(tmp_path, tmp_path, include="unet.*", dtype="bf16", force=True).warnings == ()
    said = convert(tmp_path, tmp_path, exclude="vae.quant_conv.*", force=True).warnings
    assert {name.partition("/")[0] for name in kept(said[0])} == {"vae"}


def test_dequantising_plain_weights_under_a_quantised_config(base, tmp_path):
    convert(base, tmp_path / "model", quantize="fp8")
    assert convert(tmp_path / "model", tmp_path / "plain", dequantize=True).warnings == ()
    shutil.copy(base / "model.safetensors", tmp_path / "model")
    (warning,) = convert(tmp_path / "model", tmp_path / "out", dequantize=True).warnings
    assert "there are none to decode" in warning


def test_layers_that_are_not_all_alike(tmp_path):
    source = save_causal_model(tmp_path / "in", "gemma2")
    options, config = {"exclude": "model.layers.3.*", "force": True}, {"num_hidden_layers": 3}
    (warning,) = convert(source, tmp_path / "out", **options, config=config).warnings
    config["layer_types"] = json.loads(re.search("--config 'layer_types=(.*)'", warning)[1])
    assert convert(source, tmp_path / "out", **options, config=config).warnings == ()
    assert len(load_causal_model(tmp_path / "out").model.layers) == 3


def test_a_checkpoint_in_the_layout_of_torch_s_tutorial(base, tmp_path):
    model = load_causal_model(base)
    state = {f"app.model.{name}": weight for name, weight in model.state_dict().items()}
    state["app.optim.state.lm_head.weight.exp_avg"] = torch.zeros(4, 4)
    shutil.copy(base / "config.json", source := write_dcp(tmp_path / "run", state, 1))
    with pytest.raises(ts.TensorsmithError, match=r"Did you mean 'app\.model'"):
        convert(source, tmp_path / "refused", root="model")
    assert any("state of training" in each for each in convert(source, tmp_path / "all", root="app").warnings)
    assert convert(source, tmp_path / "model", root="app.model").warnings == ()
    assert torch.equal(logits(load_causal_model(tmp_path / "model")), logits(model))
