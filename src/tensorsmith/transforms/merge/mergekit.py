"""A Recipe from mergekit's YAML."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorsmith.dtype import as_dtype
from tensorsmith.errors import ArgumentError
from tensorsmith.storage.places import PathLike, as_place
from tensorsmith.transforms.merge.methods import METHODS, method_named
from tensorsmith.transforms.merge.recipe import Input, Recipe, Request, Setting, Settings, Slice
from tensorsmith.transforms.merge.references import References
from tensorsmith.transforms.merge.validation import PARAMETERS
from tensorsmith.transforms.merge.yaml_file import Node, read_yaml

_STRUCTURES = ("models", "slices", "modules")
_KEYS = (
    "merge_method", *_STRUCTURES, "base_model", "parameters", "dtype", "out_dtype", "tokenizer", "tokenizer_source",
    "random_seed",
)  # fmt: skip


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


def _refuse_misplaced_parameters(top: Node) -> None:
    if names := [key for key in top.entries() if key in PARAMETERS]:
        raise top.error(f"{names[0]} is a parameter, so indent it under the key parameters")


class _Reader:
    def __init__(self, top: Node, folder: Path) -> None:
        _refuse_misplaced_parameters(top)
        self._top, self._keys = top, top.entries(_KEYS)
        self._method = method_named(top.at("merge_method").text())
        self._references = References(folder)

    def request(self) -> Request:
        top = self._top
        slices = tuple(self._slices(top, _settings(top)))
        template = self._base(top)
        if template is None:
            template = (slices[0].base or slices[0].inputs[0]).model
        dtype = _dtype(top.at("dtype"))
        seed = top.at("random_seed").whole_number() if "random_seed" in self._keys else 0
        recipe = Recipe(self._method, slices, template, self._tokenizer(), self._references.adapters, dtype, seed)
        return Request(recipe, self._references.sources, _dtype(top.at("out_dtype")) or dtype)

    def _base(self, owner: Node) -> int | None:
        """Its own, or else the recipe's."""
        nodes = (owner.at("base_model"), self._top.at("base_model"))
        return next((self._references.number(node) for node in nodes if node.value is not None), None)

    def _tokenizer_source(self) -> Node:
        if "tokenizer" not in self._keys:
            return self._top.at("tokenizer_source")
        if "tokenizer_source" in self._keys:
            raise self._top.error("expected tokenizer or tokenizer_source, and found both")
        section = self._keys["tokenizer"]
        return section.entries(("source",)).get("source", section._replace(value="union"))

    def _tokenizer(self) -> int | None:
        """None for the template's."""
        node = self._tokenizer_source()
        if node.value in (None, "base"):
            return None
        if node.value == "union":
            raise node.error(
                "a union of tokenizers is not supported. If the models have one vocabulary, leave this key out."
            )
        if isinstance(node.value, str):
            node = node._replace(value=node.value.removeprefix("model:"))
        count = len(self._references.sources)
        number = self._references.number(node)
        if number >= count:
            raise node.unexpected("base, or one of the models that are merged")
        return number

    def _slices(self, owner: Node, outer: Settings) -> Iterator[Slice]:
        structure = _structure(owner, _STRUCTURES)
        node = owner.at(structure)
        if structure == "models":
            yield self._of_models(node, outer)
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
            return Input(self._references.number(node))
        node.entries(("model", "layer_range", "parameters"))
        return Input(self._references.number(node.at("model")), _layers(node.at("layer_range")), _settings(node))

    def _of_models(self, models: Node, settings: Settings) -> Slice:
        """A base that isn't listed is one more model, also to a method without a base, if a weight applies to it."""
        base = self._base(self._top)
        slice = self._slice(models, base, settings)
        if base is None or any(member.model == base for member in slice.members):
            return slice
        has_weight = any(each.parameter == "weight" for each in settings)
        return slice._replace(inputs=(*slice.inputs, Input(base))) if has_weight else slice

    def _slice(self, sources: Node, base: int | None, settings: Settings) -> Slice:
        inputs = [self._input(each) for each in sources.elements()]
        if base is None or METHODS[self._method].base == "none":
            return Slice(tuple(inputs), None, settings)
        if listed := next((each for each in inputs if each.model == base), None):
            inputs.remove(listed)
        elif len({each.layers for each in inputs}) > 1:
            raise sources.error("the base model must be among these, with its own layer_range")
        return Slice(tuple(inputs), listed or Input(base, inputs[0].layers), settings)
