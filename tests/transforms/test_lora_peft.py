"""A merged model, loaded by transformers, computes what the base computes with the unmerged adapter in peft."""

import pytest
import tiny_models
import torch
from adapters import WEIGHTS, error_of, grown, saved_base, trained
from library_models import config_of, convert, files_in, tokenizer
from safetensors.torch import load_file, save_file

import tensorsmith as ts

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = [pytest.mark.consumer, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

EXACT = 1e-5  # in float32. Leaving out one module's delta gives more than 1e-3
V = {"target_modules": ["v_proj"]}
ALL = {"target_modules": "all-linear"}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TOKENS = {"trainable_token_indices": [7, 4]}
DORA = {"use_dora": True}
ENSURED = {"ensure_weight_tying": True}


def on(*modules):
    return {"target_modules": list(modules)}


def saving(*modules):
    return {"modules_to_save": list(modules)}


@pytest.fixture
def merged(tmp_path):
    """Gives the folder of the base merged with the adapter, once no warning was given."""

    def merge(lora="adapter", **options):
        adapters = [tmp_path / name for name in lora.split()]
        assert convert(tmp_path / "base", tmp_path / "out", lora=adapters, **options).warnings == ()
        return tmp_path / "out"

    return merge


CASES = {
    "plain": ("llama", ALL),
    "rslora": ("llama", V | {"use_rslora": True}),
    "patterns": ("llama", ALL | {"rank_pattern": {"v_proj": 2, "proj": 3}, "alpha_pattern": {r"mlp\.(up|down)_.*": 1}}),
    "dora": ("llama", ALL | DORA),
    "embedding": ("llama", on("embed_tokens", "lm_head")),
    "embedding-dora": ("llama", on("embed_tokens", "lm_head") | DORA),
    "scaled-embedding": ("gemma3", on("embed_tokens")),
    "conv1d": ("gpt2", ALL),
    "conv1d-dora": ("gpt2", ALL | DORA),
    "lora-bias": ("qwen2", V | {"lora_bias": True}),
    "own-biases": ("qwen2", V | {"bias": "lora_only"}),
    "all-biases": ("bert", on("value") | {"bias": "all"}),
    "whole-modules": ("llama", V | saving("norm", "up_proj", "lm_head")),
    "tokens": ("llama", V | TOKENS),
    "velora": ("llama", V | {"velora_config": {"num_groups": 2}}),
    "renamed-head": ("gpt-neox", on("lm_head", "dense")),
    "split-experts": ("qwen3-moe", EXPERTS),
    "one-parameter": ("qwen3-moe", V | {"target_parameters": ["experts.gate_up_proj"]}),
    "renamed-experts": ("mixtral", ALL),
    "shared-experts": ("deepseek-v3", ALL),
    "transposed-experts": ("gpt-oss", EXPERTS),
    "llava": ("llava", ALL),
    "qwen-vl": ("qwen2.5-vl", ALL),
    "gemma-vision": ("gemma3-vision", ALL),
    "t5": ("t5", ALL),
    "t5-tokens": ("t5", on("v") | TOKENS),
    "whisper": ("whisper", ALL),
}


@pytest.mark.parametrize("case", CASES)
def test_the_merge_computes_what_peft_does(tmp_path, merged, case):
    name, settings = CASES[case]
    adapted = trained(saved_base(name, tmp_path / "base"), tmp_path / "adapter", **settings)
    assert error_of(tmp_path / "base", adapted) > 100 * EXACT
    assert error_of(merged(), adapted) < EXACT


def test_experts_that_are_stored_fused(tmp_path, merged):
    adapted = trained(saved_base("qwen3-moe", tmp_path / "base", is_fused=True), tmp_path / "adapter", **ALL)
    assert error_of(merged(), adapted) < EXACT


TIED = {  # with whether the tie holds
    "neither": ("llama-tied", V, True),
    "embedding": ("llama-tied", on("embed_tokens"), False),
    "head": ("llama-tied", on("lm_head"), False),
    "both": ("llama-tied", on("embed_tokens", "lm_head"), False),
    "ensured": ("llama-tied", on("embed_tokens") | ENSURED, True),
    "ensured-dora": ("llama-tied", on("embed_tokens") | ENSURED | DORA, False),
    "ensured-copy": ("llama-tied", V | saving("embed_tokens") | ENSURED, True),
    "ensured-in-vain": ("gpt2", on("c_fc") | saving("wte") | ENSURED, False),
    "copy": ("llama-tied", V | saving("lm_head"), False),
    "tokens": ("llama-tied", V | TOKENS, True),
    "tokens-under-a-delta": ("llama-tied", on("lm_head") | TOKENS, False),
    "tokens-of-the-head": ("llama-tied", V | {"trainable_token_indices": {"lm_head": [7, 4]}}, False),
    "composite": ("gemma3-vision", on("lm_head"), False),
    "masked-embedding": ("bert", on("word_embeddings") | ENSURED, False),
    "masked-head": ("bert", on("decoder"), False),
    "masked-copy": ("albert", on("value") | saving("decoder"), False),
    "generator": ("electra", on("word_embeddings"), False),
    "speech": ("whisper", on("proj_out"), False),
}


@pytest.mark.parametrize("case", TIED)
def test_embeddings_are_untied_only_if_they_must_be(tmp_path, merged, case):
    name, settings, holds = TIED[case]
    adapted = trained(saved_base(name, tmp_path / "base"), tmp_path / "adapter", **settings)
    out = merged()
    assert error_of(out, adapted) < EXACT
    assert config_of(out).get("tie_word_embeddings", True) == holds
    assert (set(ts.open(out)) == set(ts.open(tmp_path / "base"))) == holds


def test_an_encoder_decoder_is_not_untied(tmp_path, merged):
    trained(saved_base("t5", tmp_path / "base"), tmp_path / "adapter", **on("lm_head"))
    with pytest.raises(ts.TensorsmithError, match="encoder-decoder model can't be untied"):
        merged()


def test_a_t5_with_a_head_of_its_own(tmp_path, merged):
    model = tiny_models.built("t5", torch.float32, tie_word_embeddings=False)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    model.save_pretrained(tmp_path / "base")
    adapted = trained(model, tmp_path / "adapter", **on("lm_head"))
    assert error_of(merged(), adapted) < EXACT


GROWN = {
    "copies": ("llama", V | saving("embed_tokens", "lm_head")),
    "tied-copies": ("llama-tied", V | saving("embed_tokens", "lm_head")),
    "untrained": ("llama-tied", V),
    "tokens": ("llama-tied", V | {"trainable_token_indices": [98, 4]}),
    "delta": ("llama", on("embed_tokens", "lm_head")),
    "composite": ("llava", V | saving("lm_head")),
    "masked": ("bert", on("value")),
    "encoder-decoder": ("t5", on("v")),
}


@pytest.mark.parametrize("case", GROWN)
def test_the_config_and_tokenizer_follow_a_grown_vocabulary(tmp_path, merged, case):
    name, settings = GROWN[case]
    adapted = trained(grown(saved_base(name, tmp_path / "base"), 100), tmp_path / "adapter", **settings)
    words = tokenizer()
    words.save_pretrained(tmp_path / "base")
    words.add_tokens(["<tool>"])
    words.save_pretrained(tmp_path / "adapter")
    out = merged()
    assert error_of(out, adapted) < EXACT
    assert transformers.PreTrainedTokenizerFast.from_pretrained(out).encode("a <tool>") == words.encode("a <tool>")


def test_a_grown_vocabulary_without_its_tokenizer_warns(tmp_path):
    trained(grown(saved_base("llama", tmp_path / "base"), 100), tmp_path / "adapter", **V)
    tokenizer().save_pretrained(tmp_path / "base")
    (warning,) = convert(tmp_path / "base", tmp_path / "out", lora=tmp_path / "adapter").warnings
    assert "from 96 to 100 rows, and has no tokenizer" in warning


def test_a_head_that_grew_and_was_not_saved_needs_the_resized_base(tmp_path, merged):
    resized = grown(saved_base("llama", tmp_path / "base"), 100)
    adapted = trained(resized, tmp_path / "adapter", **on("embed_tokens"))
    with pytest.raises(ts.TensorsmithError, match="Merge it into the resized model"):
        merged()
    resized.save_pretrained(tmp_path / "base")
    assert error_of(merged(), adapted) < EXACT


def test_one_file_says_which_config_it_needs(tmp_path):
    trained(saved_base("llama-tied", tmp_path / "base"), tmp_path / "adapter", **on("lm_head"))
    with pytest.warns(UserWarning, match="needs tie_word_embeddings=false"):
        ts.convert(tmp_path / "base", tmp_path / "out.safetensors", lora=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("llama-tied", "Sequence", on("v_proj", "embed_tokens") | {"task_type": "SEQ_CLS"}),
        ("llama-tied", "Sequence", V | saving("score")),
        ("llama-classifier", "Token", V | {"task_type": "TOKEN_CLS"}),
        ("gemma3", "Sequence", V | {"task_type": "SEQ_CLS"}),
    ],
)
def test_the_config_follows_a_head_for_a_task(tmp_path, merged, name, kind, settings):
    saved_base(name, tmp_path / "base")
    loader = getattr(transformers, f"AutoModelFor{kind}Classification")
    model = loader.from_pretrained(tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True)
    adapted = trained(model, tmp_path / "adapter", **settings)
    out = merged()
    assert config_of(out)["architectures"] == [type(model).__name__]
    assert error_of(out, adapted) < EXACT


