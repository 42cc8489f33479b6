"""Telling that a file is only part of a checkpoint, from its name and from what it records.

There are two ways to split one. Numbered shards each hold some of the tensors, which an index lists.
Ranks each hold a piece of every tensor, which looks like a smaller model.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from tensorsmith.base.layout import Shape, as_shape
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import StorageError
from tensorsmith.formats.base import Input, parse_json

# Text rather than compiled patterns, so that a name without a digit costs nothing.
_SHARD = r"(\d+)[-_]of[-_](\d+)"
_OTHER_COUNT = r"(?i)(fold|epoch|step|iter|run|trial|seed|round|stage|split)[-_]?\d+[-_]of"
_RANK = r"(?:(?<![a-z])(?:rank|shard|part)[-_]?|consolidated\.|model(?=\d+-mp\d)|layer_(?=\d+-model))(\d+)"
_WORLD_SIZE = r"(?:world_size_|rank[-_]?\d+-of-|\d-mp)(\d+)"
_LOW_RANK = r"lora|lycoris|adapter|svd|low.?rank"  # where "rank" is a size
_MEGATRON_FILE = "model_optim_rng.pt"
# Into how many parts Megatron and DeepSpeed say that they split the model.
_PARALLEL_SIZES = (
    "args.tensor_model_parallel_size",
    "args.pipeline_model_parallel_size",
    "args.expert_model_parallel_size",
    "args.model_parallel_size",
    "mp_world_size",
)
META_FILE = r"consolidated\.(\d{1,6})\.(pth?)"
_META_QUERY = "layers.0.attention.wq.weight"
# torch.distributed.checkpoint puts these in a safetensors header. They describe that one file.
OFFSETS_KEY = "DCP_SHARDING_INFO"
_DCP_KEYS = (OFFSETS_KEY, "DCP_VERSION")


class Numbered(NamedTuple):
    family: str  # the name with * for the number
    number: int
    total: int | None


class Sign(NamedTuple):
    """What shows a file to be one rank's."""

    cause: str
    is_proof: bool  # a name alone isn't, since rank 0 often saves the whole model


def _numbered(name: str, match: re.Match[str], total: int | None) -> Numbered:
    return Numbered(f"{name[: match.start(1)]}*{name[match.end(1) :]}", int(match[1]), total)


def _has_digit(name: str) -> bool:
    return any(map(str.isdigit, name))


def as_shard(name: str) -> Numbered | None:
    """For a name like `model-00001-of-00003.safetensors`."""
    match = re.search(_SHARD, name) if "of" in name and _has_digit(name) else None
    if match is None or int(match[2]) <= 1 or re.search(_WORLD_SIZE, name) or re.search(_OTHER_COUNT, name):
        return None
    return _numbered(name, match, int(match[2]))


def as_rank(name: str) -> Numbered | None:
    """For a name like `model_rank0.bin`, `mp_rank_01` or `consolidated.00.pth`."""
    if not _has_digit(name) or not (match := re.search(_RANK, name)):
        return None
    if world := re.search(_WORLD_SIZE, name):
        return _numbered(name, match, int(world[1])) if int(world[1]) > 1 else None
    if re.match(r"-of-0*1\b", name[match.end() :]):
        return None
    if int(match[1]) and re.search(_LOW_RANK, name, re.IGNORECASE):
        return None
    return _numbered(name, match, None)


def is_rank_folder(name: str) -> bool:
    return name.startswith(("mp_rank_", "tp_rank_"))


def has_offsets(checkpoint: Checkpoint) -> bool:
    return OFFSETS_KEY in checkpoint.metadata


def saved_offsets(file: Input, checkpoint: Checkpoint) -> dict[str, Shape]:
    """Where each piece starts in its whole tensor, if the header says."""
    if not has_offsets(checkpoint):
        return {}
    entries: dict[str, Any] = parse_json(checkpoint.metadata[OFFSETS_KEY], file.path)
    return {name: as_shape(entry["saved_offsets"]) for name, entry in entries.items()}


