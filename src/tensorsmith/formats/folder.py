"""A Hugging Face model folder: one weights file, or shards and an index, beside a config and a tokenizer.

The index decides. Where shards repeat a name it picks the copy, and files that it doesn't name are
not read.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tensorsmith import formats, limits
from tensorsmith.core.checkpoint import Checkpoint, Origin
from tensorsmith.core.source import Broken
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import opaque
from tensorsmith.errors import TensorsmithError, UnreachableError, some_of
from tensorsmith.formats import entry_point, partial, safetensors
from tensorsmith.formats.base import FilePlan, Input, bytes_of
from tensorsmith.formats.entry_point import INDEX, KEPT_STEMS, WEIGHTS
from tensorsmith.layout import Layout
from tensorsmith.storage.places import names_in
from tensorsmith.units import batches

_SHARD_NUMBERS = re.compile(r"-\d+-of-\d+")
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")  # that transformers can build a model in
QUANTIZATION_SECTIONS = ("quantization_config", "compression_config")  # of config.json
_TEMPLATES_FOLDER = "additional_chat_templates"
_INDEX_KEYS = re.compile(r'\s*\{.*"(weight_map|total_size)"', re.DOTALL)


def sniff(source: Input) -> bool:
    return source.is_folder or _is_index(source)


def _is_index(source: Input) -> bool:
    text = source.head.decode(json.detect_encoding(source.head), "ignore")
    return bool(_INDEX_KEYS.match(text) or (INDEX.search(source.path.name) and text.lstrip().startswith("{")))


def read(source: Input) -> Checkpoint:
    if not source.is_folder:
        return _read_index(source)
    name, notes = entry_point.choose(source)
    entry = source.child(name)
    if entry.is_folder and entry.path.suffix:
        raise entry.error("this should be a file, but it is a folder")
    checkpoint = formats.read_part(entry)
    if not entry.is_folder:
        entry_point.require_whole_model(source, entry, checkpoint)
    origin = checkpoint.origin
    has_own_config = entry.is_folder and origin.folder is not None and "config.json" not in source.names
    folder = origin.folder if has_own_config else source.path
    checkpoint.origin = replace(origin, folder=folder, notes=(*origin.notes, *notes))
    return checkpoint


def _refuse_overwritten(index: Input, content: dict[str, Any], shards: list[Checkpoint], *, has_all: bool) -> None:
    """torch's HuggingFaceStorageWriter lets ranks overwrite each other's files, and then indexes the survivors."""
    if not any(map(partial.has_offsets, shards)):
        return
    promised = content.get("metadata", {}).get("total_size", 0)
    is_short = has_all and sum(shard.nbytes for shard in shards) < promised
    if is_short or any(partial.has_inner_pieces(index, shard) for shard in shards):
        raise index.error(
            "its shards hold only one rank's pieces of the tensors. "
            "Ranks overwrite each other's files unless they save with save_distributed=True, so save the model again."
        )


def _read_index(index: Input) -> Checkpoint:
    content = index.json()
    weight_map = content.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise index.error('the index has no "weight_map" of tensor names to file names')
    limits.ENTRIES.check(len(weight_map), index.path)
    shards: dict[str, Checkpoint] = {}
    problems: dict[str, str] = {}
    files = {file: index.child(file) for file in dict.fromkeys(weight_map.values())}
    for file, shard in files.items():
        try:
            if not shard.exists:
                denial = None if isinstance(shard.path, Path) else shard.path.denial()
                problems[file] = str(denial or f"its shard {file} is missing")
            elif sniff(shard):
                problems[file] = f"its shard {file} is a folder or an index, not a file of tensors"
            else:
                shards[file] = formats.read_part(shard)
        except (limits.LimitError, UnreachableError):
            raise
        except TensorsmithError as error:
            problems[file] = str(error).removesuffix(".")
    _refuse_overwritten(index, content, list(shards.values()), has_all=not problems)

    def find(name: str, file: str) -> Tensor:
        if file in shards and name in shards[file]:
            tensor = shards[file][name]
            if isinstance(tensor.source, Broken):
                return Tensor(Broken(tensor.dtype, f"in its shard {file}, {tensor.source.problem}"), tensor.layout)
            return tensor
        problem = problems.get(file, f"the index puts it in {file}, which lacks it")
        return Tensor(Broken(opaque("unknown"), problem), Layout((), ()))

    origins = [shard.origin for shard in shards.values()]
    unlisted = [f"{name} in {file}" for file, shard in shards.items() for name in shard if weight_map.get(name) != file]
    notes = [note for origin in origins for note in origin.notes]
    return index.checkpoint(
        ((name, find(name, file)) for name, file in weight_map.items()),
        {key: value for shard in shards.values() for key, value in shard.metadata.items()},
        origins[0].format if origins else "safetensors",
        framework=origins[0].framework if origins else None,
        folder=index.path.parent,
        shards=tuple(shard.path for shard in files.values()),
        foreign_classes=tuple(sorted({name for origin in origins for name in origin.foreign_classes})),
        notes=(*notes, *([f"{some_of(unlisted)}, which the index doesn't list"] if unlisted else [])),
    )


def stale_shards(origin: Origin) -> list[str]:
    """Files that are named like this checkpoint's shards, but are left over from another save."""
    if origin.folder is None or origin.path is None:
        return []
    used = {path.name for path in (origin.path, *origin.shards)}
    families = {_SHARD_NUMBERS.sub("", name) for name in used}
    names = names_in(origin.folder)
    return [name for name in names if name not in used and _SHARD_NUMBERS.sub("", name) in families - {name}]


