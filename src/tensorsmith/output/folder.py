"""Planning a model folder: each component's weights and config, and the other files that go with them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice

from tensorsmith.base.scope import Scope
from tensorsmith.base.units import batches
from tensorsmith.errors import ArgumentError, FormatError, some_of
from tensorsmith.formats import safetensors
from tensorsmith.formats.base import FilePlan, Input, bytes_of
from tensorsmith.models import tokenizer
from tensorsmith.models.companions import companions, other_tokenizer
from tensorsmith.models.config import (
    CONFIG_FILE,
    GENERATION_FILE,
    QUANTIZATION_KEYS,
    WEIGHTS_KEY,
    Config,
    Section,
)
from tensorsmith.models.model import Component, Model
from tensorsmith.models.pipelines import PIPELINE_INDEXES
from tensorsmith.models.weights import DIFFUSERS_WEIGHTS, WeightsName
from tensorsmith.storage.places import Place
from tensorsmith.transforms.parts import group_of

_SENTENCE_MODULE = r"(\w+_)?\d+_[A-Z]\w*"  # such as 2_Dense, or query_0_Dense under a router
_PIECES_AT_ONCE = 10_000


@dataclass
class FolderPlan:
    """What goes into a Plan, and into its Publication."""

    files: dict[str, FilePlan] = field(default_factory=dict)
    parts: dict[str, Model] = field(default_factory=dict)
    family: list[str] = field(default_factory=list)  # patterns of earlier files that must not stay beside the new
    notes: list[str] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)


def is_same_folder(a: Place, b: Place) -> bool:
    return os.path.realpath(str(a)) == os.path.realpath(str(b))


def is_in_place(model: Model, folder: Place) -> bool:
    return model.origin.folder is not None and is_same_folder(model.origin.folder, folder)


def plan_folder(model: Model, folder: Place, max_shard_size: int, scope: Scope) -> FolderPlan:
    _refuse_strays(model)
    _refuse_losing_config(model.components[0].config, folder, scope)
    plan = FolderPlan()
    parts = [(component, model.part(component.name)) for component in model.components]
    emptied = [component for component, part in parts if component.name and not part]
    is_diffusers = model.is_pipeline and any(each.weights and each.weights.is_diffusers for each in model.components)
    _add_made_files(plan, model)
    if not is_in_place(model, folder):
        _add_companions(plan, model, scope, without=emptied)
    elif model.tokenizer_folder is not None:
        _copy(plan, other_tokenizer(model, scope))
        plan.family += map(re.escape, tokenizer.SETTINGS)
    for component, part in parts:
        if component not in emptied:
            _add_config(plan, component, is_in_diffusers=is_diffusers)
            _add_weights(plan, component, part, max_shard_size)
    for name in PIPELINE_INDEXES:  # which is where a pipeline's readers start
        if name in plan.files:
            plan.files[name] = plan.files.pop(name)
    return plan


def _refuse_strays(model: Model) -> None:
    if model.is_pipeline and (strays := [name for name in model if model.owner(name) is None]):
        prefixes = some_of([component.prefix for component in model.components], 8)
        raise ArgumentError(
            f"{model.where}a tensor goes to the subfolder that its name starts with, and {some_of(strays)} would have "
            f"none. Start each name with one of {prefixes}, or take one component alone with --root."
        )


def _refuse_losing_config(config: Config, folder: Place, scope: Scope) -> None:
    """Bare weights get a config with only what the job sets, such as their quantisation."""
    if config.file is not None or config.is_made or not config.is_edited:
        return
    old = Config(folder / CONFIG_FILE, scope)
    if config.kind and old.kind and config.kind != old.kind:  # another model takes the folder over
        return
    try:
        keys = [key for key in old.content if key not in QUANTIZATION_KEYS]
    except FormatError:  # nothing could load that one
        return
    lost = [key for key in keys if key not in config.content]
    if 2 * len(lost) > len(keys):
        raise ArgumentError(
            f"the source has no config, so {old.file} would be replaced by one that lacks {some_of(lost)}. "
            f"Put the model's {CONFIG_FILE} in the weights' folder and give that folder, or use like= in Python. "
            f"If those keys aren't needed, delete that file first."
        )


def _copy(plan: FolderPlan, files: Mapping[str, Input]) -> None:
    for path, file in files.items():
        content = bytes_of(file.storage)
        plan.files[path] = FilePlan(content.nbytes, [], [(0, content)])
        plan.copied.append(path)


def _add_made_files(plan: FolderPlan, model: Model) -> None:
    """Those from a GGUF file's metadata. An earlier model's files would override them, so they go."""
    if model.components[0].config.is_made:
        plan.family.append(re.escape(GENERATION_FILE))
    if "tokenizer.json" in model.made_files:
        plan.family += map(re.escape, tokenizer.FILES)
    for path, make in model.made_files.items():
        if model.tokenizer_folder is None or path not in tokenizer.SETTINGS:
            content = make()
            plan.files[path] = FilePlan(len(content), [(0, content)], [])


def _add_companions(plan: FolderPlan, model: Model, scope: Scope, without: list[Component]) -> None:
    carried, left = companions(model, scope)
    absent = tuple(component.path_of("") for component in without)
    _copy(plan, {path: file for path, file in carried.items() if not path.startswith(absent)})
    if left := [*left, *absent]:
        plan.notes.append(f"the folder's {some_of(left, 8)}")


def _forget_weights_name(content: Section) -> None:
    """The weights get their usual name."""
    content.pop(WEIGHTS_KEY, None)


def _keep_float32(config: Config, content: Section) -> None:
    """Unless told, diffusers loads its own models in float32, and a text encoder in the dtype of its config.

    A pipeline with both wouldn't run.
    """
    for key in ("dtype", "torch_dtype"):
        if config.original.get(key) == "float32" and key not in config.keys_set:
            content[key] = "float32"


def _add_config(plan: FolderPlan, component: Component, *, is_in_diffusers: bool) -> None:
    if component.has_stray_config:
        return
    config = component.config
    if config.mentions(WEIGHTS_KEY):
        config = config.edited(_forget_weights_name)
    if is_in_diffusers and config.is_edited:
        config = config.edited(partial(_keep_float32, config))
    if config.is_edited or config.is_made:
        plan.files[component.path_of(config.file.name if config.file else CONFIG_FILE)] = _json_plan(config.content)


def _names_of(component: Component) -> WeightsName:
    """Weights that the config named are the default ones, whatever their file was called."""
    names, config = component.weights or WeightsName(), component.config
    if component.weights is None and not component.has_stray_config and config.library == "diffusers":
        return DIFFUSERS_WEIGHTS
    if names == WeightsName() or not component.origin.path or not config.mentions(WEIGHTS_KEY):
        return names
    return WeightsName() if config.content[WEIGHTS_KEY] == component.origin.path.name else names


def _library_without_shards(component: Component) -> str | None:
    if component.weights and component.weights.is_adapter:
        return "peft"
    is_module = re.fullmatch(_SENTENCE_MODULE, component.name) and not component.config.mentions("model_type")
    return "sentence-transformers" if is_module else None


def _groups(model: Model) -> Iterator[tuple[list[str], int]]:
    """Each plain tensor, or all the parts of a quantised weight, with their size."""
    ahead: set[str] = set()  # parts that have been given already, with an earlier one of their weight
    for name, tensor in model.items():
        if name in ahead:
            ahead.remove(name)
            continue
        others = [each for each in group_of(name, tensor) if each != name and each in model and each not in ahead]
        others = [each for each in others if name in group_of(each, model[each])]
        ahead.update(others)
        yield [name, *others], tensor.nbytes + sum(model[each].nbytes for each in others)


def _shards(model: Model, max_shard_size: int) -> list[list[str]]:
    """Loaders take one shard at a time, so none parts a weight from its scales."""
    if model.nbytes <= max_shard_size:
        return [list(model)]
    return [list(dict.fromkeys(chain.from_iterable(groups))) for groups in batches(_groups(model), max_shard_size)]


def _add_weights(plan: FolderPlan, component: Component, part: Model, max_shard_size: int) -> None:
    names = _names_of(component)
    shards = _shards(part, max_shard_size)
    library = _library_without_shards(component) if len(shards) > 1 else None
    if library:
        what = component.name or "the adapter"
        plan.notes.append(f"the sharding of {what}, since {library} loads only a single file")
    if library or len(shards) == 1:
        entry = component.path_of(names.file)
        plan.files[entry] = safetensors.plan(part)
    else:
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = names.shard(number, len(shards))
            plan.files[component.path_of(file)] = safetensors.plan(part.derive((name, part[name]) for name in shard))
            weight_map.update(dict.fromkeys(shard, file))
        entry = component.path_of(names.index_file)
        plan.files[entry] = _json_plan({"metadata": {"total_size": part.nbytes}, "weight_map": weight_map})
    plan.parts[entry] = part
    plan.family.append(re.escape(component.path_of("")) + names.pattern)


def _json_plan(content: object) -> FilePlan:
    """Piece by piece, since the index of a large model has a million of them."""
    pieces = chain(json.JSONEncoder(indent=2).iterencode(content), "\n")
    literals, size = [], 0
    while data := "".join(islice(pieces, _PIECES_AT_ONCE)).encode():
        literals.append((size, data))
        size += len(data)
    return FilePlan(size, literals, [])
