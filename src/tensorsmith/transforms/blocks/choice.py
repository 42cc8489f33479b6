"""Choosing each tensor's type from --quantize and --tensor-type."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from tensorsmith.base.layout import Shape
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.gguf import llama_cpp
from tensorsmith.models.model import Model
from tensorsmith.transforms.blocks.matrices import is_quantized_by_mixes, types_in_mix
from tensorsmith.transforms.blocks.mixes import FALLBACKS, Mix
from tensorsmith.transforms.cast import stays_quantized
from tensorsmith.transforms.patterns import matcher, no_match

_LLAMA_CPPS_WORDS = re.compile("attn_|ffn_|blk|token_embd")


class Choice:
    """Overrides are added first, and stand. A tensor that gets no type is left to --dtype."""

    def __init__(self, model: Model, is_kept: Callable[[str], bool], dtype: DType | None) -> None:
        self.types: dict[str, DType] = {}
        self.warnings: list[str] = []
        self._model, self._is_kept, self._dtype = model, is_kept, dtype
        self._is_for_llama_cpp = llama_cpp.is_model(model)
        self._overridden: set[str] = set()
        self._spared: dict[tuple[str, str], list[str]] = defaultdict(list)  # by what they lose, and why

    @property
    def notes(self) -> list[str]:
        return [f"{what} {some_of(names)}, {why}" for (what, why), names in self._spared.items()]

    def add_overrides(self, rules: Sequence[tuple[str, str]], *, is_in_mix: bool) -> None:
        for glob, type_name in rules:
            matching = list(filter(matcher(glob), self._model))
            if not matching:
                raise ArgumentError(_no_match(self._model, glob))
            if self._overridden.issuperset(matching):
                self.warnings.append(
                    f"--tensor-type {glob!r} changes nothing, since the first glob that matches a tensor decides. "
                    f"Put it before the wider one."
                )
            asked = DTYPES[type_name]
            for name in self._undecided(matching):
                required = self._required_in_mix(name, asked) if is_in_mix else self._required(name)
                self._override(name, asked, required)
            self._overridden.update(matching)

    def add_mix(self, mix: Mix, *, has_imatrix: bool) -> None:
        types = types_in_mix(self._model, mix, self._overridden, has_imatrix=has_imatrix)
        for name in self._undecided(list(types)):
            self.types[name] = self._fitting(name, DTYPES[types[name]])

    def add_uniform(self, blocks: DType) -> None:
        """For the matrices whose rows are whole blocks."""
        names = list(self._undecided(list(self._model)))
        dtypes = {name: self._model[name].dtype for name in names}
        if others := [name for name, dtype in dtypes.items() if dtype.kind == "quantized" and dtype != blocks]:
            raise ArgumentError(
                f"{some_of(others)}: quantised already. Add --dequantize to redo that, or --keep-dtype."
            )
        for name in names:
            if dtypes[name] == blocks:
                continue
            shape, required = self._stored_shape(name), self._required(name)
            fits = len(shape) > 1 and shape[-1] % blocks.block_size == 0
            if required is None and fits:
                self.types[name] = blocks
            elif required is not None and self._dtype is None:  # or else the cast sees to it
                self._spare(name, required, "the cast of", blocks if fits else dtypes[name])

    def _undecided(self, names: Sequence[str]) -> Iterator[str]:
        """Those whose type may still be chosen."""
        for name in names:
            tensor = self._model[name]
            has_reals = tensor.is_floating_point or tensor.dtype.kind == "quantized"
            is_settled = name in self._overridden or self._is_kept(name)
            if has_reals and not is_settled and not stays_quantized(tensor, self._dtype):
                yield name

    def _stored_shape(self, name: str) -> Shape:
        shape = self._model[name].shape
        return self._model.origin.stored_shapes.get(shape, shape)

    def _required(self, name: str) -> DType | None:
        return llama_cpp.required_dtype(name, self._model[name]) if self._is_for_llama_cpp else None

    def _required_in_mix(self, name: str, asked: DType) -> DType | None:
        """What llama-quantize passes over stays as it is, though widening it does no harm."""
        tensor = self._model[name]
        return None if is_quantized_by_mixes(name, tensor) or asked.name == "float32" else tensor.dtype

    def _override(self, name: str, asked: DType, required: DType | None) -> None:
        if required is not None:
            self._spare(name, required, "--tensor-type for", asked)
        elif asked.block_size > 1 and len(self._stored_shape(name)) < 2:
            self.types[name] = self._dtype or self._model[name].dtype
            self._spared["--tensor-type for", "since only matrices are quantised"].append(name)
        else:
            self.types[name] = self._fitting(name, asked)

    def _spare(self, name: str, required: DType, what: str, asked: DType) -> None:
        self.types[name] = required
        if required != asked:
            self._spared[what, f"kept in {required} for llama.cpp"].append(name)

    def _fitting(self, name: str, asked: DType) -> DType:
        """Rows must be whole blocks."""
        width = (self._stored_shape(name) or (1,))[-1]
        if width % asked.block_size == 0:
            return asked
        smaller = DTYPES[FALLBACKS.get(asked.name, asked.name)]
        if width % smaller.block_size == 0:
            why = "whose rows are no multiple of 256, and get blocks of 32 instead"
            self._spared["the blocks of 256 for", why].append(name)
            return smaller
        plain = self._dtype or DTYPES["float16"]
        self._spared["the quantising of", f"whose rows are no multiple of 32, and are in {plain}"].append(name)
        return plain


def _no_match(model: Model, glob: str) -> str:
    """llama-quantize's option of this name takes a regular expression, and looks for it anywhere in a name."""
    message = no_match(model, "--tensor-type", glob, model.where)
    if any(map(matcher(f"*{glob}*"), model)):
        return f"{message} A glob must match the whole name."
    with suppress(re.error):
        if any(map(re.compile(glob).search, model)):
            return (
                f"{model.where}--tensor-type takes globs, and {glob!r} is a regular expression. "
                f"Write it like 'blk.[0-3].ffn_down.*', and repeat the option for each alternative."
            )
    if llama_cpp.has_own_names(model):
        return f"{message} Globs are for the output's names, which are llama.cpp's, as in '*.attn_v.weight'."
    if _LLAMA_CPPS_WORDS.search(glob):
        return f"{message} For llama.cpp's names, add --target llama.cpp."
    return message
