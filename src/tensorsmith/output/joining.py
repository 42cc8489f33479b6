"""Bare weights that join a folder. They are meant for the config that it has, which may describe others."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from tensorsmith.base.scope import Scope
from tensorsmith.errors import TensorsmithError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import is_state_tensor
from tensorsmith.models.config import (
    CONFIG_FILE,
    QUANTIZATION_FILES,
    QUANTIZATION_KEYS,
    WEIGHTS_KEY,
    Config,
    sections,
)
from tensorsmith.models.consistency import misfits
from tensorsmith.models.model import Model
from tensorsmith.models.reading import read_model
from tensorsmith.models.weights import ADAPTER_CONFIG, WeightsName, weights_name
from tensorsmith.output.folder import is_in_place
from tensorsmith.output.plan import Plan
from tensorsmith.quantization import MAY_HOLD_CODES
from tensorsmith.storage.hidden import is_in_draft
from tensorsmith.transforms.union import is_adapter

_MOST_COMPARED = 50_000  # tensors. Above that, the old weights' index would break the promise on memory
_OWN_CONFIG = f"put their own {CONFIG_FILE} in their folder, and give that folder as the source"


def about_joining(model: Model, plan: Plan) -> list[str]:
    folder = plan.publication.folder
    has_config = model.is_pipeline or CONFIG_FILE in plan.files or ADAPTER_CONFIG in plan.files
    if has_config or is_in_place(model, folder) or is_in_draft(model.origin.folder):
        return []
    found: list[str] = []
    # What is there may be damaged, or closed to readers. That is no reason to stop the job.
    with Scope() as scope, suppress(TensorsmithError):
        for warning in _warnings(model, Input(folder, scope), plan):
            found.append(warning)
    return found


def _warnings(model: Model, folder: Input, plan: Plan) -> Iterator[str]:
    (entry,) = plan.parts
    if ADAPTER_CONFIG in folder.names and is_adapter(model):
        yield from _about_name(folder, entry, "adapter_model")
    elif CONFIG_FILE in folder.names:
        config = Config(folder.path / CONFIG_FILE, folder.scope)
        if config.mentions("_class_name") and not config.mentions("model_type"):
            yield from _about_name(folder, entry, "diffusion_pytorch_model")
        if config.content.get(WEIGHTS_KEY) not in (None, entry):
            yield (
                f"the config in {folder.path} has transformers load {config.content[WEIGHTS_KEY]!r}, and not "
                f"{entry!r}. Remove its key {WEIGHTS_KEY}."
            )
        if warning := _about_quantization(model, folder, config) or _about_tensors(model, folder):
            yield warning


def _about_name(folder: Input, entry: str, stem: str) -> Iterator[str]:
    """`stem` starts the name that the folder's library looks for."""
    written = weights_name(entry) or WeightsName()
    if written.stem != stem:
        wanted = written._replace(stem=stem)
        name = wanted.file if entry == written.file else wanted.index_file
        yield (
            f"loaders look for {name!r} in {folder.path}, and won't read {entry!r}. "
            f"Move any old weights away and give the new file that name, or use like= in Python."
        )


def _about_quantization(model: Model, folder: Input, config: Config) -> str | None:
    keys = [path + key for path, section in sections(config.content) for key in QUANTIZATION_KEYS if section.get(key)]
    files = [name for name in folder.names if name in QUANTIZATION_FILES]
    is_quantized = any(tensor.source.part for tensor in model.values()) or _says_quantized(model)
    if is_quantized and not (keys or files):
        return (
            f"{folder.path} keeps the config of plain weights, and these are quantised, so they will load wrongly. "
            f"To mend that, {_OWN_CONFIG}."
        )
    if (keys or files) and not is_quantized:
        stale = [*(f"the key {key} from {CONFIG_FILE}" for key in keys), *(f"the file {name}" for name in files)]
        return (
            f"{folder.path} keeps the config of quantised weights, and these are plain, so they will load wrongly. "
            f"Remove {' and '.join(stale)}, or {_OWN_CONFIG}."
        )
    return None


def _says_quantized(model: Model) -> bool:
    """By the config beside a lone file."""
    with suppress(TensorsmithError):
        return bool(model.components[0].config.quantization)
    return False


def _about_tensors(model: Model, folder: Input) -> str | None:
    """The weights that the folder has show what its config describes."""
    if len(model) > _MOST_COMPARED:
        return None
    old = read_model(folder)
    if old.is_pipeline or is_adapter(old) or any(tensor.source.problem for tensor in old.values()):
        return None
    recoded = [name for name in old if name in model and _is_recoded(old[name].dtype.name, model[name].dtype.name)]
    unfit = dict.fromkeys([*misfits(old.with_tensors_of(model)), *recoded])
    names = [name for name in unfit if not is_state_tensor(name)]
    if not names:
        return None
    return (
        f"{folder.path} keeps the config of its old weights, and these lack {some_of(names)} in the form that those "
        f"had. Loading will fail or give random values, unless the library knows the new names. "
        f"Match the old names with --root or --rename, or else {_OWN_CONFIG}."
    )


def _is_recoded(old: str, new: str) -> bool:
    """Two schemes may differ in nothing but the dtype of their codes."""
    return old != new and old in MAY_HOLD_CODES and new in MAY_HOLD_CODES
