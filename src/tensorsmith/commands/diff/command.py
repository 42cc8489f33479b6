"""Comparing two checkpoints by their values, whatever their formats, dtypes and layouts."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from tensorsmith.base.passes import Progress
from tensorsmith.base.scope import Scope
from tensorsmith.base.units import MIB, batches
from tensorsmith.commands.diff.hints import Explainer, about_runtimes, about_schemes
from tensorsmith.commands.diff.measuring import Measured, measure
from tensorsmith.commands.diff.report import Diff, TensorDiff
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.opening import as_model, file_versions, opened_together
from tensorsmith.jobs.options import Scheduler
from tensorsmith.jobs.spec import JobSpec, frozen
from tensorsmith.jobs.values import Patterns, Permutations, Renames
from tensorsmith.models.model import Model
from tensorsmith.publishing.document import Document
from tensorsmith.storage.places import PathLike
from tensorsmith.streaming.comparison import Tolerance, require_decodable
from tensorsmith.streaming.executor import Executor
from tensorsmith.transforms.checks import refuse_unreadable

Side: TypeAlias = "PathLike | Mapping[str, object]"
Pair: TypeAlias = tuple[Tensor, Tensor]
Measure: TypeAlias = Callable[[Sequence[Pair]], list[Measured]]

_TASK_BYTES = 256 * MIB  # on a cluster
_PAIRS_AT_ONCE = 4096


class _Pairs:
    """The tensors that both sides have, in A's order. Two columns take a quarter of the memory of tuples."""

    def __init__(self, a: Model, b: Model) -> None:
        self._left = deque(tensor for name, tensor in a.items() if name in b)
        self._right = deque(b[name] for name in a if name in b)
        for left, right in self:  # equal already. Sharing them frees megabytes, which the report then takes
            right.name = left.name

    def __iter__(self) -> Iterator[Pair]:
        return zip(self._left, self._right, strict=True)

    def take(self, most: int) -> list[Pair]:
        return [(self._left.popleft(), self._right.popleft()) for _ in range(min(most, len(self._left)))]


def _spec(side: Side, shared: Mapping[str, Any], **own: object) -> JobSpec:
    """A side's own root replaces the shared one, and its patterns and rules come after the shared ones."""
    options = dict(shared)
    for name, value in frozen(**own).items():
        if isinstance(value, tuple):
            options[name] = options.get(name, ()) + value
        elif value:
            options[name] = value
    return JobSpec.of([as_model(side) if isinstance(side, Mapping) else side], options)


def _refuse_empty(a: Model, b: Model, specs: Sequence[JobSpec]) -> None:
    if a or b:
        return
    if any(spec.option("exclude") for spec in specs):
        raise ArgumentError("there is no tensor to compare: all of them are excluded")
    if any(side.origin.metadata_in_tree and side.metadata for side in (a, b)):
        raise ArgumentError(
            "there is no tensor to compare, only plain values such as lists of numbers, which don't count. "
            "Save those as NumPy arrays."
        )


def _paired(specs: Sequence[JobSpec], scope: Scope, tolerance: Tolerance, explainer: Explainer) -> tuple[Diff, _Pairs]:
    """All of the report but its tensors, and the tensors that both sides have."""
    a, b = opened_together(specs, scope)
    _refuse_empty(a, b, specs)
    for side in (a, b):
        refuse_unreadable(side)
        for tensor in side.values():
            require_decodable(tensor)
    metadata = {key: (a.metadata.get(key), b.metadata.get(key)) for key in a.metadata | b.metadata}
    outline = Diff(
        a=str(a.origin.folder or a.origin.path or "A"),
        b=str(b.origin.folder or b.origin.path or "B"),
        rtol=tolerance.rtol,
        atol=tolerance.atol,
        tensors=(),
        only_in_a=tuple(name for name in a if name not in b),
        only_in_b=tuple(name for name in b if name not in a),
        metadata={key: values for key, values in metadata.items() if values[0] != values[1]},
        hints=(*about_schemes(a, b), *(about_runtimes(a, b) or explainer.about_names(a, b))),
        left_out=tuple(f"{label}: {note}" for label, side in (("A", a), ("B", b)) for note in side.origin.notes),
    )
    return outline, _Pairs(a, b)


