"""The architectures that are mapped between transformers and llama.cpp."""

from __future__ import annotations

from collections.abc import Mapping

from tensorsmith.errors import ArgumentError
from tensorsmith.formats.gguf.keys import ARCHITECTURE, TYPE
from tensorsmith.models.architectures import bert, gemma, gpt2, llama, phi3, qwen
from tensorsmith.models.architectures.attention import NoWindow
from tensorsmith.models.architectures.base import Architecture
from tensorsmith.models.architectures.rope import Rope
from tensorsmith.models.architectures.settings import Translation
from tensorsmith.models.config import Section

# Of those with one name in llama.cpp, a GGUF file is the first that has experts if it does.
ARCHITECTURES = (
    llama.LLAMA,
    llama.MISTRAL,
    llama.MINISTRAL,
    llama.MIXTRAL,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen.QWEN3_MOE,
    gemma.GEMMA2,
    gemma.GEMMA3,
    phi3.PHI3,
    gpt2.GPT2,
    bert.BERT,
)
_TEXT_MODELS = {"gemma3": "gemma3_text"}  # of those that see images too


def from_config(config: Section, *, has_positions: bool = True) -> tuple[Architecture, Translation]:
    """With both sides filled in. An adapter needs no settings of positions, as its base's file has them."""
    if not config.get("model_type"):
        raise ArgumentError("its config has no model_type to name the architecture. Use the base model's config.json.")
    model_type, section = str(config["model_type"]), ""
    if model_type in _TEXT_MODELS and isinstance(text := config.get("text_config"), dict):
        outer = {key: value for key, value in config.items() if key.endswith(("_token_id", "tie_word_embeddings"))}
        model_type, config, section = _TEXT_MODELS[model_type], text | outer, "text_config."
    architecture = of_model_type(model_type)
    translation = Translation(config={**architecture.defaults, **config}, section=section)
    for setting in architecture.settings:
        if has_positions or not isinstance(setting, Rope | NoWindow):
            setting.to_gguf(translation)
    return architecture, translation


def of_model_type(model_type: str) -> Architecture:
    architecture = next((each for each in ARCHITECTURES if each.model_type == model_type), None)
    if architecture is None:
        raise ArgumentError(
            f"the model_type {model_type!r} is not mapped for llama.cpp. These are: "
            f"{', '.join(each.model_type for each in ARCHITECTURES)}. For another, use llama.cpp's "
            f"convert_hf_to_gguf.py, whose output tensorsmith can quantise."
        )
    return architecture


def named_in_gguf(name: str, *, has_experts: bool) -> Architecture:
    named = [each for each in ARCHITECTURES if each.gguf == name]
    if not named:
        known = ", ".join(dict.fromkeys(each.gguf for each in ARCHITECTURES))
        raise ArgumentError(f"the architecture {name!r} is not mapped for transformers. These are: {known}.")
    return next((each for each in named if _has_experts(each) == has_experts), named[0])


def has_way_back(metadata: Mapping[str, str]) -> bool:
    """Whether a GGUF file is a whole model of one of them."""
    is_known = any(each.gguf == metadata.get(ARCHITECTURE) for each in ARCHITECTURES)
    return is_known and metadata.get(TYPE, "model") == "model"


def advice_for_gguf_names(metadata: Mapping[str, str]) -> str:
    """For a model that has llama.cpp's names where transformers' are needed."""
    if has_way_back(metadata) or ARCHITECTURE not in metadata:  # --drop-metadata may have taken it
        return "Add --target transformers, which gives a model folder."
    return "This kind of file has no way back to transformers, so start from the model that it was made from."


def _has_experts(architecture: Architecture) -> bool:
    return any("{expert}" in module.path for module in architecture.modules)
