"""The kinds of value that options take, and the one frozen form of each, however it was typed."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Number
from types import NoneType
from typing import Any, Literal, NamedTuple, TypeAlias

from tensorsmith.dtype import DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError
from tensorsmith.models.references import source_place
from tensorsmith.sources.cast import as_overflow
from tensorsmith.storage.places import PathLike, Place, as_place
from tensorsmith.transforms.targets import TARGETS

Patterns: TypeAlias = str | Iterable[str]
# Rules as "REGEX=NEW" or as (regex, new) pairs, or a mapping.
Renames: TypeAlias = str | Iterable[str | tuple[str, str]] | Mapping[str, str]
# Rules as "GLOB=1,0", or a mapping of globs to axes.
Permutations: TypeAlias = str | Iterable[str | tuple[str, str]] | Mapping[str, Sequence[int]]
# Rules as "GLOB=TYPE" or as (glob, type) pairs, or a mapping.
TensorTypes: TypeAlias = "str | Iterable[str | tuple[str, DTypeLike]] | Mapping[str, DTypeLike]"
OptionalPath: TypeAlias = "PathLike | None"
Paths: TypeAlias = "PathLike | Iterable[PathLike] | None"
Numbers: TypeAlias = float | str | Iterable[float | str] | None

_AXES = r"[\[(]?\s*-?\d+([,\s]+-?\d+)*[,\s]*[\])]?"
_PYTHON_WORDS = {"true": True, "false": False, "none": None}  # in any letter case


def _as_given(value: Any) -> Any:
    return value


class Kind(NamedTuple):
    default: object
    # On the command line. "pairs" are repeated KEY=VALUE, which become a mapping.
    form: Literal["flag", "value", "repeated", "pairs"]
    types: tuple[type, ...] = (object,)
    wanted: str = ""  # those types, in words
    freeze: Callable[[Any], Any] = _as_given
    from_text: Callable[[str], object] = str  # of one value on the command line
    choices: tuple[str, ...] | None = None


def _globs(patterns: Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def _places(paths: Paths) -> tuple[Place, ...]:
    if paths is None:
        return ()
    if isinstance(paths, Iterable) and not isinstance(paths, str):
        return tuple(map(source_place, paths))
    return (source_place(paths),)


def numbers(given: Numbers) -> tuple[float, ...]:
    """Text may have several, between commas or spaces."""
    if given is None:
        return ()
    if not isinstance(given, str) and isinstance(given, Iterable):
        return tuple(number for each in given for number in numbers(each))
    items = re.split(r"[,\s]+", given.strip("[](), ")) if isinstance(given, str) else [given]
    try:
        parsed = tuple(map(float, items))
    except (TypeError, ValueError):
        parsed = (math.nan,)
    if not all(map(math.isfinite, parsed)):
        raise ArgumentError(f"expected a number such as 0.5, or several between commas, not {given!r:.80}")
    return parsed


def _rules(rules: Renames) -> tuple[tuple[str, str], ...]:
    """Text is split at its last equals sign, since a look-ahead has one of its own."""
    if isinstance(rules, str):
        rules = [rules]
    parsed = []
    for rule in rules.items() if isinstance(rules, Mapping) else rules:
        if isinstance(rule, str):
            if "=" not in rule[1:]:
                raise ArgumentError(f"a rule has the form PATTERN=VALUE, and {rule!r} doesn't")
            rule = rule.rpartition("=")[::2]
        parsed.append((rule[0], rule[1]))
    return tuple(parsed)


def _axes(given: str | Sequence[int]) -> tuple[int, ...]:
    text = given if isinstance(given, str) else ",".join(map(str, given))
    if not re.fullmatch(_AXES, text.strip()):
        raise ArgumentError(f"a permutation is a list of axes such as 1,0, and {text!r} is not")
    return tuple(map(int, re.findall(r"-?\d+", text)))


def _permutations(rules: Any) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((glob, _axes(axes)) for glob, axes in _rules(rules))


def _scheme(name: str | None) -> str | None:
    """llm-compressor's names and llama-quantize's aliases work too."""
    if name is None:
        return None
    from tensorsmith.transforms.blocks.mixes import ALIASES

    name = name.strip().lower().replace("-", "_")
    return {"fp8_dynamic": "fp8", "nvfp4a16": "nvfp4", "mxfp4a16": "mxfp4", **ALIASES}.get(name, name)


def _tensor_type(given: DTypeLike) -> str:
    from tensorsmith.transforms.blocks.mixes import BLOCK_TYPES, MIXES

    with suppress(ArgumentError):
        if (name := as_dtype(given).name) in (*BLOCK_TYPES, "float32", "float16", "bfloat16"):
            return name
    mix = MIXES.get(str(given).lower())
    hint = f" That is a mix, whose usual type is {mix.usual_type}." if mix else ""
    raise ArgumentError(f"--tensor-type takes {', '.join(BLOCK_TYPES)}, f32, f16 or bf16, and not {given!r}.{hint}")


def _tensor_types(rules: Any) -> tuple[tuple[str, str], ...]:
    return tuple((glob, _tensor_type(dtype)) for glob, dtype in _rules(rules))


def _target(name: str | None) -> str | None:
    """However it is spelled, as in llama-cpp."""
    if name is None:
        return None
    letters = re.sub(r"[\W_]", "", name.lower())
    for target in TARGETS:
        if letters == target.replace(".", ""):
            return target
    raise ArgumentError(f"the target is {' or '.join(TARGETS)}, not {name!r}")


def _metadata(entries: Mapping[str, object] | None) -> tuple[tuple[str, object], ...]:
    """Numbers and arrays keep their types, which GGUF records."""
    if not entries:
        return ()
    from tensorsmith.core.metadata import plain

    def frozen(value: object) -> object:
        return value if isinstance(value, Number) or hasattr(value, "dtype") else plain(value)

    return tuple((str(key), frozen(value)) for key, value in entries.items())


def _config(entries: Mapping[str, object] | None) -> tuple[tuple[str, str], ...]:
    """Each value as JSON."""
    if not entries:
        return ()
    from tensorsmith.core.metadata import plain

    return tuple((str(key).strip(), json.dumps(plain(value))) for key, value in entries.items())


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        word = text.strip()
        is_template = word.startswith(("{%", "{{", "{#"))
        if word.startswith(("{", "[")) and not is_template:
            raise ArgumentError(
                f"--config was given {text!r:.80}, which is not JSON: {error}. Put double quotes around its strings, "
                f"and single quotes around the whole argument."
            ) from None
        if word == "none":  # a common setting in its own right, unlike Python's None
            return text
        return _PYTHON_WORDS.get(word.lower(), text)


FLAG = Kind(False, "flag", freeze=bool)
ANY = Kind(None, "value")
TEXT = Kind(None, "value", (str, NoneType), "text")
COUNT = Kind(None, "value", (Integral, NoneType), "an integer", from_text=int)
DTYPE = Kind(None, "value", freeze=lambda dtype: None if dtype is None else as_dtype(dtype))
SCHEME = TEXT._replace(freeze=_scheme)
TARGET = TEXT._replace(freeze=_target)
GLOBS = Kind((), "repeated", (Iterable,), "a glob or a list of globs", _globs)
PATH = Kind(None, "value", freeze=lambda path: None if path is None else as_place(path))
PATHS = Kind((), "repeated", freeze=_places)
NUMBERS = Kind((), "repeated", freeze=numbers)
RULES = Kind((), "repeated", (Iterable,), "a rule like 'PATTERN=VALUE', a list of them or a mapping", _rules)
PERMUTATIONS = RULES._replace(freeze=_permutations)
TENSOR_TYPES = RULES._replace(freeze=_tensor_types)
METADATA = Kind(None, "pairs", (Mapping, NoneType), "a mapping", _metadata)
CONFIG = METADATA._replace(freeze=_config, from_text=_json_or_text)
OVERFLOW = Kind("error", "value", freeze=as_overflow, from_text=str.lower, choices=("error", "saturate", "ieee"))
BYTE_ORDER = Kind("little", "value", (str,), "text", from_text=str.lower, choices=("little", "big"))
