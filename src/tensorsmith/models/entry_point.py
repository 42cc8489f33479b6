"""Choosing what a folder stands for: its model, and never the state of training or one part of several."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tensorsmith import formats
from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import NoModelError, StorageError, UnknownFormatError, some_of
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import (
    INDEX,
    OTHER_MODELS_NOTE,
    TRAINING_STATE_NOTE,
    WEIGHTS,
    is_compressed_model,
    is_state_tensor,
    is_training_state,
    model_names,
    state_names,
    visible_names,
)
from tensorsmith.models.config import CONFIG_FILE, WEIGHTS_KEY, Config
from tensorsmith.models.weights import WeightsName, entry_points, shard_sets, weights_name
from tensorsmith.storage.hidden import DRAFT_PREFIX

_FURTHER_MODEL = r"(pytorch_)?model_[1-9]\d?\.(safetensors|bin)"  # accelerate numbers all but the first
_POSSIBLE_MODEL = r"(.*[-_])?\d+(\.\d+)?|.*\.pb"  # a step, a served version, or a frozen graph
_MOST_SNIFFED = 1000
_NEMO_FOLDERS = ("weights", "model_weights")
_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"


def _named_by_config(folder: Input, usual: Mapping[str, WeightsName]) -> str | None:
    """transformers prefers the file that `transformers_weights` names. Most folders have none that it could."""
    others = [name for name in folder.names if name not in usual and not partial.as_shard(name)]
    has_choice = len(usual) != 1 or any(".safetensors" in name for name in others)
    if not has_choice or CONFIG_FILE not in folder.names:
        return None
    config = Config(folder.path / CONFIG_FILE, folder.scope)
    name = config.content[WEIGHTS_KEY] if config.mentions(WEIGHTS_KEY) else None
    return name if isinstance(name, str) and folder.child(name).exists else None


def _usual_choice(usual: Mapping[str, WeightsName], variant: str | None) -> str | None:
    return next((file for file, name in usual.items() if name.variant == variant), None)


def choose(folder: Input, variant: str | None = None) -> tuple[str, list[str]]:
    """The name of the model's file, index, set of shards or subfolder, and notes on what it was preferred to.

    A folder that lacks the variant gives its default weights, as in diffusers.
    """
    visible = visible_names(folder)
    usual = entry_points(visible)
    _refuse_half_written(folder, usual)
    if variant and (file := _usual_choice(usual, variant)):
        return file, []
    if file := _named_by_config(folder, usual):
        return file, []
    default = _usual_choice(usual, None)
    if default and usual[default].stem in ("model", "pytorch_model"):
        others = [other for other in visible if "model_" in other and re.fullmatch(_FURTHER_MODEL, other)]
        return default, [f"{OTHER_MODELS_NOTE} {some_of(others)}"] if others else []
    candidates = _with_sets(model_names(folder))
    if not candidates and (chosen := _megatron_folder(folder)):
        return chosen
    _refuse_rank_files(folder, candidates or visible)
    if any(name in usual for name in candidates):
        # An adapter beside a model's variant is not the model.
        models = {file: name for file, name in usual.items() if not name.is_adapter} or usual
        if file := _usual_choice(models, None) or _only_variant(folder, models):
            return file, []
    return _only_candidate(folder, candidates or _known_by_content(folder, visible))


def _known_by_content(folder: Input, names: list[str]) -> list[str]:
    """The checkpoints among the entries whose names could also be something else's."""
    return [name for name in names[:_MOST_SNIFFED] if not is_training_state(name) and _is_checkpoint(folder, name)]


def _is_checkpoint(folder: Input, name: str) -> bool:
    with Scope() as scope, suppress(StorageError):
        entry = Input(folder.path / name, scope)
        if name.endswith(".pt2") or "data.pkl" in entry.names:  # one is refused by name, and one was unzipped
            return True
        return bool(re.fullmatch(_POSSIBLE_MODEL, name) and formats.identify(entry))
    return False


def _refuse_half_written(folder: Input, usual: Mapping[str, WeightsName]) -> None:
    """While an output replaces them, the old shards outlast their index, and may no longer fit the config."""
    sets = [name for name in usual if "*" in name]
    if sets and len(sets) == len(usual) and (advice := _unfinished_write(folder)):
        raise folder.error(f"the folder has the shards {some_of(sets)}, but their .index.json file is missing{advice}")


def _with_sets(names: list[str]) -> list[str]:
    """Each set of shards under its one name."""
    sets = shard_sets(names)
    shards = {file for files in sets.values() for file in files}
    return [*(name for name in names if name not in shards), *sets]


