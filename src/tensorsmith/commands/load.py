"""Loading the object that a checkpoint holds, in place of `torch.load`."""

from __future__ import annotations

import warnings
from importlib import import_module
from typing import Any, Literal, Unpack

from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.nesting.loading import Loader
from tensorsmith.errors import ArgumentError, MissingExtraError, some_of
from tensorsmith.formats.names import TRAINING_STATE_NOTE
from tensorsmith.jobs import steps
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.opening import opened
from tensorsmith.jobs.options import Loading
from tensorsmith.jobs.spec import JobSpec, Sources, each_source
from tensorsmith.models.model import Model, Requested
from tensorsmith.streaming.executor import Executor
from tensorsmith.transforms.nesting import with_union_noted

# How the notes begin on what lies beside any such model, and is no part of its weights.
_ROUTINE_NOTES = (TRAINING_STATE_NOTE, "the graph in ", "TensorFlow's graph of ")


@taking(Loading)
def load(
    source: Sources | Checkpoint, framework: Literal["numpy", "torch"] = "numpy", **options: Unpack[Loading]
) -> Any:
    """The nested object that a file holds, as `torch.load` gives it, without running the file's code.

    Tensors are writable, in the host's memory, and independent of the file. A format without nesting gives a flat dict.
    An object of an unknown class becomes an inert one that has its attributes, and its class as `_class_name`.
    Patterns choose among tensors, so `exclude="*"` reads only the plain values. `root` may name any value.
    """
    torch, executor = _torch_for(framework), Executor(options.get("threads"), options.get("progress"))
    sources = [Model.of(source)] if isinstance(source, Checkpoint) else each_source(source)
    spec = JobSpec.of(sources, {**options, "keep_nesting": True})
    with Scope() as scope:
        model = steps.apply(steps.LOADING_STEPS, with_union_noted(opened(spec, scope), len(sources)), spec)
        loader = Loader(model, torch, executor)
    assert model.origin.nested is not None
    result = loader.run(model.origin.nested())
    notes = [f"{model.where}left out {note}" for note in model.origin.notes if not _is_expected(note)]
    if loader.stripped:
        notes.append(f"{model.where}left out the attributes of {some_of(loader.stripped)}, as arrays have none")
    for warning in (*model.warnings, *notes):
        warnings.warn(warning, stacklevel=3)
    return result


def _is_expected(note: str) -> bool:
    """Whether the caller asked for it, or it is routine. A call has no summary line, so any other is a warning."""
    return isinstance(note, Requested) or note.startswith(_ROUTINE_NOTES)


def _torch_for(framework: str) -> Any:
    if framework == "numpy":
        return None
    if framework != "torch":
        raise ArgumentError(f"the framework is 'numpy' or 'torch', not {framework!r}")
    try:
        return import_module("torch")
    except ImportError as error:
        raise MissingExtraError("framework='torch' needs torch. Install it, or use framework='numpy'.") from error