def _entries(pairs: _Pairs, measured: Measure, explainer: Explainer) -> Iterator[TensorDiff]:
    """Empties `pairs` as it goes, so that the report grows into the memory that the indexes leave."""
    while batch := pairs.take(_PAIRS_AT_ONCE):
        results = iter(measured([(a, b) for a, b in batch if a.shape == b.shape]))
        for a, b in batch:
            found, hint = next(results) if a.shape == b.shape else (None, None)
            entry = TensorDiff.of(str(a.name), a, b, found)
            if entry.differs and not hint:
                hint = explainer.about_pair(a, b, entry)
            yield entry if entry.status == "equal" else entry._replace(hint=hint)


def _measure_named(tolerance: Tolerance, threads: int | None, sides: list[Model], names: list[str]) -> list[Measured]:
    return measure([(sides[0][name], sides[1][name]) for name in names], tolerance, Executor(threads))


def _measured_on(
    scheduler: Scheduler,
    specs: Sequence[JobSpec],
    scope: Scope,
    pairs: Iterable[Pair],
    tolerance: Tolerance,
    threads: int | None,
    executor: Executor,
) -> Measure:
    """Has a cluster measure all the pairs now, and gives a function that looks up its results."""
    from tensorsmith.jobs.cluster import distribute

    sizes = {str(a.name): a.nbytes for a, b in pairs if a.shape == b.shape}

    def count(names: list[str]) -> None:
        executor.advance(sum(sizes[name] for name in names))

    work, groups = partial(_measure_named, tolerance, threads), list(batches(sizes.items(), _TASK_BYTES))
    results = distribute(scheduler, specs, file_versions(scope), work, groups, count)
    by_name = dict(zip(sizes, chain.from_iterable(results), strict=True))
    return lambda some: [by_name[str(a.name)] for a, _ in some]


@taking()
def diff(
    a: Side,
    b: Side,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    root: str | None = None,
    root_a: str | None = None,
    root_b: str | None = None,
    include: Patterns = (),
    include_a: Patterns = (),
    include_b: Patterns = (),
    exclude: Patterns = (),
    exclude_a: Patterns = (),
    exclude_b: Patterns = (),
    rename: Renames = (),
    rename_a: Renames = (),
    rename_b: Renames = (),
    permute_a: Permutations = (),
    permute_b: Permutations = (),
    variant: str | None = None,
    dequantize: bool = False,
    target: str | None = None,
    scheduler: Scheduler | None = None,
    html: PathLike | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Compare two paths, checkpoints or mappings of arrays. Elements match if |a - b| <= atol + rtol * |b|.

    A side's own root replaces the shared one, and its patterns and renames add to the shared ones.
    `html` is a page to write, which replaces an existing file only with `force`.
    """
    tolerance, executor = Tolerance(rtol, atol), Executor(threads, progress)
    page = None if html is None else Document(html, force=force)
    shared = frozen(variant=variant, dequantize=dequantize, target=target)
    shared |= frozen(root=root, include=include, exclude=exclude, rename=rename)
    specs = [
        _spec(a, shared, root=root_a, include=include_a, exclude=exclude_a, rename=rename_a, permute=permute_a),
        _spec(b, shared, root=root_b, include=include_b, exclude=exclude_b, rename=rename_b, permute=permute_b),
    ]
    explainer = Explainer(tolerance, Executor(threads))
    with Scope() as scope:
        outline, pairs = _paired(specs, scope, tolerance, explainer)
        executor.expect(sum(left.nbytes for left, right in pairs if left.shape == right.shape))
        measured: Measure
        if scheduler is None:
            measured = partial(measure, tolerance=tolerance, executor=executor)
        else:
            measured = _measured_on(scheduler, specs, scope, pairs, tolerance, threads, executor)
        report = replace(outline, tensors=tuple(_entries(pairs, measured, explainer)))
    if page:
        from tensorsmith.commands.diff.page import render

        page.publish(render(report).encode())
    return report
