"""Writing a Hugging Face model folder."""

from __future__ import annotations

import json
import os
import re
from typing import NamedTuple

from tensorsmith.base.units import batches
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import some_of
from tensorsmith.formats import safetensors
from tensorsmith.formats.base import FilePlan, Input, bytes_of
from tensorsmith.formats.names import INDEX, WEIGHTS
from tensorsmith.models.entry_point import KEPT_STEMS

_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")  # that transformers can build a model in
QUANTIZATION_SECTIONS = ("quantization_config", "compression_config")  # of config.json
_TEMPLATES_FOLDER = "additional_chat_templates"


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
