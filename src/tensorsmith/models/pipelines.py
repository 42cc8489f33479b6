"""Folders whose subfolders are the parts of one model: diffusers pipelines, sentence-transformers and the like."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.names import is_training_state, model_names, visible_names
from tensorsmith.models.model import Component, Model
from tensorsmith.models.weights import entry_points

PIPELINE_INDEXES = ("model_index.json", "modular_model_index.json")  # diffusers'
MODULES = "modules.json"  # sentence-transformers'
# The saves of a training run, and the revisions in a cache, are alternatives and not parts.
_SNAPSHOT = r"(?i)(.*(checkpoint|ckpt|step|epoch|iter|fold|seed|trial)[-_=]?)?\d+|.*(step|epoch)[-_=]?\d.*|[0-9a-f]{40}"
_LOADED_BY_DIFFUSERS = (".safetensors", ".bin")


def is_snapshot(name: str) -> bool:
    return bool(re.fullmatch(_SNAPSHOT, name))


def declared_subfolders(folder: Input) -> list[str]:
    """Those that the folder's own manifest names as its parts, and that are there."""
    names: list[str] = []
    for manifest in (name for name in (*PIPELINE_INDEXES, MODULES) if name in folder.names):
        file = folder.child(manifest)
        with parsing(file.path):
            content = file.json()
            if manifest == MODULES:
                names += [module["path"].strip("/") for module in content if module.get("path") not in (None, "", ".")]
            else:
                names += [key for key, value in content.items() if isinstance(value, list) and value and value[0]]
    # A pipeline with several ControlNets saves the later ones as `controlnet_1` and so on.
    names += [name for name in folder.names if re.sub(r"_\d+$", "", name) in names]
    return [name for name in sorted(set(names)) if folder.child(name).is_folder]


def component_names(folder: Input) -> list[str]:
    """The subfolders whose weights together are the model. Empty if the folder has a model of its own, or none."""
    if any(name in folder.names for name in PIPELINE_INDEXES):
        declared = (folder.child(name) for name in declared_subfolders(folder))
        return [each.path.name for each in declared if any(name.endswith(_LOADED_BY_DIFFUSERS) for name in each.names)]
    if model_names(folder):
        return []
    names = [name for name in visible_names(folder) if entry_points(folder.child(name).names)]
    return [] if any(map(is_snapshot, names)) else [name for name in names if not is_training_state(name)]


def _prefixed_tensors(parts: Mapping[str, Checkpoint]) -> Iterator[tuple[str, Tensor]]:
    for component, part in parts.items():
        for name, tensor in part.items():
            yield f"{component}.{name}", Tensor(tensor.source, tensor.layout)


def _prefixed_metadata(parts: Mapping[str, Checkpoint]) -> Iterator[tuple[str, str]]:
    """An entry that all components have needs no prefix. A value that names a tensor records a tie."""
    for component, part in parts.items():
        for key, value in part.metadata.items():
            if value in part:
                yield f"{component}.{key}", f"{component}.{value}"
            elif all(other.metadata.get(key) == value for other in parts.values()):
                yield key, value
            else:
                yield f"{component}.{key}", value


def joined(folder: Input, parts: Mapping[str, Checkpoint], variant: str | None) -> Model:
    """One model from the checkpoints of its components."""
    origins = [part.origin for part in parts.values()]
    whole = folder.checkpoint(
        _prefixed_tensors(parts),
        dict(_prefixed_metadata(parts)),
        " and ".join(dict.fromkeys(origin.format for origin in origins)),
        framework=next(filter(None, (origin.framework for origin in origins)), None),
        folder=folder.path,
        foreign_classes=tuple(sorted({name for origin in origins for name in origin.foreign_classes})),
        notes=tuple(f"{note} (in {name})" for name, part in parts.items() for note in part.origin.notes),
    )
    return Model.of(whole).with_components(Component.of(part, name, variant) for name, part in parts.items())
