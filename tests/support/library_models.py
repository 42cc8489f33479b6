"""Tiny random models that the real libraries save, and what those libraries compute from a folder."""

import json
import warnings
from pathlib import Path

import pytest
import torch

import tensorsmith as ts

WORDS = ["[UNK]", "[PAD]", "a", "red", "cat", "dog"]
TOKENS = torch.tensor([[2, 3, 4, 5]])


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def edit(path, *, without=(), **changes):
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in content.items() if key not in without}))


def _recorded(write, source, folder, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = write(source, f"{folder}/", **options)
    assert result.warnings == tuple(str(each.message) for each in caught if each.category is UserWarning)
    return result


def convert(source, folder, **options):
    """Also checks that the result lists just the warnings that were given."""
    return _recorded(ts.convert, source, folder, options)


def save(tensors, folder, **options):
    return _recorded(ts.save, tensors, folder, options)


def tokenizer():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", model_max_length=8)


def causal_model(kind="llama", **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_causal_model(folder, kind="llama", **settings):
    causal_model(kind, **settings).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def load_causal_model(folder, **options):
    """Fails unless the folder has exactly the weights that its config describes."""
    loader = pytest.importorskip("transformers").AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def pipeline():
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    text = transformers.CLIPTextConfig(
        vocab_size=8, hidden_size=8, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, eos_token_id=2
    )
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**sizes),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=tokenizer(),
        unet=diffusers.UNet2DConditionModel(sample_size=8, cross_attention_dim=8, **sizes, **blocks),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def image(folder, **options):
    loaded = pytest.importorskip("diffusers").DiffusionPipeline.from_pretrained(folder, **options)
    loaded.set_progress_bar_config(disable=True)
    noise = torch.Generator().manual_seed(0)
    return loaded("a red cat", height=8, width=8, num_inference_steps=1, generator=noise, output_type="pt").images


def save_sentence_model(folder, **options):
    library, transformers = pytest.importorskip("sentence_transformers"), pytest.importorskip("transformers")
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=8, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    encoder = folder.with_name(f"{folder.name}-encoder")
    transformers.BertModel(config).save_pretrained(encoder)
    tokenizer().save_pretrained(encoder)
    parts = [modules.Transformer(str(encoder)), modules.Pooling(16, "cls"), modules.Dense(16, 4), modules.Normalize()]
    library.SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False, **options)
    return folder


def embeddings(folder):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
    return model.encode(["a red cat", "dog"], convert_to_tensor=True).float()
