"""Reading a YAML file, and checking the types of what it holds."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import yaml

from tensorsmith.base import limits
from tensorsmith.base.scope import Scope
from tensorsmith.base.units import KIB, format_size
from tensorsmith.errors import FormatError, suggestion
from tensorsmith.formats.base import Input
from tensorsmith.storage.places import Place

_MOST_BYTES = 256 * KIB  # PyYAML takes a second for this. The longest published recipes have a tenth of it


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """PyYAML would silently take the last of two values for one key."""
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            earlier = seen.setdefault(key.value, value) if key.tag.endswith(":str") else value
            if earlier is not value and not (isinstance(value, yaml.ScalarNode) and value.value == earlier.value):
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


class Node(NamedTuple):
    """A value, and where it is. A null is as good as absent."""

    value: Any
    file: str
    path: str
    budget: limits.Budget  # through aliases, a short file can hold a vast structure

    @classmethod
    def top(cls, value: object, file: object) -> Node:
        return cls(value, str(file), "", limits.Budget(limits.ENTRIES, file))

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{self.file}: {f'at {self.path}, ' if self.path else ''}{problem}")

    def unexpected(self, wanted: str) -> FormatError:
        found = "nothing" if self.value is None else reprlib.repr(self.value)
        return self.error(f"expected {wanted}, and found {found}")

    def _child(self, value: object, path: str) -> Node:
        self.budget.spend()
        return self._replace(value=value, path=path.removeprefix("."))

    def at(self, key: str) -> Node:
        return self._child(self.value.get(key), f"{self.path}.{key}")

    def entries(self, known: Collection[str] | None = None) -> dict[str, Node]:
        if not isinstance(self.value, Mapping):
            raise self.unexpected("keys with values")
        entries = {str(key): self.at(key) for key, value in self.value.items() if value is not None}
        for key in entries:
            if known is not None and key not in known:
                hint = suggestion(key, known) or f" Leave it out. The keys here are {', '.join(known)}."
                raise self.error(f"the key {key!r} is not supported.{hint}")
        return entries

    def elements(self) -> list[Node]:
        if not isinstance(self.value, list | tuple) or not self.value:
            raise self.unexpected("a list")
        return [self._child(value, f"{self.path}[{number}]") for number, value in enumerate(self.value)]

    def text(self) -> str:
        if not isinstance(self.value, str | int) or not str(self.value).strip():
            raise self.unexpected("text")
        return str(self.value).strip()

    def number(self) -> float:
        """To YAML 1.1, 1e-3 is text."""
        try:
            number = float(self.value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise self.unexpected("a number")
        return number

    def whole_number(self) -> int:
        if isinstance(self.value, bool) or self.number() < 0 or self.number() % 1:
            raise self.unexpected("a whole number from 0 up")
        return self.value if isinstance(self.value, int) else int(self.number())


def read_yaml(place: Place) -> Node:
    with Scope() as scope:
        file = Input(place, scope).storage
        if file.size > _MOST_BYTES:
            raise FormatError(
                f"{place}: a recipe has at most {format_size(_MOST_BYTES)}, and this has {format_size(file.size)}"
            )
        data = file.read(0, file.size)
    try:
        return Node.top(yaml.load(bytes(data), _Loader), place)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise FormatError(f"{place}: {line}{', '.join(filter(None, (error.context, error.problem)))}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FormatError(f"{place}: this is no YAML: {str(error).splitlines()[0]}") from None
