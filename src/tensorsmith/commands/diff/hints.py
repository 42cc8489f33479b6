"""Explanations for differences. Each is tried on a few elements, and then confirmed on all of them."""

from __future__ import annotations

import math
import re
import shlex
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

from tensorsmith.base.layout import Shape
from tensorsmith.base.units import counted
from tensorsmith.commands.diff.report import TensorDiff
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.models.model import Model
from tensorsmith.sources.deferred import deferred_cast, widened
from tensorsmith.streaming.comparison import EXACT, Tolerance, compare, compare_range
from tensorsmith.streaming.executor import Executor
from tensorsmith.transforms import targets

_NARROW = [DTYPES[name] for name in ("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32")]
_SAMPLE_SIDE = 8
_MOST_PERMUTED_AXES = 4
_ROUNDING_ERROR = 0.1  # beyond this, as with a tensor that was zeroed, "rounded" would be true but misleading
_MOST_CANDIDATES = 32  # tried for each tensor that has no partner


def rounded_sides(a: DType, b: DType) -> list[str]:
    """The sides, "A" or "B", whose dtype the other could have been rounded to."""
    if a == b or not (a.is_floating_point and b.is_floating_point):
        return []
    return [side for side, one, other in (("B", b, a), ("A", a, b)) if one.itemsize <= other.itemsize]


def rounding_hint(side: str, dtype: DType) -> str:
    return f"{side} is {'B' if side == 'A' else 'A'} rounded to {dtype}"


