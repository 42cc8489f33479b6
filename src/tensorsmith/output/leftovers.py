"""An earlier model's files that stay in the destination, where loaders take them for the new model's.

They may be the user's own additions, so they are named and never removed.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from tensorsmith.base.scope import Scope
from tensorsmith.errors import some_of
from tensorsmith.formats.base import Input
from tensorsmith.models import pipelines, tokenizer
from tensorsmith.models.config import CONFIG_FILE, GENERATION_FILE, QUANTIZATION_FILES, Config
from tensorsmith.models.model import Model
from tensorsmith.models.weights import ADAPTER_CONFIG, entry_points
from tensorsmith.output.folder import is_in_place, is_same_folder
from tensorsmith.output.plan import Plan
from tensorsmith.publishing.names import folder_of, names_in_folder
from tensorsmith.sources.cast import Cast
from tensorsmith.sources.source import sources_under
from tensorsmith.sources.stored import Stored
from tensorsmith.storage.hidden import is_in_draft
from tensorsmith.storage.places import Place
from tensorsmith.transforms.union import is_adapter

_SENTENCE_SETTINGS = (pipelines.MODULES, "config_sentence_transformers.json", "sentence_bert_config.json")
_PROCESSOR_SETTINGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# A loader that reads one of the first files also reads any of the second that it finds.
_READ_TOGETHER = {
    (CONFIG_FILE,): (GENERATION_FILE, *QUANTIZATION_FILES, *_SENTENCE_SETTINGS),
    tokenizer.VOCABULARIES: (*tokenizer.FILES, tokenizer.PROCESSOR_TEMPLATE),
    _PROCESSOR_SETTINGS: _PROCESSOR_SETTINGS,
}
_TOKENIZER_KEYS = ("model_type", "vocab_size")  # models that differ in one can't be taken to share a tokenizer


def about_leftovers(model: Model, plan: Plan) -> Iterator[str]:
    folder = plan.publication.folder
    if _joins_an_adapter(model, folder):
        yield (
            f"{folder} already has an adapter, which transformers will apply to this model. "
            f"If that isn't meant, delete its {ADAPTER_CONFIG}, or write to another folder."
        )
    if is_in_draft(model.origin.folder):  # which lacks the files that its job left alone
        return
    with Scope() as scope:
        find = _outdated_variants if is_in_place(model, folder) else _stale_files
        stale = find(model, plan, scope)
    if stale:
        yield (
            f"{folder} keeps {some_of(stale, 8)} from the model that it had, which loaders will take for the new "
            f"one's. Move away what doesn't fit the new model, or write to another folder."
        )


def _joins_an_adapter(model: Model, folder: Place) -> bool:
    """Whether the local folder has one that isn't the model's own."""
    has_adapter = isinstance(folder, Path) and os.path.exists(folder / ADAPTER_CONFIG)
    return has_adapter and (bool(model.merged_files) or not _owns_the_adapter(model, folder))


def _owns_the_adapter(model: Model, folder: Place) -> bool:
    """A folder brings its own along. Bare weights may be the adapter's, or have lain beside it."""
    if model.origin.folder is not None:
        return Input(model.origin.folder / ADAPTER_CONFIG, Scope()).exists
    was_beside = model.origin.path is not None and is_same_folder(model.origin.path.parent, folder)
    return not model.components[0].config.is_made and (was_beside or is_adapter(model))


def _outdated_variants(model: Model, plan: Plan, scope: Scope) -> list[str]:
    """After a job in place. Variants differ in dtype anyway, so a cast outdates none."""
    stale: list[str] = []
    for component in model.components:
        folder = Input(plan.publication.folder / component.name, scope)
        names = _other_variants(_new_names(plan, component.name), folder)
        if names and not _is_cast_at_most(model.part(component.name)):
            stale += names_in_folder(component.name, names)
    return stale


def _is_cast_at_most(part: Model) -> bool:
    """Whether it has the names, the shapes and, but for rounding, the values of its own files."""
    if part.described not in (None, {name: tensor.shape for name, tensor in part.items()}):
        return False
    own_files = set(map(str, (part.origin.path, *part.origin.shards)))
    sources = (source for tensor in part.values() for _, source in sources_under(tensor.source))
    return all(isinstance(each, Cast) or (type(each) is Stored and each.storage.path in own_files) for each in sources)


def _new_names(plan: Plan, subfolder: str) -> set[str]:
    return {path.rpartition("/")[2] for path in plan.files if folder_of(path) == subfolder}


def _config_in(folder: Input) -> Config:
    return Config(folder.path / CONFIG_FILE, folder.scope)


def _stale_files(model: Model, plan: Plan, scope: Scope) -> list[str]:
    """The paths of those that stay in any folder where something is replaced."""
    replaced = set(plan.publication.replaced)
    stale: list[str] = []
    for subfolder in sorted(set(map(folder_of, replaced))):
        folder = Input(plan.publication.folder / subfolder, scope)
        new_names = _new_names(plan, subfolder)
        names = [*_settings_beside(new_names, folder), *_other_variants(new_names, folder)]
        if not subfolder and CONFIG_FILE in new_names and _needs_another_tokenizer(model, folder):
            names += tokenizer.files_in(folder)
        stale += names_in_folder(subfolder, dict.fromkeys(names))
    return [path for path in stale if path not in plan.files and path not in replaced]


def _settings_beside(new_names: set[str], folder: Input) -> Iterator[str]:
    """The folder's files that a loader reads together with a new one."""
    for first, others in _READ_TOGETHER.items():
        if new_names.intersection(first):
            yield from (name for name in folder.names if name in others)
    if new_names.intersection(tokenizer.VOCABULARIES) and tokenizer.TEMPLATES_FOLDER in folder.names:
        yield from names_in_folder(tokenizer.TEMPLATES_FOLDER, folder.child(tokenizer.TEMPLATES_FOLDER).names)


def _other_variants(new_names: Collection[str], folder: Input) -> list[str]:
    """The folder's weights that a loader picks if it is asked for another variant than the new one, or for none."""
    written = {name.variant for name in entry_points(new_names).values()}
    old = entry_points(folder.names) if written else {}
    return [file for file, name in old.items() if name.variant not in written and not name.is_adapter]


def _needs_another_tokenizer(model: Model, folder: Input) -> bool:
    old, new = _config_in(folder), model.components[0].config
    return any(old.mentions(key) and new.mentions(key) and old.value(key) != new.value(key) for key in _TOKENIZER_KEYS)
