"""--imatrix: finding each matrix's importances, and refusing those that would spoil it."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from pathlib import PureWindowsPath

from tensorsmith.base.layout import Layout
from tensorsmith.core.checkpoint import scope_of
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.errors import ArgumentError, FormatError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.gguf import imatrix
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.model import Model
from tensorsmith.sources.prerequisite import holder
from tensorsmith.sources.view import View
from tensorsmith.storage.places import Place
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.statistics import summarize
from tensorsmith.transforms.blocks.matrices import is_embedding_or_output, kind_of


class Importance:
    def __init__(self, place: Place, model: Model, types: Mapping[str, DType]) -> None:
        """`types` has the tensors that are to be encoded in blocks."""
        self._place, self._model = place, model
        self._file = imatrix.read(Input(place, scope_of(model)))
        self._refuse_other_names()
        self._weighted = [name for name, dtype in types.items() if kernels.uses_importance(dtype)]
        found = ((name, self._columns(name)) for name in self._weighted)
        self.by_name = {name: columns for name, columns in found if columns is not None}
        self._refuse_damage()

    @property
    def warnings(self) -> list[str]:
        """llama-imatrix passes over the embedding and, unless told otherwise, the output."""
        if not self._weighted:
            return ["--imatrix changes nothing here, since q8_0 and tensors that are copied don't use it."]
        lacking = [name for name in self._weighted if name not in self.by_name and not is_embedding_or_output(name)]
        if not lacking:
            return []
        return [f"{self._place.name} has nothing for {some_of(lacking)}, so they are quantised without importances."]

    @property
    def metadata(self) -> dict[str, Value]:
        """llama-quantize's keys, unprefixed. It records whole paths, which would reveal the user's folders."""
        file = self._file
        entries = {"file": Value.of("string", self._place.name)}
        if file.dataset:
            entries["dataset"] = Value.of("string", PureWindowsPath(file.dataset).name)
        entries["entries_count"] = Value.of("uint32", len(file.entries))
        if 0 < file.chunk_count < 2**32:
            entries["chunks_count"] = Value.of("uint32", file.chunk_count)
        return entries

    def _refuse_other_names(self) -> None:
        if not any(name in self._model for name in self._file.entries):
            raise ArgumentError(
                f"{self._place}: this importance matrix is for {some_of(list(self._file.entries), 2)}, and the output "
                f"has {some_of(list(self._model), 2)}. Give this model's own, and for llama.cpp's names, "
                f"--target llama.cpp."
            )

    def _columns(self, name: str) -> View | None:
        """With a row for each expert, if there are any."""
        means, shape = self._file.entries.get(name), self._model[name].shape
        if means is None:
            return None
        wanted = (shape[-3], shape[-1]) if len(shape) == 3 else shape[-1:]
        if means.size == prod(wanted):
            return View(holder(means), Layout.row_major(wanted))  # since every chunk of the weight reads it
        if kind_of(name) == "embedding":  # as in llama-quantize, since older files have such entries
            return None
        raise ArgumentError(
            f"{self._place}: this importance matrix has {means.size:,} values for {name!r}, which needs "
            f"{prod(wanted):,}. It was made for another model, so give this one's."
        )

    def _refuse_damage(self) -> None:
        """Now, and not hours into the job."""
        summaries = summarize([self._file.entries[name] for name in self.by_name], Executor(1))
        for name, summary in zip(self.by_name, summaries, strict=True):
            if summary.nans or summary.infinities or summary.min < 0:
                raise FormatError(
                    f"{self._place}: the importances of {name!r} are not all finite and non-negative. "
                    f"Make the file again, from a model in bfloat16 or float32, which doesn't overflow."
                )
