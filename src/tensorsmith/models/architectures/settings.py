"""How a config's settings become llama.cpp's entries, and the other way round."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.models.architectures import keys
from tensorsmith.models.config import Section

_LARGEST = 2**31 - 1


def positive(value: Any, name: str, kind: type[int] | type[float] = float) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 < value <= (_LARGEST if kind is int else 1e38) or kind(value) != value:
        wanted = "a positive integer" if kind is int else "a positive number"
        raise FormatError(f"{name} must be {wanted} for llama.cpp, and is {json.dumps(value):.80}")
    return kind(value)


def different(key: str, value: object, runtime: str) -> ArgumentError:
    """`runtime` follows "llama.cpp"."""
    return ArgumentError(f"the config has {key}={json.dumps(value):.200}, and llama.cpp {runtime}")


@dataclass
class Translation:
    """One model, as both runtimes describe it. Each Setting fills in some of one side from the other."""

    config: Section = field(default_factory=dict)
    entries: dict[str, Any] = field(default_factory=dict)  # by their names in keys.py
    vectors: dict[str, list[float]] = field(default_factory=dict)  # the settings that llama.cpp keeps as tensors
    warnings: list[str] = field(default_factory=list)
    section: str = ""  # the start of the config's keys, as --config takes them

    def stated(self, key: str, kind: type[int] | type[float] = int) -> Any:
        return positive(self.config.get(key), f"the config's {key}", kind)

    def stated_or(self, key: str, default: int) -> int:
        """The default also stands in for null and 0."""
        return int(self.stated(key)) if self.config.get(key) else default

    def entry(self, key: str, kind: type[int] | type[float] = int, default: float | None = None) -> Any:
        """The default is the runtime's, and becomes the entry."""
        return positive(self.entries.setdefault(key, default), f"the metadata {key}", kind)


class Setting(Protocol):
    def to_gguf(self, model: Translation, /) -> None: ...

    def from_gguf(self, model: Translation, /) -> None: ...


class Number(NamedTuple):
    """One that both sides have."""

    key: str
    entry: str
    kind: type[int] | type[float] = int
    default: float | None = None  # of the runtime

    def to_gguf(self, model: Translation) -> None:
        model.entries[self.entry] = model.stated(self.key, self.kind)

    def from_gguf(self, model: Translation) -> None:
        model.config[self.key] = model.entry(self.entry, self.kind, self.default)


class IfSet(NamedTuple):
    """A number that may be null, which llama.cpp takes as an absent entry."""

    number: Number

    def to_gguf(self, model: Translation) -> None:
        if model.config.get(self.number.key) is not None:
            self.number.to_gguf(model)

    def from_gguf(self, model: Translation) -> None:
        model.config[self.number.key] = None
        if model.entries.get(self.number.entry):
            self.number.from_gguf(model)


class Fixed(NamedTuple):
    """One that llama.cpp has no entry for. The values all mean what it computes, and an absent key means the first."""

    key: str
    values: tuple[object, ...]

    def to_gguf(self, model: Translation) -> None:
        if (value := model.config.get(self.key, self.values[0])) not in self.values:
            raise different(self.key, value, f"computes only {json.dumps(self.values[0])} for this architecture")

    def from_gguf(self, model: Translation) -> None:
        model.config[self.key] = self.values[0]


class Causal(NamedTuple):
    is_causal: bool

    def to_gguf(self, model: Translation) -> None:
        if bool(value := model.config.get("is_causal", self.is_causal)) != self.is_causal:
            raise different("is_causal", value, "masks this architecture's attention the other way")
        if not self.is_causal:
            model.entries[keys.CAUSAL] = False

    def from_gguf(self, model: Translation) -> None:
        if model.entries.get(keys.CAUSAL, self.is_causal) != self.is_causal:
            raise ArgumentError(f"the metadata {keys.CAUSAL} asks for an attention that transformers' class lacks")