def has_inner_pieces(file: Input, checkpoint: Checkpoint) -> bool:
    """Whether the header places a tensor away from the origin."""
    return any(any(corner) for corner in saved_offsets(file, checkpoint).values())


def _without_offsets(checkpoint: Checkpoint) -> Checkpoint:
    if not has_offsets(checkpoint):
        return checkpoint
    return checkpoint.derive(metadata={key: text for key, text in checkpoint.metadata.items() if key not in _DCP_KEYS})


def _name_sign(name: str) -> Sign:
    return Sign(f"{name!r} is the name of one rank's part", is_proof=False)


def _megatron_sign(name: str, checkpoint: Checkpoint) -> Sign | None:
    sizes = {key: checkpoint.metadata[key] for key in _PARALLEL_SIZES if checkpoint.metadata.get(key, "").isdigit()}
    for key, size in sizes.items():
        if size != "1":
            return Sign(f"it was saved with {key} = {size}", is_proof=True)
    if sizes and not re.search("[1-9]", name):
        return None
    return _name_sign(name)


def _meta_sign(file: Input, checkpoint: Checkpoint) -> Sign | None:
    """Meta's small models are whole in `consolidated.00.pth`. A split leaves the square query matrix half or less."""
    query = checkpoint.get(_META_QUERY)
    if query is not None and query.ndim == 2 and 2 * query.shape[0] <= query.shape[1]:
        return Sign(f"its {_META_QUERY} has only {query.shape[0]} of {query.shape[1]} rows", is_proof=True)
    second = file.child(file.path.name.replace(".00", ".01", 1))
    try:
        return Sign(f"{second.path.name} is beside it", is_proof=True) if second.exists else None
    except StorageError:  # a signed link leads to one file only
        return None


def rank_sign(file: Input, checkpoint: Checkpoint) -> Sign | None:
    """Why the file seems to hold only one rank's pieces."""
    name, parent = file.path.name, file.path.parent.name
    if has_inner_pieces(file, checkpoint):
        return Sign("its header gives the offsets of its pieces", is_proof=True)
    if is_rank_folder(parent):
        return _megatron_sign(parent, checkpoint)
    if name.startswith("mp_rank_") or name == _MEGATRON_FILE:
        return _megatron_sign(name, checkpoint)
    rank = as_rank(name)
    if rank is None:
        return None
    if rank.total:
        return Sign(f"its name says that there are {rank.total} ranks", is_proof=True)
    if name.startswith("consolidated.00"):
        return _meta_sign(file, checkpoint)
    if rank.number and any("lora" in tensor.lower() for tensor in checkpoint):
        return None
    return _name_sign(name)


def _note(file: Input, checkpoint: Checkpoint) -> str | None:
    shard = as_shard(file.path.name)
    if shard and not (has_offsets(checkpoint) and as_rank(file.path.name)):
        # Worded to stay true when several shards are opened together.
        return f"any shard of {shard.family!r} that wasn't named: each is only part of the model"
    if sign := rank_sign(file, checkpoint):
        verb = "is" if sign.is_proof else "may be"
        note = f"the other ranks' pieces: this file {verb} only part of a sharded checkpoint, as {sign.cause}"
        if re.fullmatch(META_FILE, file.path.name):
            return f"{note}. To join them, name the folder that has all ranks' files and params.json"
        return note
    return None


def labelled(source: Input, checkpoint: Checkpoint) -> Checkpoint:
    """With a note if it is one file of several, and without the metadata that placed it among them."""
    is_one_file = not source.is_folder and set(checkpoint.origin.shards) <= {source.path}
    note = _note(source, checkpoint) if is_one_file else None
    checkpoint = _without_offsets(checkpoint)
    return checkpoint.derive(notes=[note]) if note else checkpoint
