"""Following a JobSpec as far as its model: read each source's index, and apply the steps. No tensor is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint, Origin, files_in
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import Input
from tensorsmith.jobs import steps
from tensorsmith.jobs.spec import JobSpec
from tensorsmith.models.model import Model
from tensorsmith.models.reading import read_model
from tensorsmith.transforms import targets
from tensorsmith.transforms.parts import mark_parts, with_parts_marked
from tensorsmith.transforms.patterns import Misses
from tensorsmith.transforms.union import union


def opened(spec: JobSpec, scope: Scope) -> Model:
    """Broken entries are listed, and not refused."""
    return opened_together([spec], scope)[0]


def opened_together(specs: Sequence[JobSpec], scope: Scope) -> list[Model]:
    """A model for each, such as the two sides of a comparison. A pattern need match in only one that has it."""
    sources = [_read(spec, scope) for spec in specs]
    if len(specs) > 1:
        from tensorsmith.formats.unlisted import with_unlisted

        sources = [[side] for side in with_unlisted([side for (side,) in sources])]
        specs = _with_common_target(specs, *(side for (side,) in sources))
    misses = Misses()
    for spec, models in zip(specs, sources, strict=True):
        for number in range(len(models)):
            models[number] = _prepared(models[number], number, spec)
            misses.add(models[number].misses.items())
    misses.refuse_errors()
    sides = [_joined(spec, models, misses) for spec, models in zip(specs, sources, strict=True)]
    return targets.spelled_alike(*sides) if len(sides) > 1 else sides


def _with_common_target(specs: Sequence[JobSpec], a: Model, b: Model) -> Sequence[JobSpec]:
    """A model and its GGUF file are paired by transformers' names, if the user has given no other way to pair them."""
    wants_weights = all(spec.option("dequantize") for spec in specs)
    has_rule = any(spec.option("target") or spec.option("rename") for spec in specs)
    if wants_weights and not has_rule and targets.are_for_different_runtimes(a, b):
        return [spec.with_options(target=targets.TRANSFORMERS) for spec in specs]
    return specs


def _read(spec: JobSpec, scope: Scope) -> list[Model]:
    variant = spec.option("variant")
    if not spec.is_portable:
        return [with_parts_marked(each) for each in spec.sources if isinstance(each, Model)]
    models = [read_model(Input(place, scope), variant, spec.option("root")) for place in spec.places]
    mark_parts(models)
    return models


def _prepared(model: Model, number: int, spec: JobSpec) -> Model:
    """The source with this number, after the steps that it takes alone."""
    if spec.recipe is None:
        return steps.apply(steps.SOURCE_STEPS, model, spec)
    adapters = tuple(place for source, place in spec.recipe.adapters if source == number)
    return steps.apply(steps.MERGE_SOURCE_STEPS, model, spec.with_options(lora=adapters))


def _combined(spec: JobSpec, models: list[Model]) -> Model:
    if spec.recipe is None:
        return union(models, last_wins=spec.option("last_wins"))
    from tensorsmith.transforms.merge.merging import merged

    return merged(models, spec.recipe, spec.option("overflow"))


def _joined(spec: JobSpec, models: list[Model], misses: Misses) -> Model:
    notes = misses.notes({key for model in models for key in model.misses})
    model = _combined(spec, models).derive(notes=notes)
    model.misses = {}  # they are settled, also for a later job that starts from this model
    return steps.apply(steps.MODEL_STEPS, model, spec)


def for_output(model: Model, spec: JobSpec) -> Model:
    return steps.apply(steps.OUTPUT_STEPS, model, spec)


def file_versions(owner: Checkpoint | Scope) -> list[tuple[int, str]]:
    return [(file.size, file.version) for file in files_in(owner)]


def as_model(tensors: Mapping[str, object]) -> Model:
    """From a checkpoint, or from a mapping of tensors or other libraries' arrays."""
    if isinstance(tensors, Checkpoint):
        return Model.of(tensors)
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"expected a mapping of names to tensors, not {type(tensors).__name__}")
    named = ((name, _named_tensor(name, value)) for name, value in tensors.items())
    return Model.of(Checkpoint(named, {}, Origin(), Scope()))


def _named_tensor(name: object, value: object) -> Tensor:
    from tensorsmith.exchange.intake import as_view

    if not isinstance(name, str):
        raise ArgumentError(f"a tensor's name must be text, not {name!r}")
    try:
        return as_tensor(as_view(value))
    except ArgumentError as error:
        raise ArgumentError(f"{name!r} is not a tensor: {error}") from error
