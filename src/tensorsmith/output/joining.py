"""Bare weights that join a folder. They are meant for the config that it has, which may describe others."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from tensorsmith.base.scope import Scope
from tensorsmith.errors import TensorsmithError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import is_state_tensor
from tensorsmith.models.config import CONFIG_FILE, QUANTIZATION_FILES, WEIGHTS_KEY, Config
from tensorsmith.models.consistency import misfits
from tensorsmith.models.model import Model
from tensorsmith.models.pipelines import PIPELINE_INDEXES
from tensorsmith.models.reading import read_model
from tensorsmith.models.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, DIFFUSERS_WEIGHTS, WeightsName, weights_name
from tensorsmith.output.folder import is_in_place
from tensorsmith.output.plan import Plan
from tensorsmith.quantization import MAY_HOLD_CODES
from tensorsmith.storage.hidden import is_in_draft
from tensorsmith.transforms.parts import has_parts, mark_parts
from tensorsmith.transforms.union import is_adapter

_MOST_COMPARED = 50_000  # tensors. With more, the old weights' index has no room within the promise on memory
_OWN_CONFIG = f"put their own {CONFIG_FILE} in their folder, and give that folder as the source"


def about_joining(model: Model, plan: Plan) -> Iterator[str]:
    if model.is_pipeline or CONFIG_FILE in plan.files or is_in_draft(model.origin.folder):
        return
    (entry,) = plan.parts
    # What is there may be damaged, or closed to readers. That ends these checks, and not the job.
    with Scope() as scope, suppress(TensorsmithError):
        folder = Input(plan.publication.folder, scope)
        if ADAPTER_CONFIG in (*plan.files, *folder.names) and is_adapter(model):
            yield from _about_adapter(folder, entry)
        elif is_in_place(model, folder.path):
            return
        elif CONFIG_FILE in folder.names:
            config = Config(folder.path / CONFIG_FILE, scope)
            yield from _about_name(folder, config, entry)
            if warning := _about_codes(model, folder, config) or _about_tensors(model, folder):
                yield warning
        elif any(name in folder.names for name in PIPELINE_INDEXES):
            yield (
                f"{folder.path} is a pipeline, and diffusers won't read {entry!r} there. "
                f"Write each component to its subfolder, or use like= in Python."
            )


def _about_adapter(folder: Input, entry: str) -> Iterator[str]:
    if not (weights_name(entry) or WeightsName()).is_adapter:
        yield (
            f"peft won't read {entry!r}. Write the weights to {folder.path / ADAPTER_WEIGHTS.file} instead, "
            f"and see that the {ADAPTER_CONFIG} beside them is their own."
        )


def _about_name(folder: Input, config: Config, entry: str) -> Iterator[str]:
    written = weights_name(entry) or WeightsName()
    if config.library == "diffusers" and not written.is_diffusers:
        wanted = written._replace(stem=DIFFUSERS_WEIGHTS.stem)
        name = wanted.file if entry == written.file else wanted.index_file
        yield (
            f"diffusers looks for {name!r} in {folder.path}, and won't read {entry!r}. "
            f"Move any old weights away and give the new file that name, or use like= in Python."
        )
    if config.content.get(WEIGHTS_KEY) not in (None, entry):
        yield (
            f"the config in {folder.path} has transformers load {config.content[WEIGHTS_KEY]!r}, and not "
            f"{entry!r}. Remove its key {WEIGHTS_KEY}."
        )


def _is_quantized(model: Model) -> bool:
    if has_parts(model):
        return True
    with suppress(TensorsmithError):  # a lone file's neighbour may be damaged
        return bool(model.components[0].config.quantization)
    return False


def _about_codes(model: Model, folder: Input, config: Config) -> str | None:
    """If only the weights or only the folder's settings are quantised."""
    settings = [f"the key {key} from {CONFIG_FILE}" for key in config.quantization_sections]
    settings += [f"the file {name}" for name in folder.names if name in QUANTIZATION_FILES]
    if bool(settings) == _is_quantized(model):
        return None
    if settings:
        return (
            f"{folder.path} keeps the config of quantised weights, and these are plain, so they will load wrongly. "
            f"Remove {' and '.join(settings)}, or {_OWN_CONFIG}."
        )
    return (
        f"{folder.path} keeps the config of plain weights, and these are quantised, so they will load wrongly. "
        f"To mend that, {_OWN_CONFIG}."
    )


def _old_weights(folder: Input, *, have_parts: bool) -> Model | None:
    """They show what the folder's config describes, unless they plainly don't fit it themselves."""
    old = read_model(folder)
    if old.is_pipeline or is_adapter(old) or any(tensor.source.problem for tensor in old.values()):
        return None
    mark_parts([old])
    return old if has_parts(old) == have_parts else None


def _about_tensors(model: Model, folder: Input) -> str | None:
    old = _old_weights(folder, have_parts=has_parts(model)) if len(model) <= _MOST_COMPARED else None
    if old is None:
        return None
    recoded = [name for name in old if name in model and _is_recoded(old[name].dtype.name, model[name].dtype.name)]
    names = [name for name in dict.fromkeys([*misfits(model, like=old), *recoded]) if not is_state_tensor(name)]
    if not names:
        return None
    facts = f"{folder.path} keeps the config of its old weights, and the new ones differ from them in {some_of(names)}"
    if _is_quantized(model) or all(name in old for name in model):
        return f"{facts}. Loading will fail, or give random values. To mend that, {_OWN_CONFIG}."
    # transformers has other names in memory than on disk for some models, and loads either.
    return (
        f"{facts}. That is harmless if the library knows the new names. If it reports missing keys, "
        f"match the old names with --root or --rename, or {_OWN_CONFIG}."
    )


def _is_recoded(old: str, new: str) -> bool:
    """Two schemes may differ in nothing but the dtype of their codes."""
    return old != new and old in MAY_HOLD_CODES and new in MAY_HOLD_CODES
