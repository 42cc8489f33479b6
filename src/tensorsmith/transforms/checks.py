"""Refusing a model whose selected tensors can't be read or written."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsmith.base import limits
from tensorsmith.core.checkpoint import Checkpoint, files_in
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, FormatError, some_of
from tensorsmith.models.model import Model
from tensorsmith.sources.source import Absent, Broken


def refuse_expansion(checkpoint: Checkpoint, tensors: Iterable[Tensor]) -> None:
    """Zero strides, sparsity and shared references let a tiny file describe more data than can ever be read."""
    if on_disk := sum(file.size for file in files_in(checkpoint)):
        limits.check_expansion(sum(tensor.nbytes for tensor in tensors), on_disk, checkpoint.origin.path)


def _refuse(checkpoint: Checkpoint, names: list[str]) -> None:
    if not names:
        return
    name, *others = names
    message = f"{checkpoint.where}{name!r} can't be read: {checkpoint[name].source.problem}."
    if others:
        message += f" Nor can {some_of(others)}."
    if remedy := getattr(checkpoint[name].source, "remedy", Absent.remedy):
        message += f" To go on without {'them' if others else 'it'}, use {remedy}."
    raise FormatError(message)


def refuse_broken(checkpoint: Checkpoint) -> None:
    """An entry that is sound but has no values, such as a meta tensor, can still be listed."""
    kinds = {type(tensor.source) for tensor in checkpoint.values()}  # a tenth of the time of asking each
    if any(issubclass(kind, Broken) for kind in kinds):
        _refuse(checkpoint, [name for name, tensor in checkpoint.items() if isinstance(tensor.source, Broken)])


def refuse_unreadable(checkpoint: Checkpoint) -> None:
    _refuse(checkpoint, [name for name, tensor in checkpoint.items() if tensor.source.problem])
    refuse_expansion(checkpoint, checkpoint.values())


def writable(model: Model) -> Model:
    refuse_unreadable(model)
    tagged = {name: tag for name, tensor in model.items() if (tag := tensor.source.tag)}
    for tag, kind, flag in (("sparse", "sparse", "--densify"), ("quantized", "quantised", "--dequantize")):
        if names := [name for name in tagged if tagged[name] == tag]:
            raise ArgumentError(
                f"{model.where}the output can't hold {kind} tensors as they are: {some_of(names)}. "
                f"Use {flag} to write their plain values."
            )
    return model
