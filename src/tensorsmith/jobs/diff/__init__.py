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
from tensorsmith.jobs import transforms
from tensorsmith.jobs.diff.hints import Explainer, rounding_hint, rounding_of
from tensorsmith.jobs.diff.report import Diff, TensorDiff
from tensorsmith.jobs.opening import PathLike, as_checkpoint, read_unchecked, refuse_unreadable
from tensorsmith.jobs.select import Patterns, as_list, filtered, require_matches, subtree
from tensorsmith.jobs.transforms import Renames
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
    rounded_sides = [rounding_of(a.dtype, b.dtype) for a, b in pairs]

    def work(number: int, start: int, stop: int) -> Difference:
        (a, b), side = pairs[number], rounded_sides[number]
        with chunk_of(a, start, stop) as left, chunk_of(b, start, stop) as right:
            chunks = (right, b.dtype, left, a.dtype) if side == "A" else (left, a.dtype, right, b.dtype)
            if side and not _is_rounding(*chunks):
                rounded_sides[number] = None
            return compare_chunks(left, a.dtype, right, b.dtype, start, tolerance)

    differences = executor.run(pairs, work, Difference.then)
    return [
        (found or Difference(), rounding_hint(side, (a if side == "A" else b).dtype) if side else None)
        for (a, b), found, side in zip(pairs, differences, rounded_sides, strict=True)
    ]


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
            hint = explainer.about_pair(a[name], b[name], entry.worst_index)
        entries.append(entry if entry.status == "equal" else entry._replace(hint=hint))
    only_a, only_b = ({name: one[name] for name in one if name not in other} for one, other in ((a, b), (b, a)))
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
        tuple(explainer.about_names(only_a, only_b)),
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
    with Scope() as scope:
        trees = [
            subtree(
                read_unchecked(side, scope) if isinstance(side, str | os.PathLike) else as_checkpoint(side), own or root
            )
            for side, own in ((a, root_a), (b, root_b))
        ]
        # A shared pattern that matches on one side only is a difference to report, not a mistake.
        require_matches([*trees[0], *trees[1]], "--include", include)
        sides = []
        for tree, own_include, own_exclude, own_rename in zip(
            trees, (as_list(include_a), as_list(include_b)), (exclude_a, exclude_b), (rename_a, rename_b), strict=True
        ):
            require_matches(tree, "--include", own_include, tree.where)
            chosen = filtered(tree, include + own_include, exclude + as_list(own_exclude))
            sides.append(transforms.rename(chosen, [*rename, *transforms.as_rules(own_rename)]))
        report = _compare(sides[0], sides[1], tolerance, executor)
    if page:
        from tensorsmith.jobs.diff.page import render

        page.publish(render(report).encode())
    return report
