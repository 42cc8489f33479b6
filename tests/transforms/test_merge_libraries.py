"""What transformers and diffusers make of a merge."""

import copy
from pathlib import Path

import library_models
import pytest
import tiny_models
import torch
from library_models import TOKENS, causal_model, load_causal_model
from merges import merge, stacking
from safetensors.torch import load_file, save_file

import tensorsmith as ts

pytestmark = pytest.mark.consumer

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOWS = {"layer_types": [SLIDING, SLIDING, FULL], "sliding_window": 4}
THREE = {"num_hidden_layers": 3}
# By architecture, its settings for three layers that are not all alike.
STACKS = {
    "llama": THREE,
    "llama-tied": THREE,
    "qwen2": THREE | WINDOWS | {"use_sliding_window": True},
    "gemma3": THREE | WINDOWS,
    "gpt2": THREE,
    "mixtral": THREE,
    "qwen3-moe": THREE | {"mlp_only_layers": [1]},
    "deepseek-v3": THREE | {"first_k_dense_replace": 2},
    "llama4-text": THREE | {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 3},
    "mamba": THREE,
    "llava": {"text_config": tiny_models.TEXT | THREE, "vision_config": tiny_models.VISION | THREE},
    "gemma3-vision": {"text_config": tiny_models.TEXT | THREE | WINDOWS},
    "qwen2.5-vl": {"text_config": tiny_models.TEXT | THREE | {"rope_parameters": tiny_models.MROPE}},
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@torch.no_grad()
def tuned(model, seed):
    model = copy.deepcopy(model)
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight += 0.02 * torch.randn_like(weight)
    return model


def assert_mean(merged, *models):
    states = [model.state_dict() for model in models]
    expected = {name: sum(state[name] for state in states) / len(states) for name in states[0]}
    torch.testing.assert_close(dict(merged.state_dict()), expected)


def layers_of(model):
    stacks = [(name, each) for name, each in model.named_modules() if isinstance(each, torch.nn.ModuleList)]
    return next(each for name, each in stacks if "vis" not in name)


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_of_slices_loads_and_generates(name):
    first = tiny_models.built(name, torch.float32, **copy.deepcopy(STACKS[name]))
    second = tuned(first, 1)
    first.save_pretrained("a")
    second.save_pretrained("b")
    assert not merge("out/", recipe=stacking(("a", 1, 3), ("b", 2, 3), ("a", 2, 3))).warnings
    model, report = type(first).from_pretrained("out", output_loading_info=True)
    assert not any(report.values()), report
    expected = [*layers_of(first)[1:], layers_of(second)[2], layers_of(first)[2]]
    for layer, original in zip(layers_of(model), expected, strict=True):
        torch.testing.assert_close(layer.state_dict(), original.state_dict(), rtol=0, atol=0)
    if kinds := getattr(first.config.get_text_config(), "layer_types", None):
        assert model.config.get_text_config().layer_types == [kinds[1], *[kinds[2]] * 3]
    assert model.generate(TOKENS, min_new_tokens=2, max_new_tokens=2, do_sample=False).shape == (1, 6)


def test_slices_need_one_stack():
    tiny_models.built("t5").save_pretrained("a")
    with pytest.raises(ts.TensorsmithError, match="one stack of numbered layers"):
        merge("out/", recipe=stacking(("a", 0, 1)))


@pytest.mark.parametrize("ties", [(True, True), (True, False), (False, True)])
def test_a_tied_model_lends_its_embedding_as_a_head(ties):
    models = [tuned(causal_model(tie_word_embeddings=is_tied), seed) for seed, is_tied in enumerate(ties)]
    models[0].save_pretrained("a", max_shard_size="50kB")
    models[1].config.save_pretrained("b")
    torch.save(models[1].state_dict(), "b/pytorch_model.bin")
    assert not merge(["a", "b"], "out/").warnings
    merged = load_causal_model("out")
    assert_mean(merged, *models)
    assert merged.config.tie_word_embeddings == all(ties)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(factor):
    for seed, folder in enumerate(["base", "a", "b"]):
        tuned(causal_model(tie_word_embeddings=True), seed).save_pretrained(folder)
        state = load_file(f"{folder}/model.safetensors")
        head = {"lm_head.weight": factor * state["model.embed_tokens.weight"]}
        save_file(state | head, f"{folder}/model.safetensors", {"format": "pt"})
    merge(["a", "b"], "mean/")
    assert_mean(load_causal_model("mean"), load_causal_model("a"), load_causal_model("b"))
    merge(["a", "b"], "dare/", method="dare_linear", base="base", density=0.5)
    state = load_file("dare/model.safetensors")
    assert state["lm_head.weight"].equal(state["model.embed_tokens.weight"]) == (factor == 1)


def test_pipelines_are_averaged_component_by_component():
    pipeline, parts = library_models.pipeline(), ("unet", "vae", "text_encoder")
    originals = {name: getattr(pipeline, name) for name in parts}
    pipeline.save_pretrained("a")
    pipeline.register_modules(**{name: tuned(part, 1) for name, part in originals.items()})
    pipeline.save_pretrained("b", safe_serialization=False)
    assert not merge(["a", "b"], "out/").warnings
    merged = type(pipeline).from_pretrained("out")
    for name, part in originals.items():
        assert_mean(getattr(merged, name), part, getattr(pipeline, name))
    assert library_models.image(Path("out")).isfinite().all()
