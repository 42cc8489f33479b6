"""Holding a model's tensors to those that its architecture and sizes call for, in either direction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, FormatError, some_of
from tensorsmith.models.model import Model
from tensorsmith.transforms.checks import refuse_unreadable


@contextmanager
def naming(model: Model) -> Iterator[None]:
    """Starts a refusal with the model's path."""
    try:
        yield
    except (ArgumentError, FormatError) as error:
        place = model.origin.folder or model.origin.path
        if place is None or str(place) in str(error):
            raise
        raise type(error)(f"{place}: {str(error).removesuffix('.')}.") from None


class Stock:
    """The tensors that are yet to be placed."""

    def __init__(self, model: Model, tensors: Mapping[str, Tensor], architecture: str) -> None:
        self.tensors = dict(tensors)
        self._model, self._architecture = model, architecture
        self.missing: list[str] = []

    def take(self, name: str, shape: Shape) -> Tensor | None:
        tensor = self.tensors.pop(name, None)
        if tensor is None:
            self.missing.append(name)
        elif tensor.source.problem:
            refuse_unreadable(self._model.derive([(str(tensor.name), tensor)]))
        elif tensor.shape != shape or not tensor.is_floating_point:
            raise ArgumentError(
                f"{tensor.name!r} is {tensor.dtype} {list(tensor.shape)}, and the model's settings call for "
                f"floats of {list(shape)}"
            )
        return tensor

    def refuse_leftovers(self, advice: str = "") -> None:
        """Once all are taken."""
        if names := [str(tensor.name) for tensor in self.tensors.values()]:
            raise ArgumentError(f"{self._architecture} has no place for the model's {some_of(names)}. {advice}".strip())

    def refuse_gaps(self) -> None:
        if self.missing:
            raise ArgumentError(f"the model lacks {some_of(self.missing)}, which {self._architecture} needs")
