"""DeepSpeed ZeRO, stages 1 to 3. The result is the float32 master weights, which the optimizer's files hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tensorsmith.base import limits
from tensorsmith.base.layout import Shape, as_shape
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, opaque
from tensorsmith.errors import some_of
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.pytorch.flatten import flatten
from tensorsmith.formats.pytorch.handlers import rebuilder_for
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.sharded.cover import broken
from tensorsmith.formats.sharded.files import Loader, attributes, missing_ranks, model_folder, unsupported
from tensorsmith.formats.sharded.partitions import Part, end_to_end, side_by_side
from tensorsmith.formats.sharded.zero_folder import LATEST, OPTIMIZER_FILE, is_checkpoint, step_folder
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.source import Absent
from tensorsmith.sources.view import tie_key

_MODEL_FILE = "mp_rank_00_model_states.pt"
_STAGE_3_MODEL_FILE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_STAGE_3_KEY, _EARLIER_KEY = "fp32_flat_groups", "single_partition_of_fp32_groups"
_COUNTERS = ("ds_version", "global_steps", "global_samples")


def sniff(source: Input) -> bool:
    return is_checkpoint(source)


class _Masters:
    """Each rank's flat buffers, without the rest of its optimizer file."""

    def __init__(self, step: Input, loader: Loader) -> None:
        matches = {int(match[2]): match for match in map(OPTIMIZER_FILE.fullmatch, step.names) if match}
        if not matches:
            cause = "the files zero_pp_rank_*_optim_states.pt, which hold the weights, are missing."
            if _MODEL_FILE in step.names:
                raise unsupported(step, f"{cause} If ZeRO wasn't used, open {_MODEL_FILE} with --root module.")
            raise step.error(cause)
        if len({match[1] for match in matches.values()}) > 1:
            raise step.error("the folder mixes optimizer files with and without 'bf16_'. Remove the older save's.")
        self.buffers: dict[int, list[Tensor]] = {}
        kinds = set()
        for rank, match in sorted(matches.items()):
            self._read_rank(step, rank, step.child(match[0]), loader)
            kinds.add((self.is_stage_3, self.world, len(self.buffers[rank])))
        if len(kinds) > 1 or max(matches) >= self.world:
            raise step.error("the optimizer files disagree on the stage or the ranks. They may be of different saves.")
        limits.ENTRIES.check(self.world, step.path)
        self.groups = kinds.pop()[2]
        self._file = f"{match[1]}{{}}{match[3]}"

    def _read_rank(self, step: Input, rank: int, file: Input, loader: Loader) -> None:
        with parsing(file.path):
            state = attributes(attributes(loader.load(file))["optimizer_state_dict"])
            self.is_stage_3 = _STAGE_3_KEY in state
            buffers = state[_STAGE_3_KEY if self.is_stage_3 else _EARLIER_KEY]
            self.buffers[rank] = list(map(rebuilder_for(str(file.path)).tensor, buffers))
            counts = set(as_shape(state["partition_count"]))
            if len(counts) > 1:
                cause = "its groups are split among different numbers of ranks, as in expert parallelism"
                raise unsupported(step, cause)
            (self.world,) = counts
            self.gaps: list[list[int]] | None = state.get("param_alignment_paddings")

    def parts(self, group: int) -> list[Part]:
        return [
            self.buffers[rank][group] if rank in self.buffers else missing_ranks({rank: self._file.format(rank)})
            for rank in range(self.world)
        ]


def read(source: Input) -> Checkpoint:
    step, loader = step_folder(source), Loader()
    masters = _Masters(step, loader)
    file = step.child(_STAGE_3_MODEL_FILE.format(0) if masters.is_stage_3 else _MODEL_FILE)
    if not file.exists:
        raise step.error(f"{missing_ranks({0: file.path.name})}, and only it has the parameters' names and ties")
    with parsing(file.path):
        model, rebuilder = attributes(loader.load(file)), rebuilder_for(str(file.path))
        if model.get("mp_world_size", 1) > 1 or model["module"] is None:
            raise unsupported(
                step, "it was saved with tensor or pipeline parallelism, which only the model's code can merge"
            )
        module = flatten(model["module"], rebuilder)
        frozen_shapes = _shapes(model.get("frozen_param_shapes") or {}, rebuilder)
        if masters.is_stage_3:
            frozen = dict(_frozen_in_stage_3(step, frozen_shapes, masters.world, loader))
        else:
            frozen = _fragments(model, rebuilder)
        parameters = frozen | dict(_trained(step, model["param_shapes"], masters, rebuilder))
        saved = dict(source.checkpoint(module.named_tensors(), {}, "deepspeed"))
        parameters = {_state_dict_name(name, saved): tensor for name, tensor in parameters.items()}
        tensors = _named(saved, parameters, model, masters.is_stage_3)
    notes = module.notes
    if strays := [name for name in parameters if saved and name not in saved]:
        notes += (f"the model's own names for {some_of(strays)}: under those, the weights may have only 16 bits",)
    return source.checkpoint(
        ((name, _as_float32(tensor)) for name, tensor in tensors.items()),
        module.metadata | {key: str(model[key]) for key in _COUNTERS if isinstance(model.get(key), str | int)},
        "deepspeed",
        framework="pt",
        folder=model_folder(source),
        shards=(source.path / LATEST, step.path, *(step.path / name for name in step.names if name.endswith(".pt"))),
        foreign_classes=loader.foreign_classes,
        notes=(*notes, "the optimizer's and the trainer's state"),
    )


