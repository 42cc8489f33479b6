"""An earlier model's files that stay in the destination, where loaders take them for the new model's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from tensorsmith.base.scope import Scope
from tensorsmith.errors import some_of
from tensorsmith.formats.base import Input
from tensorsmith.models import pipelines, tokenizer
from tensorsmith.models.config import GENERATION_FILE, QUANTIZATION_FILES
from tensorsmith.models.model import Model
from tensorsmith.models.weights import ADAPTER_CONFIG
from tensorsmith.output.folder import is_in_place
from tensorsmith.output.plan import Plan
from tensorsmith.publishing.names import folder_of, names_in_folder
from tensorsmith.storage.places import Place

_READ_WITH_A_CONFIG = (GENERATION_FILE, pipelines.MODULES, *QUANTIZATION_FILES)
_READ_WITH_A_VOCABULARY = (*tokenizer.FILES, tokenizer.PROCESSOR_TEMPLATE)


def about_leftovers(model: Model, plan: Plan) -> Iterator[str]:
    folder = plan.publication.folder
    if _joins_an_adapter(model, folder):
        yield (
            f"{folder} already has an adapter, which transformers will apply to this model. "
            f"If that isn't meant, delete its {ADAPTER_CONFIG}, or write to another folder."
        )
    if not is_in_place(model, folder) and (settings := _stale_settings(plan)):
        yield (
            f"{folder} keeps {some_of(settings, 8)} from the model that it had, and loaders will apply that to the "
            f"new one. If that isn't meant, delete what is kept, or write to another folder."
        )


def _joins_an_adapter(model: Model, folder: Place) -> bool:
    """Whether the local folder has one that the source's doesn't replace."""
    if not isinstance(folder, Path) or not os.path.exists(folder / ADAPTER_CONFIG):
        return False
    if model.origin.folder is None:  # bare weights may be that adapter's own
        return model.components[0].config.is_made
    return bool(model.merged_files) or not Input(model.origin.folder / ADAPTER_CONFIG, Scope()).exists


def _stale_settings(plan: Plan) -> list[str]:
    """Those beside a config or a vocabulary that is replaced. Bare weights are meant for the files that they join."""
    replaced = set(plan.publication.replaced)
    found: list[str] = []
    for subfolder in sorted(set(map(folder_of, replaced))):
        brought = {path.rpartition("/")[2] for path in plan.files if folder_of(path) == subfolder}
        read = _read_with(brought, Input(plan.publication.folder / subfolder, Scope()))
        found += names_in_folder(subfolder, read)
    return [path for path in found if path not in plan.files and path not in replaced]


def _read_with(brought: set[str], folder: Input) -> Iterator[str]:
    """Of the folder's files, those that a loader reads together with one of these."""
    if "config.json" in brought:
        yield from (name for name in folder.names if name in _READ_WITH_A_CONFIG)
    if not brought.isdisjoint(tokenizer.VOCABULARIES):
        yield from (name for name in folder.names if name in _READ_WITH_A_VOCABULARY)
        if tokenizer.TEMPLATES_FOLDER in folder.names:
            yield from names_in_folder(tokenizer.TEMPLATES_FOLDER, folder.child(tokenizer.TEMPLATES_FOLDER).names)