def test_a_pooler_that_was_never_saved_warns(tmp_path):
    saved_base("bert", tmp_path / "base")
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    trained(model, tmp_path / "lacking", **on("value"), task_type="SEQ_CLS")
    (warning,) = convert(tmp_path / "base", tmp_path / "out", lora=tmp_path / "lacking").warnings
    assert "has the pooler" in warning
    adapted = trained(model, tmp_path / "whole", **on("value") | saving("pooler"), task_type="SEQ_CLS")
    assert convert(tmp_path / "base", tmp_path / "mended", lora=tmp_path / "whole").warnings == ()
    loaded = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "mended")
    torch.testing.assert_close(tiny_models.logits(loaded), tiny_models.logits(adapted))


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_vision_model_with_a_convolution(tmp_path, merged, use_dora):
    torch.manual_seed(0)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**tiny_models.VISION))
    model.save_pretrained(tmp_path / "base")
    adapted = trained(model, tmp_path / "adapter", **on("projection", "v_proj", "fc1"), use_dora=use_dora)
    pixels = torch.randn(1, 3, 28, 28)
    torch.testing.assert_close(type(model).from_pretrained(merged())(pixels).logits, adapted(pixels).logits)


def test_a_checkpoint_without_the_model_s_prefix(tmp_path, merged):
    adapted = trained(saved_base("gpt2", tmp_path / "base"), tmp_path / "adapter", **on("c_proj", "wte"))
    file = tmp_path / "base/model.safetensors"
    save_file({name.removeprefix("transformer."): each for name, each in load_file(file).items()}, file)
    assert error_of(merged(), adapted) < EXACT


