"""What a scheme's module is given, and what it gives back.

A module has `METHODS`, the values of a config's `quant_method` under which it may apply, and
`match(stem, leaf, tensor, context) -> Match | None`. That is asked about each tensor whose dtype may hold codes, and
goes by names, dtypes and shapes alone. `stem` is the tensor's name up to its last dot, and `leaf` the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeAlias

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.view import View

# Scales of a layer's inputs and outputs. They belong to its weight's scheme, and decoding drops them.
ACTIVATION_SCALES = (
    "input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point",
    "scale_input", "qscale_act", "input_scale_ub", "activation_scale",
)  # fmt: skip

ONE_SHARD = "If this is one shard, give the model's whole folder"


def _shape_of_codes(weight: Quantized) -> Shape:
    return weight.codes.shape


class Scheme(NamedTuple):
    """How one weight is stored. It names no weight, so that all which are alike share one."""

    label: str
    suffixes: tuple[str, ...]  # of the parts that it has or should have, after their stem. The codes come first
    decode: Callable[[Quantized], View] | None  # to float32. None if the parts mean nothing to a plain model
    settings: Any = None  # what the module's own functions need besides the parts. Hashable
    shape: Callable[[Quantized], Shape] = _shape_of_codes
    result: str = "weight"  # the suffix of the decoded weight


Match: TypeAlias = tuple[str, Scheme]  # with the stem


class Quantized(NamedTuple):
    """One weight and its parts, among a model's tensors."""

    scheme: Scheme
    stem: str
    tensors: Mapping[str, Tensor]

    @classmethod
    def around(cls, name: str, tensors: Mapping[str, Tensor]) -> Quantized | None:
        """The weight that a tensor is a part of."""
        part = tensors[name].source.part
        return part and cls(part.scheme, name.removesuffix(part.suffix), tensors)

    @property
    def name(self) -> str:
        """Once it is decoded."""
        return self.stem + self.scheme.result

    @property
    def names(self) -> list[str]:
        """Of all the parts that it had when it was found, or that its settings call for."""
        return [self.stem + suffix for suffix in self.scheme.suffixes]

    @property
    def codes(self) -> Tensor:
        return self.part(self.scheme.suffixes[0], "codes")

    def part(self, suffix: str, what: str = "scales") -> Tensor:
        tensor = self.tensors.get(self.stem + suffix)
        if tensor is None:
            raise ArgumentError(f"its {self.scheme.label} {what} are missing ({self.stem + suffix!r}). {ONE_SHARD}")
        if problem := tensor.source.problem:
            raise ArgumentError(f"its {what} {self.stem + suffix!r} can't be read: {problem}")
        return tensor

    def optional(self, suffix: str, what: str = "scales") -> Tensor | None:
        """None only if the weight never had it."""
        return self.part(suffix, what) if suffix in self.scheme.suffixes else None

    def misfit(self, *parts: View) -> ArgumentError:
        shapes = " and ".join(f"{part.dtype} {list(part.shape)}" for part in parts)
        return ArgumentError(f"its parts are {shapes}, which don't fit {self.scheme.label}")


def including(suffixes: tuple[str, ...], required: tuple[str, ...]) -> tuple[str, ...]:
    """Some parts are optional unless the settings call for them. Decoding without those would give wrong values."""
    return suffixes + tuple(suffix for suffix in required if suffix not in suffixes)


def _refuse(weight: Quantized) -> NoReturn:
    raise ArgumentError(weight.scheme.settings)


def undecodable(label: str, suffixes: tuple[str, ...], why: str = "") -> Scheme:
    """Its parts are kept from harm, and decoding is refused."""
    why = why or f"it is quantised with {label}, which tensorsmith doesn't decode"
    return Scheme(label, suffixes, _refuse, why, _refuse, suffixes[0])


class Context:
    """What is known about a model whose schemes are being found."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        settings: Mapping[str, Any],
        config: Mapping[str, Any],
        metadata: Mapping[str, str],
        foreign_classes: tuple[str, ...],
    ) -> None:
        self.tensors = tensors
        self.settings = settings  # the config's section on quantisation
        self.config = config
        self.metadata = metadata
        self.foreign_classes = foreign_classes
        self.method = method_of(settings)
        self.is_described_by_comfy = "_quantization_metadata" in metadata  # or else each layer has `comfy_quant`
        self._possible: dict[tuple[str, ...], list[str]] = {}
        self._derived: dict[Callable[[Context], Any], Any] = {}

    @cached_property
    def _leaves(self) -> set[str]:
        return {name.rpartition(".")[2] for name in self.tensors}

    def present(self, stem: str, suffixes: tuple[str, ...]) -> tuple[str, ...]:
        """Those of the suffixes that a tensor has after the stem."""
        possible = self._possible.get(suffixes)
        if possible is None:  # a model has few of the many that are asked about
            possible = self._possible[suffixes] = [each for each in suffixes if each.rpartition(".")[2] in self._leaves]
        found: tuple[str, ...] = ()
        for suffix in possible:
            if stem + suffix in self.tensors:
                found += (suffix,)
        return found

    def once(self, derive: Callable[[Context], Any]) -> Any:
        """A module's reading of the settings, which is the same for every weight."""
        if derive not in self._derived:
            self._derived[derive] = derive(self)
        return self._derived[derive]


def method_of(settings: Mapping[str, Any]) -> str | None:
    if method := settings.get("quant_method"):
        return str(method).lower()
    return "bitsandbytes" if "load_in_8bit" in settings else None