class ConfigChanges(NamedTuple):
    """What a conversion makes untrue in config.json."""

    dtype: str | None = None
    dequantized: bool = False

    def applied_to(self, section: object) -> object:
        """Nested sections change too: a composite model has a config for each of its parts."""
        if not isinstance(section, dict):
            return section
        changed: dict[str, object] = {}
        for key, value in section.items():
            if key in ("dtype", "torch_dtype") and value in _MODEL_DTYPES and self.dtype in _MODEL_DTYPES:
                changed[key] = self.dtype
            elif key not in QUANTIZATION_SECTIONS:
                changed[key] = self.applied_to(value)
            elif not self.dequantized:
                changed[key] = value
        return changed


class FolderPlan(NamedTuple):
    files: dict[str, FilePlan]  # the file that readers start from comes last
    family: re.Pattern[str]  # the weights of an earlier output, which would shadow or litter the new ones
    notes: list[str]


def plan_folder(checkpoint: Checkpoint, target: Input, max_shard_size: int, config: ConfigChanges) -> FolderPlan:
    source_name = checkpoint.origin.path.name if checkpoint.origin.path and checkpoint.origin.folder else ""
    stem = next((stem for stem in KEPT_STEMS if source_name.startswith(stem)), "model")
    files, notes = _companions(checkpoint, target, config)

    shards = list(batches({name: tensor.nbytes for name, tensor in checkpoint.items()}, max_shard_size))
    if len(shards) == 1:
        files[f"{stem}.safetensors"] = safetensors.plan(checkpoint)
    else:
        weight_map = {}
        for number, names in enumerate(shards, 1):
            file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
            files[file] = safetensors.plan(checkpoint.derive((name, checkpoint[name]) for name in names))
            weight_map.update(dict.fromkeys(names, file))
        index = {"metadata": {"total_size": checkpoint.nbytes}, "weight_map": weight_map}
        files[f"{stem}.safetensors.index.json"] = _json_plan(index)

    return FolderPlan(files, re.compile(rf"{stem}(-\d{{5}}-of-\d{{5}})?\.safetensors(\.index\.json)?"), notes)


def _json_plan(content: object) -> FilePlan:
    data = (json.dumps(content, indent=2) + "\n").encode()
    return FilePlan(len(data), [(0, data)], [])


def _companions(checkpoint: Checkpoint, target: Input, config: ConfigChanges) -> tuple[dict[str, FilePlan], list[str]]:
    """The files of the source folder that aren't weights, and a note on what stays behind."""
    if checkpoint.origin.folder is None:
        return {}, []
    folder = Input(checkpoint.origin.folder, target.scope)
    in_place = os.path.realpath(str(target.path)) == os.path.realpath(str(folder.path))
    files, passed_over, read = {}, [], {checkpoint.origin.path, *checkpoint.origin.shards}
    for name in folder.names:
        file = Input(folder.path / name, folder.scope)
        if name.startswith(".") or file.path in read:
            continue
        if name == _TEMPLATES_FOLDER and not in_place:
            for template in file.names:
                files[f"{name}/{template}"] = _copy_plan(file.child(template))
        elif (
            file.is_folder
            or WEIGHTS.search(name)
            or INDEX.search(name)
            or (config.dequantized and name == "hf_quant_config.json")
        ):
            passed_over.append(name)
        elif name == "config.json" and any(config) and (changed := config.applied_to(old := file.json())) != old:
            files[name] = _json_plan(changed)
        elif not in_place:
            files[name] = _copy_plan(file)
    return files, [f"the folder's {some_of(passed_over)}"] if passed_over and not in_place else []


def _copy_plan(file: Input) -> FilePlan:
    content = bytes_of(file.storage)
    return FilePlan(content.nbytes, [], [(0, content)])
