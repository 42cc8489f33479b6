"""Element types. Values are stored in whole blocks, so packed and quantised types are ordinary."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from tensorsmith.errors import ArgumentError, suggestion

if TYPE_CHECKING:
    import numpy

Kind = Literal["bool", "int", "uint", "float", "complex", "quantized", "opaque"]

# A DType, a name, a Python number type, or a dtype of NumPy or torch.
DTypeLike: TypeAlias = object


class DType:
    """An element type. It prints as its name, and equals its name."""

    # A frozen dataclass, by hand: importing that module would add a tenth to the time of listing a file.
    __slots__ = __match_args__ = ("name", "kind", "block_bytes", "block_size")

    name: str
    kind: Kind
    block_bytes: int
    block_size: int

    def __init__(self, name: str, kind: Kind, block_bytes: int, block_size: int = 1) -> None:
        for field, value in zip(self.__slots__, (name, kind, block_bytes, block_size), strict=True):
            object.__setattr__(self, field, value)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a dtype can't be changed")

    def __reduce__(self) -> tuple[Any, ...]:
        return DType, (self.name, self.kind, self.block_bytes, self.block_size)

    def __setstate__(self, state: list[Any]) -> None:
        """For the pickles of the first release."""
        DType.__init__(self, *state)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"dtype({self.name!r})"

    def __eq__(self, other: object) -> bool:
        return self is other or self.name == _spelling(other)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_floating_point(self) -> bool:
        return self.kind == "float"

    @property
    def itemsize(self) -> int | float:
        """Bytes an element. It is a fraction for a packed type."""
        return self.block_bytes if self.block_size == 1 else self.block_bytes / self.block_size

    @property
    def typestr(self) -> str:
        """The spelling of the array interface, which knows NumPy's own types and calls the rest void."""
        letter = self.kind[0] if self.name in _IN_NUMPY else "V"
        return f"{'|' if self.block_bytes == 1 else '<'}{letter}{self.block_bytes}"

    def nbytes(self, count: int) -> int:
        """The bytes that `count` elements take, which must be whole blocks."""
        return count // self.block_size * self.block_bytes

    def each_nbytes(self, counts: Iterable[int]) -> list[int]:
        size, width = self.block_size, self.block_bytes
        return [count // size * width for count in counts]

    def numpy(self) -> numpy.dtype[Any]:
        """The matching dtype of NumPy or ml_dtypes, where a 4-bit float takes a whole byte."""
        import numpy

        if self.name in _IN_NUMPY:
            return numpy.dtype(self.name)
        import ml_dtypes

        if not hasattr(ml_dtypes, self.name):
            raise ArgumentError(f"NumPy and ml_dtypes have no {self}. Cast the tensor with astype() first.")
        extended: numpy.dtype[Any] = numpy.dtype(getattr(ml_dtypes, self.name))
        return extended


_IN_NUMPY = {
    dtype.name: dtype
    for dtype in (
        DType("bool", "bool", 1),
        *(DType(f"int{8 * width}", "int", width) for width in (1, 2, 4, 8)),
        *(DType(f"uint{8 * width}", "uint", width) for width in (1, 2, 4, 8)),
        *(DType(f"float{8 * width}", "float", width) for width in (2, 4, 8)),
        *(DType(f"complex{8 * width}", "complex", width) for width in (8, 16)),
    )
}
NUMPY_DTYPES = tuple(_IN_NUMPY)
_GGUF_BLOCKS = {  # (elements, bytes)
    "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34),
    "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210),
    "q8_k": (256, 292), "iq1_s": (256, 50), "iq1_m": (256, 56), "iq2_xxs": (256, 66), "iq2_xs": (256, 74),
    "iq2_s": (256, 82), "iq3_xxs": (256, 98), "iq3_s": (256, 110), "iq4_nl": (32, 18), "iq4_xs": (256, 136),
    "tq1_0": (256, 54), "tq2_0": (256, 66), "mxfp4": (32, 17), "nvfp4": (64, 36), "q1_0": (128, 18),
}  # fmt: skip
DTYPES = _IN_NUMPY | {
    dtype.name: dtype
    for dtype in (
        DType("bfloat16", "float", 2),
        *(DType(f"float8_{bits}", "float", 1) for bits in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
        DType("float6_e2m3fn", "float", 3, block_size=4),
        DType("float6_e3m2fn", "float", 3, block_size=4),
        DType("float4_e2m1fn", "float", 1, block_size=2),
        DType("complex32", "complex", 4),
        *(DType(name, "quantized", nbytes, size) for name, (size, nbytes) in _GGUF_BLOCKS.items()),
    )
}

_ALIASES = {
    "half": "float16",
    "double": "float64",
    "long": "int64",
    "float8_e8m0": "float8_e8m0fnu",
    "float4": "float4_e2m1fn",
    "float4_e2m1fn_x2": "float4_e2m1fn",
}
_SHORT_FORM = re.compile(r"^(bf|fp|f|i|u|c)(?=\d)")
_LONG_FORMS = {"bf": "bfloat", "fp": "float", "f": "float", "i": "int", "u": "uint", "c": "complex"}
_SCHEME = r"u?int[2-6]|[2-8]_?bits?|nf4|gptq|awq|w\d+a\d+|i?q\d.*|float8_block"
_PYTHON_TYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


def _spelling(dtype: DTypeLike) -> str:
    if isinstance(dtype, type):
        return _PYTHON_TYPES.get(dtype, dtype.__name__)
    return str(getattr(dtype, "name", dtype))


def as_dtype(dtype: DTypeLike) -> DType:
    """The DType for a name such as `bfloat16`, `BF16` or `fp8_e5m2`, or for another library's dtype."""
    if isinstance(dtype, DType):
        return dtype
    spelling = _spelling(dtype)
    if spelling in DTYPES:
        return DTYPES[spelling]
    if (in_numpy := from_typestr(spelling)).kind != "opaque" and not spelling.startswith(">"):
        if spelling in ("f4", "f8", "i8", "u8"):
            raise ArgumentError(f"{spelling!r} is {in_numpy} to NumPy, but counts bits elsewhere. Spell the dtype out.")
        return in_numpy
    name = spelling.strip().lower().replace("-", "_").removeprefix("torch.")
    name = _SHORT_FORM.sub(lambda match: _LONG_FORMS[match[0]], name)
    name = _ALIASES.get(name, name)
    if name in DTYPES:
        return DTYPES[name]
    if len(candidates := [known for known in DTYPES if name and known.startswith(name)]) > 1:
        raise ArgumentError(f"the dtype {spelling!r} is ambiguous. Choose from {', '.join(candidates)}.")
    raise ArgumentError(f"there is no dtype {spelling!r}.{_advice_for(name)}")


def _advice_for(name: str) -> str:
    """A dtype of another width is no near miss, however alike the two are spelt."""
    if re.fullmatch(_SCHEME, name):
        return " To quantise a model, use --quantize, with w4a16, w8a8 or fp8, or for GGUF with a mix such as q4_k_m."
    bits = re.findall(r"\d+", name)[:1]
    same_width = [known for known in DTYPES if not bits or re.findall(r"\d+", known)[:1] == bits]
    return suggestion(name, same_width) or f" The dtypes are {', '.join(DTYPES)}."


def from_typestr(typestr: str) -> DType:
    """The DType for NumPy's `<f4` or `f4`, whatever its byte order. What isn't a number is opaque."""
    code = typestr.lstrip("<>|=")
    for dtype in _IN_NUMPY.values():
        if dtype.typestr[1:] == code:
            return dtype
    return opaque(code)


def opaque(name: str, itemsize: int = 0) -> DType:
    """The type of an entry that is listed but has no numbers that we can read."""
    return DType(name, "opaque", itemsize)
