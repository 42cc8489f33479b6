"""Comparing two checkpoints by their values, whatever their formats, dtypes and layouts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.comparison import EXACT, Difference, Tolerance, compare_chunks, require_decodable
from tensorsmith.core.executor import Executor, Progress
from tensorsmith.core.scope import Scope
from tensorsmith.core.tensor import Tensor, chunk_of
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import ArgumentError
from tensorsmith.jobs import transforms
from tensorsmith.jobs.diff.hints import Explainer, rounded_sides, rounding_hint
from tensorsmith.jobs.diff.report import Diff, TensorDiff
from tensorsmith.jobs.opening import PathLike, as_checkpoint, decoded, read_unchecked, refuse_unreadable
from tensorsmith.jobs.select import Patterns, as_list, filtered, require_matches, subtree
from tensorsmith.jobs.transforms import Permutations, Renames
from tensorsmith.jobs.writing import Document

Side: TypeAlias = PathLike | Mapping[str, object]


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


def _measure(
    pairs: Sequence[tuple[Tensor, Tensor]], tolerance: Tolerance, executor: Executor
) -> list[tuple[Difference, str | None]]:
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


def _compare(a: Checkpoint, b: Checkpoint, tolerance: Tolerance, executor: Executor) -> Diff:
    for checkpoint in (a, b):
        refuse_unreadable(checkpoint)
        for tensor in checkpoint.values():
            require_decodable(tensor)
    shared = [name for name in a if name in b]
    alike = [name for name in shared if a[name].shape == b[name].shape]
    measured = dict(zip(alike, _measure([(a[name], b[name]) for name in alike], tolerance, executor), strict=True))
    explainer, entries = Explainer(tolerance, Executor(executor.threads)), []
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
    include, exclude, rename = as_list(include), as_list(exclude), transforms.as_rules(rename)

    def tree(side: Side, own_root: str | None) -> Checkpoint:
        whole = read_unchecked(side, scope) if isinstance(side, str | os.PathLike) else as_checkpoint(side)
        return subtree(decoded(whole, dequantize=dequantize), own_root or root)

    def chosen(side: Checkpoint, included: Patterns, excluded: Patterns, renames: Renames) -> Checkpoint:
        require_matches(side, "--include", included := as_list(included), side.where)
        side = filtered(side, include + included, exclude + as_list(excluded))
        return transforms.rename(side, [*rename, *transforms.as_rules(renames)])

    with Scope() as scope:
        left, right = tree(a, root_a), tree(b, root_b)
        # A shared pattern that matches on one side only is a difference to report, not a mistake.
        require_matches([*left, *right], "--include", include)
        left = transforms.permute(chosen(left, include_a, exclude_a, rename_a), permute_a)
        right = transforms.permute(chosen(right, include_b, exclude_b, rename_b), permute_b)
        if not left and not right and (exclude or exclude_a or exclude_b):
            raise ArgumentError("there is no tensor to compare: all of them are excluded")
        report = _compare(left, right, tolerance, executor)
    if page:
        from tensorsmith.jobs.diff.page import render

        page.publish(render(report).encode())
    return report
