"""Which of a folder's other files its consumer needs, and so go with the weights.

Other copies of the model stay behind, since they would not be converted. So does the state of training.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.scope import Scope
from tensorsmith.errors import FormatError, some_of
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import (
    CONTAINERS,
    INDEX,
    WEIGHTS,
    has_weights,
    is_compressed_model,
    is_packed_model,
    is_training_state,
    visible_names,
)
from tensorsmith.models import pipelines, tokenizer
from tensorsmith.models.config import QUANTIZATION_FILES
from tensorsmith.models.model import Model
from tensorsmith.models.weights import ADAPTER_CONFIG, entry_points
from tensorsmith.storage.places import portable

# Where transformers' tokenizers and processors keep files, some of which are named like weights.
_PROCESSOR_FOLDERS = (tokenizer.TEMPLATES_FOLDER, "speaker_embeddings")
_NGRAM_SETTINGS = "attrs.json"  # beside a speech model's n-grams
_SETTINGS = r".*config\.json|tokenizer\.(json|model)|.*\.py"  # which show that a library loads a subfolder
# A head, a projector or voices, which a model's own code loads. What is named like a whole model is not among them.
_EXTRA_WEIGHTS = (
    r"(?!(pytorch_|diffusion_pytorch_|openvino_)?model(\b|_\d)|consolidated).*\.(safetensors|bin|pth?|np[yz]|pkl)"
)
_LARGEST_EXTRA = 0.1  # of the model's size. A copy of the model in 4 bits would be larger


class Companions(NamedTuple):
    """By their paths in the folder."""

    carried: dict[str, Input]  # copied to an output
    left: list[str]  # only mentioned in a note


def companions(model: Model, scope: Scope) -> Companions:
    """The files are opened in `scope`."""
    if model.origin.folder is None:
        return Companions(other_tokenizer(model, scope) if model.made_files else {}, [])
    found = Companions({}, [])
    _Collector(model, found).add_folder(Input(model.origin.folder, scope), "")
    merged = set(map(portable, model.merged_files))
    outdated = [path for path, file in found.carried.items() if portable(file.path) in merged]
    if model.tokenizer_folder:
        outdated += tokenizer.SETTINGS
    for path in outdated:
        found.carried.pop(path, None)
    found.carried.update(other_tokenizer(model, scope))
    return found


def other_tokenizer(model: Model, scope: Scope) -> dict[str, Input]:
    """The files that take the place of its own tokenizer's."""
    return tokenizer.files_in(Input(model.tokenizer_folder, scope)) if model.tokenizer_folder else {}


def with_unread_noted(model: Model, folder: Input) -> Model:
    """With a note on the weights that a library loads from the folder, and that are not among the model's tensors."""
    names = (name for name in folder.names if folder.path / name != model.origin.path)
    if model.origin.folder != folder.path or not any(map(_suggests_more_weights, names)):
        return model
    with Scope() as scope, suppress(FormatError):  # a damaged manifest doesn't keep the model from being read
        if unread := [path for path in companions(model, scope).carried if WEIGHTS.search(path)]:
            return model.derive(notes=[f"{_unread_note(model)} {some_of(unread, 8)}"])
    return model


def without_unread_note(model: Model) -> Model:
    """For a model that goes to a folder, where those weights are copied."""
    notes = tuple(note for note in model.origin.notes if not note.startswith(_unread_note(model)))
    model = model.derive()
    model.origin = model.origin._replace(notes=notes)
    return model


def _unread_note(model: Model) -> str:
    return f"the further weights in {model.origin.folder}:"


def _suggests_more_weights(name: str) -> bool:
    """By a name alone, so that a plain folder costs no further look."""
    return name in (pipelines.MODULES, ADAPTER_CONFIG) or _is_named_like_extra_weights(name)


def _is_named_like_extra_weights(name: str) -> bool:
    if not WEIGHTS.search(name) or not re.fullmatch(_EXTRA_WEIGHTS, name):
        return False
    return not (partial.as_shard(name) or partial.as_rank(name) or is_training_state(name))


class _Collector:
    def __init__(self, model: Model, found: Companions) -> None:
        self._model, self._found = model, found
        origins = [component.origin for component in model.components]
        self._read = {path for origin in origins for path in (origin.path, *origin.shards)}
        decoded = [component for component in model.components if component.is_decoded]
        self._outdated = {component.path_of(file) for component in decoded for file in QUANTIZATION_FILES}
        self._components = {f"{component.name}/" for component in model.components}

    def add_folder(self, folder: Input, prefix: str) -> None:
        """For the model's own folder, or a component's."""
        declared = pipelines.declared_subfolders(folder)
        for name in dict.fromkeys((*visible_names(folder), *declared)):  # a web server lists no subfolders
            entry, path = Input(folder.path / name, folder.scope), prefix + name
            if entry.path in self._read:
                continue
            if f"{path}/" in self._components:
                self.add_folder(entry, f"{path}/")
            elif not entry.is_folder:
                self._add_file(folder, entry, path)
            elif name in declared or _is_loaded(entry):
                self._found.carried.update(_files_under(entry, f"{path}/", depth=1))
            elif not any(each.startswith(f"{name}/") for each in declared):
                self._found.left.append(path)

    def _add_file(self, folder: Input, file: Input, path: str) -> None:
        name = file.path.name
        is_large_archive = CONTAINERS.search(name) and file.storage.size > self._model.nbytes
        is_unwanted = path in self._outdated or is_packed_model(name) or is_compressed_model(name) or is_large_archive
        is_weights = WEIGHTS.search(name) or INDEX.search(name)
        if is_unwanted or (is_weights and not self._are_extra_weights(folder, file)):
            self._found.left.append(path)
        else:
            self._found.carried[path] = file

    def _are_extra_weights(self, folder: Input, file: Input) -> bool:
        name = file.path.name
        if name.startswith("adapter_model."):  # transformers applies an adapter that it finds beside a model
            is_the_model = any(each.weights and each.weights.is_adapter for each in self._model.components)
            return ADAPTER_CONFIG in folder.names and not is_the_model
        return _is_named_like_extra_weights(name) and file.storage.size <= _LARGEST_EXTRA * self._model.nbytes


def _is_loaded(folder: Input) -> bool:
    """For a subfolder that no manifest names."""
    name = folder.path.name
    if name in _PROCESSOR_FOLDERS or _NGRAM_SETTINGS in folder.names:
        return True
    if pipelines.is_snapshot(name) or any(index in folder.names for index in pipelines.PIPELINE_INDEXES):
        return False
    if ADAPTER_CONFIG in folder.names:  # peft saves each further adapter in a subfolder
        return all(each.is_adapter for each in entry_points(folder.names).values())
    return not has_weights(folder) and any(re.fullmatch(_SETTINGS, each) for each in folder.names)


def _files_under(folder: Input, prefix: str, depth: int) -> Iterator[tuple[str, Input]]:
    limits.NESTING.check(depth, folder.path)
    for name in visible_names(folder):
        entry = Input(folder.path / name, folder.scope)
        if not entry.is_folder:
            yield prefix + name, entry
        elif name != "__pycache__":
            yield from _files_under(entry, f"{prefix}{name}/", depth + 1)
