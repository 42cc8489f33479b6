"""Comparing two checkpoints by their values, whatever their formats, dtypes and layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorsmith.base.scope import Scope
from tensorsmith.base.units import MIB, batches
from tensorsmith.commands.diff.hints import Explainer, rounded_sides, rounding_hint
from tensorsmith.commands.diff.report import Diff, TensorDiff
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.unlisted import with_unlisted
from tensorsmith.jobs.keywords import checking_keywords
from tensorsmith.jobs.opening import as_checkpoint, decoded, file_versions, read_unchecked, refuse_unreadable
from tensorsmith.publishing.document import Document
from tensorsmith.storage.places import PathLike, as_place, portable
from tensorsmith.streaming.comparison import EXACT, Difference, Tolerance, compare_chunks, require_decodable
from tensorsmith.streaming.executor import Executor, Progress
from tensorsmith.streaming.reading import chunk_of
from tensorsmith.transforms import tensors as transforms
from tensorsmith.transforms.select import Patterns, as_list, filtered, require_matches, subtree
from tensorsmith.transforms.tensors import Permutations, Renames

if TYPE_CHECKING:
    from tensorsmith.jobs.cluster import Scheduler

Side: TypeAlias = "PathLike | Mapping[str, object]"
Measured: TypeAlias = tuple[Difference, str | None]

_TASK_BYTES = 256 * MIB  # on a cluster


class _Choice(NamedTuple):
    """One side, with all that is to be done to it."""

    side: Side
    root: str | None
    include: list[str]
    exclude: list[str]
    rename: list[tuple[str, str]]
    permute: Permutations


def _opened(choices: Sequence[_Choice], include: list[str], dequantize: bool, scope: Scope) -> list[Checkpoint]:
    """`include` is shared. If it matches on one side only, that is a difference to report and not a mistake."""
    wholes = [as_checkpoint(side) if isinstance(side, Mapping) else read_unchecked(side, scope) for side, *_ in choices]
    trees = [
        subtree(decoded(whole, dequantize=dequantize), choice.root)
        for whole, choice in zip(with_unlisted(wholes), choices, strict=True)
    ]
    require_matches([name for tree in trees for name in tree], "--include", include)
    sides = []
    for tree, choice in zip(trees, choices, strict=True):
        require_matches(tree, "--include", choice.include, tree.where)
        renamed = transforms.rename(filtered(tree, include + choice.include, choice.exclude), choice.rename)
        sides.append(transforms.permute(renamed, choice.permute))
    return sides


def _measure_group(
    tolerance: Tolerance, threads: int | None, sides: list[Checkpoint], names: list[str]
) -> list[Measured]:
    return _measure([(sides[0][name], sides[1][name]) for name in names], tolerance, Executor(threads))


def _is_rounding(original: memoryview, dtype: DType, rounded: memoryview, rounded_dtype: DType) -> bool:
    if not kernels.can_encode(rounded_dtype):
        return False
    with Scratch(len(rounded)) as expected:
        for saturate in (True, False):  # tools differ on what overflows
            kernels.cast(original, dtype, expected, rounded_dtype, saturate=saturate)
            if kernels.same_bytes(expected, rounded):
                return True
            if not compare_chunks(expected, rounded_dtype, rounded, rounded_dtype, 0, EXACT).mismatches:
                return True  # the same but for the bits of a NaN or the sign of a zero
    return False


def _measure(pairs: Sequence[tuple[Tensor, Tensor]], tolerance: Tolerance, executor: Executor) -> list[Measured]:
    """Each pair's difference, and a hint if one is the other's cast.

    A cast is the commonest difference and touches every tensor, so it is confirmed in the same pass.
    """
    candidates = [rounded_sides(a.dtype, b.dtype) for a, b in pairs]
    refuted: set[tuple[int, str]] = set()

    def work(number: int, start: int, stop: int) -> Difference:
        a, b = pairs[number]
        with chunk_of(a, start, stop) as left, chunk_of(b, start, stop) as right:
            for side in candidates[number]:
                chunks = (right, b.dtype, left, a.dtype) if side == "A" else (left, a.dtype, right, b.dtype)
                if (number, side) not in refuted and not _is_rounding(*chunks):
                    refuted.add((number, side))
            return compare_chunks(left, a.dtype, right, b.dtype, start, tolerance)

    def hint(number: int) -> str | None:
        confirmed = (side for side in candidates[number] if (number, side) not in refuted)
        return next((rounding_hint(side, pairs[number]["AB".index(side)].dtype) for side in confirmed), None)

    differences = executor.run(pairs, work, Difference.then)
    return [(found or Difference(), hint(number)) for number, found in enumerate(differences)]


def _compare(
    a: Checkpoint,
    b: Checkpoint,
    tolerance: Tolerance,
    threads: int | None,
    measure: Callable[[list[str]], list[Measured]],
) -> Diff:
    for checkpoint in (a, b):
        refuse_unreadable(checkpoint)
        for tensor in checkpoint.values():
            require_decodable(tensor)
    shared = [name for name in a if name in b]
    alike = [name for name in shared if a[name].shape == b[name].shape]
    measured = dict(zip(alike, measure(alike), strict=True))
    explainer, entries = Explainer(tolerance, Executor(threads)), []
    for name in shared:
        found, hint = measured.get(name, (None, None))
        entry = TensorDiff.of(name, a[name], b[name], found)
        if entry.differs and not hint:
            hint = explainer.about_pair(a[name], b[name], entry)
        entries.append(entry if entry.status == "equal" else entry._replace(hint=hint))
    only_a, only_b = ([name for name in one if name not in other] for one, other in ((a, b), (b, a)))
    metadata = {key: (a.metadata.get(key), b.metadata.get(key)) for key in a.metadata | b.metadata}
    return Diff(
        str(a.origin.folder or a.origin.path or "A"),
        str(b.origin.folder or b.origin.path or "B"),
        tolerance.rtol,
        tolerance.atol,
        tuple(entries),
        tuple(only_a),
        tuple(only_b),
        {key: values for key, values in metadata.items() if values[0] != values[1]},
        tuple(explainer.about_names(a, b)),
        tuple(f"{side}: {note}" for side, checkpoint in (("A", a), ("B", b)) for note in checkpoint.origin.notes),
    )


@checking_keywords()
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
    dequantize: bool = False,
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
    exclude, rename = as_list(exclude), transforms.as_rules(rename)
    choices = [
        _Choice(
            side if isinstance(side, Mapping) else as_place(side),
            own_root or root,
            as_list(included),
            exclude + as_list(excluded),
            rename + transforms.as_rules(renames),
            list(axes) if isinstance(axes, Iterator) else axes,
        )
        for side, own_root, included, excluded, renames, axes in (
            (a, root_a, include_a, exclude_a, rename_a, permute_a),
            (b, root_b, include_b, exclude_b, rename_b, permute_b),
        )
    ]
    include = as_list(include)

    def measure(names: list[str]) -> list[Measured]:
        if scheduler is None:
            return _measure([(left[name], right[name]) for name in names], tolerance, executor)
        from tensorsmith.jobs.cluster import distribute

        sent = []
        for choice in choices:
            if isinstance(choice.side, Mapping):
                raise ArgumentError("on a cluster both sides must be paths, which the workers can open")
            sent.append(choice._replace(side=portable(choice.side)))
        sizes = {name: left[name].nbytes for name in names}
        executor.expect(sum(sizes.values()))
        recipe, work = partial(_opened, sent, include, dequantize), partial(_measure_group, tolerance, threads)
        groups = list(batches(sizes, _TASK_BYTES))
        results = distribute(
            scheduler,
            recipe,
            file_versions(scope),
            work,
            groups,
            lambda group: executor.advance(sum(sizes[name] for name in group)),
        )
        return [each for result in results for each in result]

    with Scope() as scope:
        left, right = _opened(choices, include, dequantize, scope)
        if not left and not right and any(choice.exclude for choice in choices):
            raise ArgumentError("there is no tensor to compare: all of them are excluded")
        if not left and not right and any(side.origin.metadata_in_tree and side.metadata for side in (left, right)):
            raise ArgumentError(
                "there is no tensor to compare, only plain values such as lists of numbers, which don't count. "
                "Save those as NumPy arrays."
            )
        report = _compare(left, right, tolerance, threads, measure)
    if page:
        from tensorsmith.commands.diff.page import render

        page.publish(render(report).encode())
    return report
