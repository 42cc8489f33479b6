"""Random adapters that peft saves, and whether a merged model computes what the adapted one does."""

import copy
import json
import warnings

import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "adapter_model.safetensors"


def saved_base(name, folder, *, is_fused=False, **changes):
    """In float32, so that a small fault doesn't hide in the rounding."""
    model = tiny_models.built(name, torch.float32, **changes)
    model.save_pretrained(folder, save_original_format=not is_fused)
    return model


@torch.no_grad()
def trained(model, folder, *, seed=1, **settings):
    """A copy of the model with an adapter, which is saved. Noise on all that peft would train stands for training."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
        has_grown = getattr(model, "has_grown", False)
        adapted.save_pretrained(folder, save_embedding_layers=has_grown or "auto")
    return adapted.eval()


def grown(model, tokens):
    model = copy.deepcopy(model)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    model.has_grown = True
    return model


def error_of(folder, adapted):
    """Relative, of the logits. The folder must load cleanly, as the class that its config names."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    loader = getattr(pytest.importorskip("transformers"), name)
    model, report = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    expected = tiny_models.logits(adapted)
    return ((tiny_models.logits(model) - expected).norm() / expected.norm()).item()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def factors(module, rows, columns, rank=2, seed=0):
    """As peft names them."""
    return {
        f"base_model.model.{module}.lora_A.weight": noise(rank, columns, seed=seed),
        f"base_model.model.{module}.lora_B.weight": noise(rows, rank, seed=seed + 100),
    }


def write_adapter(folder, tensors, **settings):
    """By hand, without peft. The scale is 2, unless the settings say otherwise."""
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4} | settings))
    return folder


def delta_of(folder, module):
    """Before its scale, in float64."""
    tensors = load_file(f"{folder}/{WEIGHTS}")
    down, up = (tensors[f"base_model.model.{module}.lora_{letter}.weight"].double() for letter in "AB")
    return up @ down