def _state_dict_name(name: str, module: Mapping[str, Tensor]) -> str:
    """torch's wrapper for activation checkpointing is in a parameter's name, but not in the state dict's."""
    bare = name.replace("_checkpoint_wrapped_module.", "")
    return bare if name not in module and bare in module else name


def _shapes(listed: Any, rebuilder: Rebuilder) -> dict[str, Shape]:
    return {name: as_shape(rebuilder.integers(shape)) for name, shape in attributes(listed).items()}


def _fragments(model: Mapping[str, Any], rebuilder: Rebuilder) -> dict[str, Tensor]:
    fragments = attributes(model.get("frozen_param_fragments") or {})
    return {name: rebuilder.tensor(fragment) for name, fragment in fragments.items()}


def _trained(step: Input, groups: Any, masters: _Masters, rebuilder: Rebuilder) -> Iterator[tuple[str, Tensor]]:
    if len(groups) != masters.groups:
        raise step.error(f"the model file lists {len(groups)} groups, but the optimizer files have {masters.groups}")
    for group, listed in enumerate(groups):
        shapes = _shapes(listed, rebuilder)
        if masters.is_stage_3:
            yield from side_by_side(shapes, masters.parts(group))
        else:
            gaps = [as_shape(gap)[0] for gap in masters.gaps[group]] if masters.gaps else [0] * len(shapes)
            yield from end_to_end(shapes, gaps, masters.parts(group))


def _frozen_in_stage_3(
    step: Input, shapes: dict[str, Shape], world: int, loader: Loader
) -> Iterator[tuple[str, Tensor]]:
    """Each rank's model file has its share, so these are opened only if something is frozen."""
    parts: dict[str, list[Part]] = {name: [] for name in shapes}
    for rank in range(world if shapes else 0):
        file = step.child(_STAGE_3_MODEL_FILE.format(rank))
        fragments, absent = {}, missing_ranks({rank: file.path.name})
        if file.exists:
            with parsing(file.path):
                fragments = _fragments(attributes(loader.load(file)), rebuilder_for(str(file.path)))
            absent = f"its piece is missing from {file.path.name}"
        for name in shapes:
            parts[name].append(fragments.get(name, absent))
    for name, shape in shapes.items():
        yield from side_by_side({name: shape}, parts[name])


def _named(
    module: dict[str, Tensor], parameters: dict[str, Tensor], model: Mapping[str, Any], is_stage_3: bool
) -> dict[str, Tensor]:
    """In the model's order. What only `module` has is a buffer, or a parameter that was frozen in stage 1."""
    shared = model.get("shared_params") or {}
    aliases = dict(shared) if isinstance(shared, list) else attributes(shared)
    # Older files don't list their ties, but before stage 3 `module` shows them.
    owners = {tie_key(tensor): name for name, tensor in module.items() if name in parameters and tensor.size}
    buffers, tensors = set(model.get("buffer_names") or ()), {}
    for name, tensor in module.items():
        if is_stage_3 and tensor.shape == (0,) and name not in buffers:
            tensor = broken(tensor.dtype, (0,), "the model file has only a placeholder for it, and no rank its values")
        key = tie_key(tensor)
        tensors[name] = parameters[owners[key]] if key in owners else tensor
    tensors |= parameters
    for alias, owner in aliases.items():
        if alias not in parameters:
            tensors[alias] = tensors.get(owner, broken(opaque("unknown"), (), f"it is tied to the missing {owner!r}"))
    return tensors


def _as_float32(tensor: Tensor) -> Tensor:
    """Buffers and frozen parameters are in training precision, and would leave the model in mixed dtypes."""
    is_narrow = tensor.dtype.name in ("float16", "bfloat16") and not isinstance(tensor.source, Absent)
    return deferred_cast(tensor, DTYPES["float32"]) if is_narrow else tensor
