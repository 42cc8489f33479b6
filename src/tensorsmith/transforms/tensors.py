"""Functions from one checkpoint to another. None of them reads a tensor."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorsmith.base.units import counted
from tensorsmith.core.checkpoint import Checkpoint, tie_aliases
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType, DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError, BoundsError, some_of
from tensorsmith.sources.cast import Overflow, as_overflow
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.view import after_step, tie_key
from tensorsmith.transforms.select import Patterns, as_list, matcher, require_matches

# Rules as "REGEX=NEW" or as (regex, new) pairs, or a mapping.
Renames: TypeAlias = str | Iterable[str | tuple[str, str]] | Mapping[str, str]
# Rules as "GLOB=1,0", or a mapping of globs to axes.
Permutations: TypeAlias = str | Iterable[str | tuple[str, str]] | Mapping[str, Sequence[int]]


def as_rules(rules: Renames) -> list[tuple[str, str]]:
    """Text is split at its last equals sign, since a look-ahead has one of its own."""
    parsed = []
    for rule in [rules] if isinstance(rules, str) else rules.items() if isinstance(rules, Mapping) else rules:
        if isinstance(rule, str):
            if "=" not in rule[1:]:
                raise ArgumentError(f"a rule has the form PATTERN=VALUE, and {rule!r} doesn't")
            rule = rule.rpartition("=")[::2]
        parsed.append((rule[0], rule[1]))
    return parsed


def _substituted(names: list[str], rules: list[tuple[str, str]]) -> tuple[list[str], list[str]]:
    """The new names, and the rules that changed none."""
    idle = []
    for pattern, replacement in rules:
        try:
            expression = re.compile(pattern)
            old, names = names, [expression.sub(replacement, name) for name in names]
        except (re.error, IndexError) as error:
            raise ArgumentError(
                f"the rule '{pattern}={replacement}' is not valid: {error}. It takes a regular expression, not a glob."
            ) from None
        idle += [f"{pattern}={replacement}"] if names == old else []
    return names, idle


def idle_rules(names: list[str], rules: list[tuple[str, str]]) -> list[str]:
    return [f"the rule '{rule}', which renames nothing" for rule in _substituted(names, rules)[1]]


def rename(checkpoint: Checkpoint, rules: Renames) -> Checkpoint:
    """Apply each rule in turn, as `re.sub` does."""
    if not (parsed := as_rules(rules)):
        return checkpoint
    names, _ = _substituted(list(checkpoint), parsed)
    firsts: dict[str, str] = {}
    for old, new in zip(checkpoint, names, strict=True):
        if not new:
            raise ArgumentError(f"renaming leaves {old!r} without a name")
        if tie_key(checkpoint[first := firsts.setdefault(new, old)]) != tie_key(checkpoint[old]):
            raise ArgumentError(f"the new names clash: both {first!r} and {old!r} would become {new!r}")
    return checkpoint.derive(zip(names, checkpoint.values(), strict=True))


def _refuse_scaled(name: str, tensor: Tensor, action: str) -> None:
    if tensor.source.tag == "scaled":
        raise ArgumentError(
            f"{name!r} is {tensor.dtype} with separate scales, so {action} would give wrong weights. Add --dequantize."
        )


def permute(checkpoint: Checkpoint, rules: Permutations) -> Checkpoint:
    """Reorder the axes of the tensors that each glob matches, as `transpose` does."""
    if isinstance(rules, Mapping):
        rules = [(glob, axes if isinstance(axes, str) else ",".join(map(str, axes))) for glob, axes in rules.items()]
    for glob, text in as_rules(rules):
        require_matches(checkpoint, "--permute", glob, checkpoint.where)
        if not re.fullmatch(r"[\[(]?\s*-?\d+([,\s]+-?\d+)*[,\s]*[\])]?", text.strip()):
            raise ArgumentError(f"a permutation is a list of axes such as 1,0, and {text!r} is not")
        axes = [int(axis) for axis in re.findall(r"-?\d+", text)]
        matches, tensors = matcher(glob), dict(checkpoint.items())
        for name, tensor in checkpoint.items():
            if matches(name) and not tensor.source.problem:
                _refuse_scaled(name, tensor, "permuting it alone")
                try:
                    tensors[name] = after_step(tensor, f"permuted by {axes}", tensor.transpose(axes))
                except (ArgumentError, BoundsError) as error:
                    raise ArgumentError(f"can't permute {name!r}, of shape {list(tensor.shape)}: {error}") from None
        checkpoint = checkpoint.derive(tensors.items())
    return checkpoint


def merge(checkpoints: Sequence[Checkpoint], *, last_wins: bool) -> Checkpoint:
    """The first gives the order, the format and the model folder, and its metadata wins."""
    merged, *others = checkpoints
    for other in others:
        clashes = [name for name in other if name in merged]
        if clashes and not last_wins:
            raise ArgumentError(
                f"{other.where}the names clash: an earlier source also has {some_of(clashes)}. "
                f"Use --last-wins to take the later one."
            )
        for name in clashes:
            _refuse_scaled(name, merged[name], "replacing it")
        notes = [f"{counted(len(clashes), 'tensor')} that {other.origin.path} replaces"] if clashes else []
        if differing := [key for key, value in other.metadata.items() if merged.metadata.get(key, value) != value]:
            notes.append(f"other values of the metadata {some_of(differing)} in {other.origin.path}")
        added = {key: value for key, value in other.metadata.items() if key not in merged.metadata}
        tensors = dict(merged.items()) | dict(other.items())
        own_notes = [note for note in other.origin.notes if note not in merged.origin.notes]
        merged = merged.derive(tensors.items(), merged.metadata | added, notes=[*own_notes, *notes])
        merged.origin = replace(merged.origin, framework=merged.origin.framework or other.origin.framework)
    return merged


def cast(
    checkpoint: Checkpoint,
    dtype: DTypeLike | None,
    overflow: Overflow,
    keep: Patterns = (),
    quantize: str | None = None,
    required: Mapping[str, DType | None] | None = None,
) -> Checkpoint:
    """Quantise the floating-point matrices whose rows are whole blocks, and cast the other floats, but not `keep`.

    A tensor that has a `required` dtype is cast to that instead.
    """
    overflow, keep = as_overflow(overflow), as_list(keep)
    require_matches(checkpoint, "--keep-dtype", keep, checkpoint.where)
    if dtype is None and quantize is None:
        return checkpoint
    floats, blocks = (None if each is None else as_dtype(each) for each in (dtype, quantize))
    if floats and not floats.is_floating_point:
        raise ArgumentError(f"the dtype must be a floating-point one, not {floats}: this casts, and doesn't quantise")
    if blocks and blocks.name not in ("q8_0", "q4_0"):
        raise ArgumentError(f"tensorsmith quantises to q8_0 and q4_0 only, not to {blocks}")
    is_kept, tensors = matcher(keep), dict(checkpoint.items())
    others = [name for name, each in tensors.items() if each.dtype.kind == "quantized" and each.dtype != blocks]
    if blocks and (others := [name for name in others if not is_kept(name)]):
        raise ArgumentError(f"{some_of(others)}: quantised already. Add --dequantize to redo that, or --keep-dtype.")
    for name, tensor in checkpoint.items():
        shape = checkpoint.origin.stored_shapes.get(tensor.shape, tensor.shape)
        target = blocks if blocks and len(shape) > 1 and shape[-1] % blocks.block_size == 0 else floats
        if required:
            target = required.get(name) or target
        if target and tensor.is_floating_point and tensor.dtype.name != target.name and not (keep and is_kept(name)):
            _refuse_scaled(name, tensor, "a plain cast")
            tensors[name] = after_step(
                tensor, f"cast from {tensor.dtype.name}", deferred_cast(tensor, target, overflow)
            )
    return checkpoint.derive(tensors.items())


def dedupe(checkpoint: Checkpoint) -> Checkpoint:
    """Keep the first name of each tie. Metadata maps each other name to it, as safetensors' `save_model` does."""
    aliases = tie_aliases(checkpoint)
    tensors = ((name, tensor) for name, tensor in checkpoint.items() if name not in aliases)
    notes = [f"the tied {some_of(list(aliases))}, recorded in the metadata"] if aliases else []
    return checkpoint.derive(tensors, checkpoint.metadata | aliases, notes=notes)