def about_schemes(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> list[str]:
    """Codes can be compared as they are only with codes of the same kind."""
    schemes = [{part.scheme.label for tensor in side.values() if (part := tensor.source.part)} for side in (a, b)]
    if schemes[0] == schemes[1]:
        return []
    sides = [
        f"{side} is quantised ({', '.join(sorted(found))})" for side, found in zip("AB", schemes, strict=True) if found
    ]
    return [f"{' and '.join(sides)}. To compare the weights, and not their codes, add --dequantize"]


def about_runtimes(a: Model, b: Model) -> list[str]:
    if not targets.are_for_different_runtimes(a, b):
        return []
    return [f"{'A' if a.format == 'gguf' else 'B'} has llama.cpp's names. To pair them, add --target transformers"]


def _sample(tensor: Tensor, near: Shape | None = None) -> Tensor:
    """A small box on the last two axes."""
    extent = [min(n, _SAMPLE_SIDE if axis >= tensor.ndim - 2 else 1) for axis, n in enumerate(tensor.shape)]
    corner = [min(at, n - e) for at, n, e in zip(near or (0,) * tensor.ndim, tensor.shape, extent, strict=True)]
    return Tensor(widened(tensor).source, tensor.layout.box(corner, extent))


class Explainer:
    def __init__(self, tolerance: Tolerance, executor: Executor) -> None:
        self._tolerance = tolerance
        self._executor = executor

    def _holds(self, a: Tensor, b: Tensor, tolerance: Tolerance, near: Shape | None = None) -> bool:
        few_a, few_b = _sample(a, near), _sample(b, near)
        if compare_range(few_a, few_b, 0, few_a.size, tolerance).mismatches:
            return False
        return not compare([(a, b)], tolerance, self._executor)[0].mismatches

    def _rounds(self, a: Tensor, b: Tensor, side: str, dtype: DType, near: Shape | None = None) -> bool:
        original, rounded = (b, a) if side == "A" else (a, b)
        casts = (deferred_cast(original, dtype, overflow) for overflow in ("saturate", "ieee"))
        return dtype.block_size == 1 and any(self._holds(cast, rounded, EXACT, near) for cast in casts)

    def _alike(self, a: Tensor, b: Tensor, near: Shape | None = None) -> str | None:
        """None unless they match. Then a clause about the cast between them, which is empty if there is none."""
        if not a.size or a.shape != b.shape:
            return None
        if self._holds(a, b, self._tolerance, near):
            return ""
        for side in rounded_sides(a.dtype, b.dtype):
            dtype = a.dtype if side == "A" else b.dtype
            if self._rounds(a, b, side, dtype, near):
                return f", and {rounding_hint(side, dtype)}"
        return None

    def about_pair(self, a: Tensor, b: Tensor, found: TensorDiff) -> str | None:
        """For two tensors of one name that differ."""
        return next(self._explanations(widened(a), widened(b), found.worst_index, found.relative_rmse or 0), None)

    def _explanations(self, a: Tensor, b: Tensor, worst: Shape | None, relative_rmse: float) -> Iterator[str]:
        if a.ndim == b.ndim <= _MOST_PERMUTED_AXES:
            for order in list(permutations(range(a.ndim)))[1:]:
                if (clause := self._alike(a.transpose(order), b, worst)) is not None:
                    axes = "" if a.ndim == 2 else f" by {list(order)}"
                    yield f"B is A transposed{axes}{clause}"
        if a.shape == b.shape and a.is_floating_point and b.is_floating_point and relative_rmse < _ROUNDING_ERROR:
            # Stored wider than it was rounded, as after a round trip through bfloat16.
            for dtype in _NARROW:
                for side, rounded in (("B", b), ("A", a)):
                    if dtype.itemsize < rounded.itemsize and self._rounds(a, b, side, dtype, worst):
                        yield rounding_hint(side, dtype)
        elif a.shape != b.shape and a.ndim == b.ndim > 0 and a.shape[1:] == b.shape[1:]:
            rows = min(len(a), len(b))
            longer, shorter = ("A", "B") if len(a) > len(b) else ("B", "A")
            if (clause := self._alike(a[:rows], b[:rows])) is not None:
                yield f"{longer} is {shorter} with {counted(abs(len(a) - len(b)), 'row')} added at the end{clause}"
        if a.shape != b.shape and a.size == b.size and (clause := self._alike(a.reshape(b.shape), b)) is not None:
            yield f"B is A reshaped{clause}"

    def about_names(self, a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> list[str]:
        """For the tensors that are on one side only."""
        only_a = {name: a[name] for name in a if name not in b}
        only_b = {name: b[name] for name in b if name not in a}
        hints = []
        if (prefixes := _likeliest_prefixes(only_a, only_b)) and _mends(a, b, *prefixes):
            old, new = prefixes
            partners = {name: new + name.removeprefix(old) for name in only_a if name.startswith(old)}
            pairs = [(x, y) for x, y in partners.items() if y in only_b and a[x].shape == b[y].shape]
            matching = [(x, y) for x, y in pairs if self._alike(a[x], b[y]) is not None]
            for x, y in matching:
                del only_a[x], only_b[y]
            if matching or len(pairs) > 1:
                outcome = f"pairs {counted(len(pairs), 'tensor')}, {len(matching):,} with matching values"
                hints.append(f"{_prefix_hint(old, new)} {outcome}")
        return [*hints, *self._renamed(only_a, only_b)]

    def _renamed(self, only_a: Mapping[str, Tensor], only_b: Mapping[str, Tensor]) -> Iterator[str]:
        shapes = {tensor.shape for tensor in only_a.values()} & {tensor.shape for tensor in only_b.values()}
        candidates: dict[Shape, list[tuple[float, str]]] = {shape: [] for shape in shapes}
        for name, tensor in only_b.items():
            if tensor.shape in shapes and (mark := _fingerprint(tensor)) is not None:
                insort(candidates[tensor.shape], (mark, name))
        for name, tensor in only_a.items():
            if tensor.shape not in shapes or (mark := _fingerprint(tensor)) is None:
                continue
            others = candidates[tensor.shape]
            at = bisect_left(others, (mark, ""))
            nearby = others[max(0, at - _MOST_CANDIDATES) : at + _MOST_CANDIDATES]
            for _, other in sorted((abs(other[0] - mark), other) for other in nearby)[:_MOST_CANDIDATES]:
                if (clause := self._alike(tensor, only_b[other[1]])) is not None:
                    others.remove(other)
                    yield f"{name!r} in A is {other[1]!r} in B, renamed{clause}"
                    break


def _fingerprint(tensor: Tensor) -> float | None:
    """The sum of a few elements. None if they are all alike, since equal constants are no evidence."""
    few = deferred_cast(_sample(tensor), DTYPES["float32"], "saturate").reshape(-1).tolist() if tensor.size else []
    return sum(filter(math.isfinite, few)) if len(set(few)) > 1 or len(few) == 1 else None


def _renaming(in_a: str, in_b: str) -> tuple[str, str, str]:
    """(side, old prefix, new prefix). A prefix is removed, rather than added to the other side."""
    return ("a", in_a, in_b) if in_a and not in_b else ("b", in_b, in_a)


def _mends(a: Mapping[str, Tensor], b: Mapping[str, Tensor], in_a: str, in_b: str) -> bool:
    """Whether the rule, applied to its whole side, makes no clash and parts no names that are paired now."""
    side, old, new = _renaming(in_a, in_b)
    names, others = (a, b) if side == "a" else (b, a)
    moved = [name for name in names if name.startswith(old)]
    staying = names.keys() - moved
    return not any(name in others or new + name.removeprefix(old) in staying for name in moved)


def _splits(name: str) -> Sequence[tuple[str, str]]:
    """Each (prefix, rest) with a prefix of up to three whole parts."""
    ends = [0, *(match.end() for match in re.finditer(r"[./]", name))][:4]
    return [(name[:end], name[end:]) for end in ends]


def _likeliest_prefixes(only_a: Mapping[str, Tensor], only_b: Mapping[str, Tensor]) -> tuple[str, str] | None:
    """The prefixes in A and in B whose exchange pairs the most tensors of equal shape."""
    prefixes_in_b: dict[tuple[str, Shape], list[str]] = {}
    for name, tensor in only_b.items():
        for prefix, rest in _splits(name):
            prefixes_in_b.setdefault((rest, tensor.shape), []).append(prefix)
    votes = Counter(
        (prefix, other)
        for name, tensor in only_a.items()
        for prefix, rest in _splits(name)
        for other in prefixes_in_b.get((rest, tensor.shape), [])[:4]
    )
    # One pair is a coincidence unless a prefix was simply added.
    likely = [pair for pair, count in votes.items() if "" in pair or 2 * count > max(2, min(len(only_a), len(only_b)))]
    return max(likely, key=lambda pair: (votes[pair], -len("".join(pair))), default=None)


def _prefix_hint(in_a: str, in_b: str) -> str:
    side, old, new = _renaming(in_a, in_b)
    replacement = new.replace("\\", r"\\")
    rule = shlex.quote(f"^{re.escape(old)}={replacement}")
    instead = f" where A's have {new!r}" if new else ""
    return f"{side.upper()}'s names have the prefix {old!r}{instead}: --rename-{side} {rule}"
