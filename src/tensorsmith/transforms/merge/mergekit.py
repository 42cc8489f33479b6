"""A Recipe from mergekit's YAML."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tensorsmith.dtype import as_dtype
from tensorsmith.errors import ArgumentError
from tensorsmith.storage.places import PathLike, Place, as_place, portable
from tensorsmith.transforms.merge.methods import METHODS, method_named
from tensorsmith.transforms.merge.recipe import Input, Recipe, Request, Setting, Settings, Slice
from tensorsmith.transforms.merge.yaml_file import Node, read_yaml

_STRUCTURES = ("models", "slices", "modules")
_KEYS = (
    "merge_method", *_STRUCTURES, "base_model", "parameters", "dtype", "out_dtype", "tokenizer", "tokenizer_source",
    "random_seed",
)  # fmt: skip
_HUB_NAME = r"(\w[\w.-]*)/\w[\w.-]*(@[\w./-]+)?"


class _Reference(NamedTuple):
    model: Place
    adapter: Place | None


def request_in(recipe: PathLike | Mapping[str, object]) -> Request:
    if isinstance(recipe, Mapping):
        return _Reader(Node.top(recipe, "the recipe"), Path()).request()
    place = as_place(recipe)
    return _Reader(read_yaml(place), place.parent if isinstance(place, Path) else Path()).request()


def _settings(owner: Node) -> Settings:
    parameters = owner.at("parameters")
    entries = {} if parameters.value is None else parameters.entries()
    return tuple(setting for name, node in entries.items() for setting in _settings_of(name, node))


def _gradient(node: Node) -> tuple[float, ...]:
    return tuple(each.number() for each in (node.elements() if isinstance(node.value, list | tuple) else [node]))


def _settings_of(name: str, node: Node) -> Iterator[Setting]:
    if not isinstance(node.value, list | tuple) or not isinstance(node.elements()[0].value, Mapping):
        yield Setting(name, _gradient(node))
        return
    for each in node.elements():
        filter = each.at("filter").text() if "filter" in each.entries(("filter", "value")) else "*"
        yield Setting(name, _gradient(each.at("value")), "" if filter == "*" else filter)


def _layers(node: Node) -> tuple[int, int] | None:
    if node.value is None:
        return None
    ends = [each.whole_number() for each in node.elements()]
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise node.unexpected("the first layer and the one after the last, such as [0, 32]")
    return ends[0], ends[1]


def _dtype(node: Node) -> str | None:
    if node.value is None:
        return None
    try:
        dtype = as_dtype(node.text())
    except ArgumentError as error:
        raise node.error(str(error)) from None
    if not dtype.is_floating_point or dtype.block_size > 1:
        raise node.unexpected("a floating-point dtype such as bfloat16")
    return dtype.name


def _structure(owner: Node, known: tuple[str, ...]) -> str:
    given = [key for key in known if owner.at(key).value is not None]
    if len(given) != 1:
        raise owner.error(f"expected exactly one of {', '.join(known)}, and found {' and '.join(given) or 'none'}")
    return given[0]


class _Reader:
    def __init__(self, top: Node, folder: Path) -> None:
        self._top, self._folder = top, folder
        self._keys = top.entries(_KEYS)
        self._method = method_named(top.at("merge_method").text())
        self._numbers: dict[_Reference, int] = {}  # by its absolute paths
        self._references: list[_Reference] = []

    def request(self) -> Request:
        top = self._top
        slices = tuple(self._slices(top, _settings(top)))
        base = self._base(top)
        dtype, seed = (
            _dtype(top.at("dtype")),
            top.at("random_seed").whole_number() if "random_seed" in self._keys else 0,
        )
        adapters = tuple((n, portable(each.adapter)) for n, each in enumerate(self._references) if each.adapter)
        template = base if base is not None else (slices[0].base or slices[0].inputs[0]).model
        recipe = Recipe(self._method, slices, template, self._tokenizer(), adapters, dtype, seed)
        return Request(recipe, [each.model for each in self._references], _dtype(top.at("out_dtype")) or dtype)

    # Models

    def _is_local(self, text: str) -> bool:
        return any(os.path.exists(folder / os.path.expanduser(text)) for folder in (Path(), self._folder))

    def _place(self, text: str) -> Place:
        """From the current folder, or else from the recipe's, or else on the Hub."""
        hub = re.fullmatch(_HUB_NAME, text)
        if hub and not self._is_local(text) and not self._is_local(hub[1]):
            return as_place(f"hf://{text}")
        place = as_place(text)
        is_beside = isinstance(place, Path) and not os.path.exists(place) and self._is_local(text)
        return self._folder / text if is_beside else place

    def _path(self, node: Node) -> str:
        if isinstance(node.value, os.PathLike):
            return str(os.fspath(node.value))
        if not isinstance(node.value, Mapping):
            return node.text()
        has_revision = "revision" in node.entries(("path", "revision"))
        return node.at("path").text() + (f"@{node.at('revision').text()}" if has_revision else "")

    def _reference(self, node: Node) -> _Reference:
        if isinstance(node.value, Mapping) and "path" not in node.value:
            has_adapter = "lora" in node.entries(("model", "lora"))
            model, adapter = self._path(node.at("model")), self._path(node.at("lora")) if has_adapter else ""
        elif self._is_local(model := self._path(node)):
            adapter = ""
        else:
            model, _, adapter = model.rpartition("+") if "+" in model else (model, "", "")
        return _Reference(self._place(model.strip()), self._place(adapter.strip()) if adapter else None)

    def _model(self, node: Node) -> int:
        reference = self._reference(node)
        key = _Reference(portable(reference.model), reference.adapter and portable(reference.adapter))
        if key not in self._numbers:
            self._numbers[key] = len(self._references)
            self._references.append(reference)
        return self._numbers[key]

    def _base(self, owner: Node) -> int | None:
        node = owner.at("base_model") if owner.at("base_model").value is not None else self._top.at("base_model")
        return None if node.value is None else self._model(node)

    def _tokenizer(self) -> int | None:
        """None for the base's, or else the first model's."""
        if "tokenizer" in self._keys and "tokenizer_source" in self._keys:
            raise self._top.error("expected tokenizer or tokenizer_source, and found both")
        node = self._top.at("tokenizer_source")
        if "tokenizer" in self._keys:
            node = (
                self._keys["tokenizer"]
                .entries(("source",))
                .get("source", self._keys["tokenizer"]._replace(value="union"))
            )
        if node.value in (None, "base"):
            return None
        if node.value == "union":
            raise node.error(
                "a union of tokenizers is not supported. If the models have one vocabulary, leave this key out."
            )
        count = len(self._references)
        number = self._model(
            node._replace(value=node.value.removeprefix("model:")) if isinstance(node.value, str) else node
        )
        if number >= count:
            raise node.unexpected("base, or one of the models that are merged")
        return number

    # Layers

    def _slices(self, owner: Node, outer: Settings) -> Iterator[Slice]:
        structure = _structure(owner, _STRUCTURES)
        node = owner.at(structure)
        if structure == "models":
            yield self._slice(node, self._base(self._top), outer)
        elif structure == "slices":
            for each in node.elements():
                each.entries(("sources", "base_model", "parameters"))
                yield self._slice(each.at("sources"), self._base(each), (*_settings(each), *outer))
        else:  # mergekit writes a plain model's recipe so
            node.entries(("default",))
            node.at("default").entries(("models", "slices", "parameters"))
            yield from self._slices(node.at("default"), (*_settings(node.at("default")), *outer))

    def _input(self, node: Node) -> Input:
        if not isinstance(node.value, Mapping):
            return Input(self._model(node))
        node.entries(("model", "layer_range", "parameters"))
        return Input(self._model(node.at("model")), _layers(node.at("layer_range")), _settings(node))

    def _slice(self, sources: Node, base: int | None, settings: Settings) -> Slice:
        inputs = [self._input(each) for each in sources.elements()]
        if base is None or METHODS[self._method].base == "none":
            return Slice(tuple(inputs), None, settings)
        if listed := next((each for each in inputs if each.model == base), None):
            inputs.remove(listed)
        elif len({each.layers for each in inputs}) > 1:
            raise sources.error("the base model must be among these, with its own layer_range")
        return Slice(tuple(inputs), listed or Input(base, inputs[0].layers), settings)
