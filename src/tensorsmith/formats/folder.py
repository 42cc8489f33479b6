"""A Hugging Face model folder: one weights file, or shards and an index, beside a config and a tokenizer.

The index decides. Where shards repeat a name it picks the copy, and files that it doesn't name are
not read.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import replace
from typing import NamedTuple

from tensorsmith import formats, limits
from tensorsmith.core.checkpoint import Checkpoint, Origin
from tensorsmith.core.source import Broken
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import opaque
from tensorsmith.errors import TensorsmithError, UnknownFormatError, some_of
from tensorsmith.formats import safetensors
from tensorsmith.formats.base import FilePlan, Input, bytes_of
from tensorsmith.layout import Layout
from tensorsmith.storage.places import names_in
from tensorsmith.units import batches

# In the order in which transformers looks for them.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# diffusers and PEFT look for these instead of "model", so a conversion keeps them.
_KEPT_STEMS = ("diffusion_pytorch_model", "adapter_model")
_WEIGHTS = re.compile(
    r"\.(safetensors|sft|bin|pt|pth|th|ckpt|pkl|h5|hdf5|keras|msgpack|onnx|onnx_data|gguf|ot|tflite|np[yz]|distcp)$",
    re.IGNORECASE,
)
_INDEX = re.compile(r"\.index(\.\w+)?\.json$", re.IGNORECASE)
_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5,6}\b")
_SHARD_NUMBERS = re.compile(r"-\d+-of-\d+")
_LATER_GGUF_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")  # the first part finds these
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")  # that transformers can build a model in
QUANTIZATION_SECTIONS = ("quantization_config", "compression_config")  # of config.json
_TEMPLATES_FOLDER = "additional_chat_templates"
_INDEX_KEYS = re.compile(r'\s*\{.*"(weight_map|total_size)"', re.DOTALL)


def sniff(source: Input) -> bool:
    return source.is_folder or _is_index(source)


def _is_index(source: Input) -> bool:
    text = source.head.decode(json.detect_encoding(source.head), "ignore")
    return bool(_INDEX_KEYS.match(text) or (_INDEX.search(source.path.name) and text.lstrip().startswith("{")))


def read(source: Input) -> Checkpoint:
    if not source.is_folder:
        return _read_index(source)
    entry_point = source.child(_entry_point(source))
    if entry_point.is_folder:
        raise entry_point.error("this should be a file, but it is a folder")
    checkpoint = formats.read(entry_point)
    checkpoint.origin = replace(checkpoint.origin, folder=source.path)
    return checkpoint


def _entry_point(folder: Input) -> str:
    visible = [name for name in folder.names if not name.startswith(".")]
    for name in _ENTRY_POINTS:
        if name in visible:
            return name
    weights = [name for name in visible if _WEIGHTS.search(name) and not _TRAINER_STATE.fullmatch(name)]
    candidates = [name for name in visible if _INDEX.search(name)] or weights
    candidates = [name for name in candidates if not _LATER_GGUF_PART.search(name)]
    if shards := [name for name in candidates if _SHARD.search(name) and not name.endswith(".gguf")]:
        raise folder.error(f"the folder has the shards {some_of(shards)}, but their .index.json file is missing")
    for stem in _KEPT_STEMS:
        for name in (f"{stem}.safetensors", f"{stem}.safetensors.index.json"):
            if name in candidates:
                return name
    if len(candidates) > 1:
        raise UnknownFormatError(
            f"{folder.path}: the folder holds several checkpoints: {some_of(candidates, 8)}. Name the one to read."
        )
    if not candidates:
        found = f", only {some_of(visible, 8)}" if visible else ""
        raise UnknownFormatError(f"{folder.path}: the folder holds no checkpoint{found}")
    return candidates[0]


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
                problems[file] = f"its shard {file} is missing"
            elif sniff(shard):
                problems[file] = f"its shard {file} is a folder or an index, not a file of tensors"
            else:
                shards[file] = formats.read(shard)
        except limits.LimitError:
            raise
        except TensorsmithError as error:
            problems[file] = str(error).removesuffix(".")

    def find(name: str, file: str) -> Tensor:
        if file in shards and name in shards[file]:
            return shards[file][name]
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
    stem = next((stem for stem in _KEPT_STEMS if source_name.startswith(stem)), "model")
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
            or _WEIGHTS.search(name)
            or _INDEX.search(name)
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
