"""The LoRA files of diffusers, kohya's scripts and ComfyUI, into pipelines and single files."""

import re
import shlex

import pytest
import torch
from adapters import noise, trained
from library_models import convert, pipeline
from safetensors.torch import load_file, save_file

import tensorsmith as ts

diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
pytestmark = pytest.mark.consumer

UNET = ["to_q", "to_out.0", "proj_in", "conv1", "ff.net.2"]
TEXT = ["q_proj", "fc1"]


@torch.no_grad()
def adapt(model, targets, **settings):
    """Gives the adapter's tensors and its settings."""
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 2, "target_modules": targets} | settings)
    model.add_adapter(config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return peft.get_peft_model_state_dict(model), config.to_dict()


def latents(loaded):
    loaded.set_progress_bar_config(disable=True)
    options = {"height": 8, "width": 8, "num_inference_steps": 1, "output_type": "latent"}
    return loaded("a red cat", generator=torch.Generator().manual_seed(0), **options).images


def assert_merges_to(adapted, lora, tmp_path):
    assert convert(tmp_path / "base", tmp_path / "out", lora=lora).warnings == ()
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(latents(loaded), latents(adapted))


@pytest.fixture
def base(tmp_path):
    model = pipeline()
    model.save_pretrained(tmp_path / "base")
    return model


def as_kohya(prefix, tensors, alpha):
    named = {}
    for key, tensor in tensors.items():
        module, _, factor = key.partition(".lora_")
        stem = prefix + module.replace(".", "_")
        named[f"{stem}.lora_{'down' if factor.startswith('A') else 'up'}.weight"] = tensor
        named[f"{stem}.alpha"] = torch.tensor(alpha)
    return named


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"use_rslora": True, "rank_pattern": {"to_q": 4}}])
def test_a_file_with_its_settings_in_its_header(base, tmp_path, settings):
    unet, unet_settings = adapt(base.unet, UNET, lora_alpha=6, **settings)
    text, text_settings = adapt(base.text_encoder, TEXT, lora_alpha=3, **settings)
    metadata = {"unet_lora_adapter_metadata": unet_settings, "text_encoder_lora_adapter_metadata": text_settings}
    base.save_lora_weights(tmp_path / "lora", unet, text, **metadata)
    assert_merges_to(base, tmp_path / "lora", tmp_path)


def test_diffusers_older_names(base, tmp_path):
    parts = adapt(base.unet, UNET)[0], adapt(base.text_encoder, TEXT)[0]
    base.save_lora_weights(tmp_path / "lora", *map(diffusers.utils.convert_state_dict_to_diffusers, parts))
    assert_merges_to(base, tmp_path / "lora", tmp_path)


def test_kohya_s_names(base, tmp_path):
    unet = as_kohya("lora_unet_", adapt(base.unet, UNET, lora_alpha=1)[0], 1.0)
    text = as_kohya("lora_te_text_model_", adapt(base.text_encoder, TEXT, lora_alpha=5)[0], 5)
    save_file(unet | text, tmp_path / "style.safetensors")
    assert_merges_to(base, tmp_path / "style.safetensors", tmp_path)


def test_peft_s_adapter_of_a_unet_is_not_taken_for_the_vae_s(base, tmp_path):
    base.unet = trained(base.unet, tmp_path / "lora", target_modules=UNET).base_model.model
    assert_merges_to(base, tmp_path / "lora", tmp_path)


def test_a_pipeline_with_a_transformer(tmp_path):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 8, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)}
    model = diffusers.FluxTransformer2DModel(in_channels=4, num_layers=1, num_single_layers=1, **sizes)
    others = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    flux = diffusers.FluxPipeline(transformer=model, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), **others)
    flux.save_pretrained(tmp_path / "base")
    tensors, settings = adapt(model, ["to_q", "proj_out", "x_embedder"], lora_alpha=6)
    flux.save_lora_weights(tmp_path / "lora", tensors, transformer_lora_adapter_metadata=settings)
    convert(tmp_path / "base", tmp_path / "out", lora=tmp_path / "lora")
    inputs = noise(1, 4, 4), noise(1, 2, 8), noise(1, 8), torch.ones(1), torch.zeros(4, 3), torch.zeros(2, 3)
    loaded = type(model).from_pretrained(tmp_path / "out/transformer")
    torch.testing.assert_close(loaded(*inputs).sample, model(*inputs).sample)