@pytest.mark.parametrize("scale", [0, -0.5, 2])
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_scale_is_peft_s(tmp_path, merged, scale, use_dora):
    adapted = trained(saved_base("llama", tmp_path / "base"), tmp_path / "adapter", **V, use_dora=use_dora)
    with peft.helpers.rescale_adapter_scale(adapted, scale):
        assert error_of(merged(lora_scale=scale), adapted) < EXACT


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("llama", V | DORA, ALL),
        ("llama", on("lm_head"), on("lm_head", "embed_tokens")),  # each has a copy of the base's head
        ("llama-tied", on("embed_tokens"), on("lm_head")),
    ],
)
def test_several_adapters_act_together(tmp_path, merged, name, first, second):
    model = saved_base(name, tmp_path / "base")
    adapted = trained(model, tmp_path / "a", **first)
    trained(model, tmp_path / "b", seed=2, **second)
    adapted.load_adapter(tmp_path / "b", "b")
    adapted.base_model.set_adapter(["default", "b"])
    assert error_of(merged("a b"), adapted.eval()) < EXACT


def test_growing_a_vocabulary_keeps_an_earlier_adapter_s_rows(tmp_path, merged):
    model = saved_base("llama-tied", tmp_path / "base")
    first = trained(model, tmp_path / "a", **on("lm_head"))
    second = trained(grown(model, 100), tmp_path / "b", **V)
    head = first.get_output_embeddings()
    expected = torch.cat([head.weight + head.get_delta_weight("default"), second.get_output_embeddings().weight[96:]])
    torch.testing.assert_close(load_file(merged("a b") / "model.safetensors")["lm_head.weight"], expected)


@pytest.mark.parametrize(("second", "words"), [(on("q_proj") | saving("v_proj"), "is not kept"), (V | DORA, "first")])
def test_an_adapter_that_interferes_with_an_earlier_one_warns(tmp_path, second, words):
    model = saved_base("llama", tmp_path / "base")
    trained(model, tmp_path / "a", **V)
    trained(model, tmp_path / "b", **second)
    (warning,) = convert(tmp_path / "base", tmp_path / "out", lora=[tmp_path / "a", tmp_path / "b"]).warnings
    assert "v_proj" in warning
    assert words in warning


@pytest.mark.parametrize("given", ["", "/adapter_model.bin", "/adapter_config.json"])
def test_a_trainer_s_checkpoint_in_the_older_format(tmp_path, merged, given):
    folder = tmp_path / "checkpoint-500"
    adapted = trained(saved_base("llama", tmp_path / "base"), folder, **V)
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
        torch.save({"state": torch.ones(3)}, folder / name)
    out = merged(folder.name + given)
    assert error_of(out, adapted) < EXACT
    assert files_in(out) == files_in(tmp_path / "base")


def test_an_adapter_beside_its_base_is_not_applied_twice(tmp_path, merged):
    base = tmp_path / "base"
    adapted = trained(saved_base("llama", base), base, **V)
    assert error_of(merged("base"), adapted) < EXACT
    (warning,) = convert(base, base, lora=base, force=True).warnings
    assert "delete its adapter_config.json" in warning
    (base / "adapter_config.json").unlink()
    assert error_of(base, adapted) < EXACT


def test_in_place(tmp_path):
    base = tmp_path / "base"
    adapted = trained(saved_base("llama-tied", base), tmp_path / "adapter", **on("v_proj", "lm_head"))
    assert convert(base, base, lora=tmp_path / "adapter", force=True).warnings == ()
    assert error_of(base, adapted) < EXACT


def test_quantising_a_merge_is_quantising_its_result(tmp_path, merged):
    trained(saved_base("llama-tied", tmp_path / "base"), tmp_path / "adapter", **on("v_proj", "lm_head"))
    convert(merged(), tmp_path / "two", quantize="w4a16")
    convert(tmp_path / "base", tmp_path / "one", lora=tmp_path / "adapter", quantize="w4a16")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "one" / name).read_bytes() == (tmp_path / "two" / name).read_bytes()