def _megatron_folder(folder: Input) -> tuple[str, list[str]] | None:
    """NeMo keeps the weights in a subfolder, and Megatron has a file that names its latest save."""
    for name in _NEMO_FOLDERS:
        if name in folder.names and "metadata.json" in folder.child(name).names:
            return name, []
    if _MEGATRON_TRACKER not in folder.names:
        return None
    latest = folder.child(_MEGATRON_TRACKER).head.strip()
    name = f"iter_{int(latest):07}" if latest.isdigit() else latest.decode(errors="replace")
    saves = [each for each in folder.names if re.fullmatch(r"iter_\d+|release", each)]
    if name not in saves:
        return None
    saves.remove(name)
    return name, [f"{OTHER_MODELS_NOTE} {some_of(saves)}, as {_MEGATRON_TRACKER} names {name}"] if saves else []


def _only_variant(folder: Input, usual: Mapping[str, WeightsName]) -> str | None:
    variants = sorted({str(name.variant) for name in usual.values() if name.has_usual_variant})
    if len(variants) > 1:
        raise NoModelError(f"{folder.path}: the weights come as {some_of(variants, 8)}. Choose one with --variant.")
    return _usual_choice(usual, variants[0]) if variants else None


def _only_candidate(folder: Input, candidates: list[str]) -> tuple[str, list[str]]:
    if len(candidates) > 1 and any("*" in name for name in candidates):
        raise UnknownFormatError(
            f"{folder.path}: the folder holds several checkpoints, and no index for the shards: "
            f"{some_of(candidates, 8)}. Move the one to read to a folder of its own."
        )
    if len(candidates) > 1:
        raise NoModelError(
            f"{folder.path}: the folder holds several checkpoints: {some_of(candidates, 8)}. Name the one to read."
        )
    state = state_names(folder)
    if candidates:
        notes = {TRAINING_STATE_NOTE: state, OTHER_MODELS_NOTE: _models_beside(folder, candidates[0], state)}
        return candidates[0], [f"{start} {some_of(names)}" for start, names in notes.items() if names]
    if state:
        raise _only_state(folder, state)
    visible = visible_names(folder)
    found = f", only {some_of(visible, 8)}" if visible else ""
    raise NoModelError(f"{folder.path}: the folder holds no checkpoint{found}{_unfinished_write(folder)}")


def _models_beside(folder: Input, chosen: str, state: list[str]) -> list[str]:
    """If a subfolder such as `model/` was chosen, the others that have one."""
    if chosen not in folder.names or not folder.child(chosen).is_folder:
        return []
    others = (name for name in visible_names(folder) if name != chosen and name not in state)
    return [name for name in others if entry_points(Input(folder.path / name, folder.scope).names)]


def _unfinished_write(folder: Input) -> str:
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


def _refuse_rank_files(folder: Input, names: list[str]) -> None:
    """Advice to name one of these would lead to a part of the model."""
    compressed = [name for name in names if is_compressed_model(name) and partial.as_rank(name)]
    if len(compressed) > 1:
        raise UnknownFormatError(
            f"{folder.path}: {some_of(compressed)} are the parts of a checkpoint that is split among ranks, "
            f"each compressed. Decompress them first."
        )
    names = [name for name in names if (WEIGHTS.search(name) or "." not in name) and not is_training_state(name)]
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
        return "Only Meta's .pth files are joined. Use the model's Hugging Face release, whose tensors are whole."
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
    if not weights_name(name) and holds_only_state(checkpoint):
        raise _only_state(folder, [name])


def require_whole_set(folder: Input, name: str, checkpoint: Checkpoint) -> None:
    """As `require_whole_model`, for shards without an index."""
    if partial.as_rank(name) or partial.is_rank_folder(folder.path.name):
        raise UnknownFormatError(
            f"{folder.path}: the shards {name!r} may be only part of a sharded checkpoint, as they are named after one "
            f"rank. If they have the whole model, name each of them as a source."
        )
    if not weights_name(name) and holds_only_state(checkpoint):
        raise _only_state(folder, [path.name for path in checkpoint.origin.shards])


def holds_only_state(checkpoint: Checkpoint) -> bool:
    """Scalars don't count, since an optimizer has one for each parameter's step."""
    arrays = [name for name, tensor in checkpoint.items() if tensor.ndim]
    return bool(arrays) and all(map(is_state_tensor, arrays))