def test_the_advice_for_a_part_that_the_model_lacks(base, cli, tmp_path):
    unet, settings = adapt(base.unet, UNET, lora_alpha=6)
    text, _ = adapt(pipeline().text_encoder, TEXT)
    base.save_lora_weights(tmp_path / "lora", unet, text, unet_lora_adapter_metadata=settings)
    refusal = cli("convert", "base/unet", "unet/", "--lora", "lora")
    assert refusal.is_error("without its text encoder")
    assert cli(*shlex.split(refusal.err.rpartition("tensorsmith ")[2])).status == 0
    assert_merges_to(base, tmp_path / "part.safetensors", tmp_path)


ATTENTION = "input_blocks.1.1.transformer_blocks.0.attn1.to_q"
CONVOLUTION = "input_blocks.1.0.in_layers.2"
CLIP = "conditioner.embedders.0.transformer.text_model.encoder.layers.0.self_attn.k_proj.weight"
OPEN_CLIP = "conditioner.embedders.1.model.transformer.resblocks.0.attn.in_proj_weight"
SINGLE = {
    f"model.diffusion_model.{ATTENTION}.weight": noise(6, 4),
    f"model.diffusion_model.{CONVOLUTION}.weight": noise(6, 4, 3, 3),
    f"model.diffusion_model.{CONVOLUTION}.bias": noise(6),
    CLIP: noise(6, 4, seed=1),
    OPEN_CLIP: noise(18, 4),
}
DOWN, UP = noise(2, 4), noise(6, 2)


@pytest.fixture
def merged_file(tmp_path):
    def merge(tensors, **options):
        save_file(SINGLE, tmp_path / "sdxl.safetensors")
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "lora.safetensors")
        ts.convert(
            tmp_path / "sdxl.safetensors", tmp_path / "out.safetensors", lora=tmp_path / "lora.safetensors", **options
        )
        return load_file(tmp_path / "out.safetensors")

    return merge


def pair(stem, down="lora_down", up="lora_up"):
    return {f"{stem}.{down}.weight": DOWN, f"{stem}.{up}.weight": UP}


def plus(deltas):
    return {name: tensor + deltas.get(name, 0) for name, tensor in SINGLE.items()}


@pytest.mark.parametrize(
    "tensors",
    [
        pair("lora_unet_" + ATTENTION.replace(".", "_")),
        pair(f"diffusion_model.{ATTENTION}"),
        pair(f"diffusion_model.{ATTENTION}", "lora_A", "lora_B"),
        pair(f"diffusion_model.{ATTENTION}", "lora_A.default", "lora_B.default"),
        pair(f"unet.{ATTENTION}", "lora.down", "lora.up"),
    ],
)
def test_each_spelling_into_a_single_file(merged_file, tensors):
    expected = plus({f"model.diffusion_model.{ATTENTION}.weight": 0.5 * UP @ DOWN})
    torch.testing.assert_close(merged_file(tensors, lora_scale=0.5), expected)


def test_each_text_encoder_gets_its_own_even_in_a_fused_matrix(merged_file):
    stem = "text_model_encoder_layers_0_self_attn"
    tensors = pair(f"lora_te1_{stem}_k_proj") | pair(f"lora_te2_{stem}_k_proj") | pair(f"lora_te2_{stem}_v_proj")
    tensors[f"lora_te2_{stem}_v_proj.alpha"] = torch.tensor(6)
    expected = plus({CLIP: UP @ DOWN, OPEN_CLIP: torch.cat([0 * UP, UP, 3 * UP]) @ DOWN})
    torch.testing.assert_close(merged_file(tensors), expected)


def test_whole_differences_are_added(merged_file):
    weight, bias = noise(6, 4, 3, 3, seed=1), noise(6, seed=1)
    stem = f"diffusion_model.{CONVOLUTION}"
    result = merged_file({f"{stem}.diff": weight, f"{stem}.diff_b": bias}, lora_scale=2)
    torch.testing.assert_close(result, plus({f"model.{stem}.weight": 2 * weight, f"model.{stem}.bias": 2 * bias}))


def test_the_other_layout_is_named(merged_file):
    with pytest.raises(ts.TensorsmithError, match=re.escape("for diffusers' layout, and the model has the original")):
        merged_file(pair("lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_q"))


@pytest.mark.parametrize(
    ("ending", "name"),
    [("hada_w1_a", "LoHa"), ("lokr_w1", "LoKr"), ("lora_mid.weight", "LoCon"), ("dora_scale", "LyCORIS's DoRA")],
)
def test_lycoris_is_refused_by_name(merged_file, ending, name):
    stem = f"diffusion_model.{ATTENTION}"
    with pytest.raises(ts.TensorsmithError, match=name):
        merged_file(pair(stem) | {f"{stem}.{ending}": UP})
