"""Choosing what a folder stands for: its model, and never the state of training or one part of several."""

from __future__ import annotations

import re
from pathlib import Path

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import UnknownFormatError, some_of
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import (
    INDEX,
    OTHER_MODELS_NOTE,
    TRAINING_STATE_NOTE,
    WEIGHTS,
    is_state_tensor,
    is_training_state,
    model_names,
    state_names,
    visible_names,
)
from tensorsmith.storage.hidden import DRAFT_PREFIX

# In the order in which transformers looks for them.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# diffusers and PEFT look for these instead of "model", so a conversion keeps them.
KEPT_STEMS = ("diffusion_pytorch_model", "adapter_model")
_FURTHER_MODEL = r"(pytorch_)?model_[1-9]\d?\.(safetensors|bin)"  # accelerate numbers all but the first


class NoModelError(UnknownFormatError):
    """A folder that stands for no one checkpoint, though the files in it may be sound."""


def choose(folder: Input) -> tuple[str, list[str]]:
    """The name of the model's file, index or subfolder, and notes on what it was preferred to."""
    visible = visible_names(folder)
    for name in _ENTRY_POINTS:
        if name in visible:
            others = [other for other in visible if "model_" in other and re.fullmatch(_FURTHER_MODEL, other)]
            return name, [f"{OTHER_MODELS_NOTE} {some_of(others)}"] if others else []
    candidates = model_names(folder)
    _refuse_parts(folder, candidates or visible)
    for stem in KEPT_STEMS:
        for name in (f"{stem}.safetensors", f"{stem}.safetensors.index.json"):
            if name in candidates:
                return name, []
    if len(candidates) > 1:
        raise NoModelError(
            f"{folder.path}: the folder holds several checkpoints: {some_of(candidates, 8)}. Name the one to read."
        )
    state = state_names(folder)
    if candidates:
        return candidates[0], [f"{TRAINING_STATE_NOTE} {some_of(state)}"] if state else []
    if state:
        raise _only_state(folder, state)
    found = f", only {some_of(visible, 8)}" if visible else ""
    raise NoModelError(f"{folder.path}: the folder holds no checkpoint{found}{_drafts(folder)}")


def _drafts(folder: Input) -> str:
    """The end of a message about a folder without a whole model, if a write to it is unfinished."""
    drafts = [name for name in folder.names if name.startswith(DRAFT_PREFIX)]
    if not drafts:
        return ""
    by_hand = "" if isinstance(folder.path, Path) else ", or convert that draft into this folder with --force"
    return f". A write to it is unfinished, and has its files in {some_of(drafts)}. Run it again{by_hand}."


def _only_state(folder: Input, names: list[str]) -> NoModelError:
    return NoModelError(
        f"{folder.path}: the folder holds no model, only the state of training: {some_of(names, 8)}. "
        f"To read one of those, name it."
    )


def _refuse_parts(folder: Input, names: list[str]) -> None:
    """Advice to name one of these would lead to a part of the model."""
    names = [name for name in names if (WEIGHTS.search(name) or "." not in name) and not is_training_state(name)]
    shards = [name for name in names if WEIGHTS.search(name) and partial.as_shard(name) and not name.endswith(".gguf")]
    if shards:
        raise folder.error(
            f"the folder has the shards {some_of(shards)}, but their .index.json file is missing{_drafts(folder)}"
        )
    ranks = {name: rank.number for name in names if (rank := partial.as_rank(name))}
    models = [name for name in names if WEIGHTS.search(name) and name not in ranks]
    # Without a first one, the numbers are more likely the sizes of low-rank adapters.
    if len(ranks) > 1 and min(ranks.values()) <= 1 and not models:
        raise UnknownFormatError(
            f"{folder.path}: {some_of(list(ranks))} are the parts of a checkpoint that is split among ranks, and "
            f"tensorsmith can't join this kind. {_how_to_join(next(iter(ranks)))}"
        )


def _how_to_join(name: str) -> str:
    if name.startswith("consolidated."):
        return "Join them with transformers' convert_llama_weights_to_hf.py, or get the model's Hugging Face release."
    if name.startswith("mp_rank_"):
        return "Export the model with the framework that trained it, such as Megatron's tools/checkpoint/convert.py."
    return (
        "Export the model with the framework that trained it. If the files hold DTensors, "
        "naming them model_world_size_<N>_rank_<R>.pt is enough."
    )


def require_whole_model(folder: Input, file: Input, checkpoint: Checkpoint) -> None:
    """Refuse the chosen file if it turns out to be one rank's, or to hold the state of training alone."""
    name = file.path.name
    if INDEX.search(name) or len(checkpoint.origin.shards) > 1:
        return
    if sign := partial.rank_sign(file, checkpoint):
        if sign.is_proof:
            raise folder.error(
                f"{name} is only part of a sharded checkpoint, as {sign.cause}, and the other ranks' files are missing "
                f"from this folder. To read that part alone, name the file."
            )
        raise UnknownFormatError(
            f"{folder.path}: {name} may be only part of a sharded checkpoint, as {sign.cause}. "
            f"If it has the whole model, or to read that part alone, name the file."
        )
    if name not in _ENTRY_POINTS and _holds_only_state(checkpoint):
        raise _only_state(folder, [name])


def _holds_only_state(checkpoint: Checkpoint) -> bool:
    """Scalars don't count, since an optimizer has one for each parameter's step."""
    arrays = [name for name, tensor in checkpoint.items() if tensor.ndim]
    return bool(arrays) and all(map(is_state_tensor, arrays))
