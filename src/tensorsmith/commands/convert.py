"""Writing a checkpoint, from a file (`convert`) or from Python (`save`)."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import ArgumentError
from tensorsmith.jobs.destination import Destination
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.opening import as_model, opened
from tensorsmith.jobs.options import Converting, Saving
from tensorsmith.jobs.spec import JobSpec, Sources, each_source
from tensorsmith.models.model import Model
from tensorsmith.output.conversion import refuse_unfit, write
from tensorsmith.output.report import Conversion
from tensorsmith.storage.places import PathLike, Place
from tensorsmith.transforms.checks import refuse_broken


@taking(Saving)
def save(
    tensors: object,
    destination: PathLike,
    *,
    like: Checkpoint | PathLike | None = None,
    **options: Unpack[Saving],
) -> Conversion:
    """Stream a checkpoint, or a mapping of tensors or other libraries' arrays, to a file or a folder.

    `like` is a model, open or by its path, whose config, tokenizer and metadata go with the tensors.
    For GGUF the values of `metadata` keep their types.
    With `keep_nesting`, `tensors` is what `torch.save` would take: containers, plain values and tensors, at any depth.
    """
    target, model = Destination.parse(destination, options), model_of(tensors, bool(options.get("keep_nesting")))
    with Scope() as scope:
        if like is not None:
            template = Model.of(like) if isinstance(like, Checkpoint) else opened(JobSpec.of([like], {}), scope)
            model = _like(template, model, needs_config=target.is_folder and not options.get("config"))
        spec = JobSpec.of([model], options, target)
        refuse_unfit(spec, target, options)
        return write(_bound_for(target, opened(spec, scope)), spec, options)


def model_of(tensors: Any, keep_nesting: bool) -> Model:
    """From what a caller gives to be written."""
    if keep_nesting and not isinstance(tensors, Checkpoint):
        from tensorsmith.core.nesting.intake import taken_in

        return Model.of(taken_in(tensors))
    try:
        return as_model(tensors)
    except ArgumentError as error:
        if not _is_nested(tensors):
            raise
        advice = "To write a nested object, as torch.save does, give keep_nesting=True and a .pt file."
        raise ArgumentError(f"{str(error).rstrip('.')}. {advice}") from error


def _is_nested(value: object) -> bool:
    if not isinstance(value, Mapping):
        return isinstance(value, list | tuple)
    return any(each is None or isinstance(each, Mapping | list | tuple | str) for each in value.values())


def _like(template: Model, tensors: Model, *, needs_config: bool) -> Model:
    model = template.with_tensors_of(tensors)
    model.origin = model.origin._replace(nested=tensors.origin.nested)
    if template.format == "gguf":
        from tensorsmith.formats.gguf.llama_cpp import has_own_names

        if has_own_names(template) and not has_own_names(tensors):
            return model.with_warning(
                "like= has llama.cpp's names and these tensors don't, so the output won't load. Give a model folder."
            )
    if template.origin.folder is None and not template.components[0].config.is_made and needs_config:
        return model.with_warning("like= is not a model folder, so the output has no config or tokenizer. Give one.")
    return model


def _bound_for(target: Destination, model: Model) -> Model:
    if not target.is_folder:
        return model
    from tensorsmith.models.companions import without_unread_note

    return without_unread_note(model)


@taking(Converting)
def convert(source: Sources, destination: PathLike, **options: Unpack[Converting]) -> Conversion:
    """`open` and then `save`, with the options of both. It is an error if all that is left has no tensor.

    `scheduler` may also be Dask's `Client`, or a `concurrent.futures.Executor`.
    """
    target = Destination.parse(destination, options)
    return run(JobSpec.of(each_source(source), options, target), options)


def run(spec: JobSpec, options: Mapping[str, Any]) -> Conversion:
    """A job from its sources' paths to its destination."""
    target = spec.destination
    assert target is not None
    refuse_unfit(spec, target, options)
    if options.get("force") and not options.get("dry_run") and (finished := _finished_earlier(spec, target.path)):
        return finished
    with Scope() as scope:
        model = opened(spec, scope)
        has_values = spec.option("keep_nesting") and model.origin.nested is not None
        return write(_bound_for(target, model if has_values else _with_tensors(model)), spec, options)


def _with_tensors(model: Model) -> Model:
    refuse_broken(model)
    if not model and (model.origin.notes or model.origin.metadata_in_tree):
        reason = f" after leaving out {'; '.join(model.origin.notes)}" if model.origin.notes else ""
        raise ArgumentError(f"{model.where}there is no tensor to write{reason}")
    return model


def _finished_earlier(spec: JobSpec, output: Place) -> Conversion | None:
    """A conversion in place on an object store may have been interrupted, with no source left to run from."""
    if isinstance(output, Path):
        return None
    from tensorsmith.output.recovery import finished_in_place
    from tensorsmith.storage.remote.path import RemotePath

    assert isinstance(output, RemotePath)
    files = finished_in_place(spec, output)
    if files is None:
        return None
    warning = f"finished an interrupted run of this conversion of {output}, and did no more"
    warnings.warn(warning, stacklevel=5)
    with Scope() as scope:
        written = opened(JobSpec.of([output.again()], {"variant": spec.option("variant")}), scope)
        return Conversion(files, tuple(written), (), warnings=(warning,))
