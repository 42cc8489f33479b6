"""Setting keys of a model's config."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from numbers import Number

from tensorsmith.errors import ArgumentError, some_of, suggestion
from tensorsmith.models.config import PER_LAYER_KEYS, WEIGHTS_KEY, Section, sections
from tensorsmith.models.model import Component, Model


def with_config(model: Model, *, config: Sequence[tuple[str, str]]) -> Model:
    """`config` has dotted keys, each with its value as JSON. In a pipeline a key starts with its component."""
    if not config:
        return model
    model = model.without_stray_config()
    for given, text in config:
        component, key = _addressed(model, given)
        if key == WEIGHTS_KEY:
            raise ArgumentError(f"{key} can't be set: the weights get their usual name, and need no such key")
        if hint := _near_key(component.config.original, key):
            model = model.with_warning(f"--config adds the new key {key!r}.{hint}")
        edited = component._replace(config=component.config.edited(partial(_set, key, text), (key,)))
        model = model.with_components(edited if each is component else each for each in model.components)
    for component in model.components:
        own = component.config
        if own.keys_set and not own.exists and own.library is None:
            model = model.with_warning(
                "the source has no config, so config.json has only the keys that were given, and no model_type. "
                "To start from a model's config, give its folder as the source, or as like= in Python."
            )
        own.content  # noqa: B018  # a key that can't be set is an error now
    return model


def _addressed(model: Model, key: str) -> tuple[Component, str]:
    key = key.replace("/", ".", 1) if model.is_pipeline and model.owner(key) is None else key
    component = model.owner(key)
    if component is None:
        names = [each.name for each in model.components]
        having = [each.name for each in model.components if each.config.mentions(key.partition(".")[0])]
        example = f", as in --config {having[0]}.{key}=..." if having else ". Only parts with weights can be edited."
        raise ArgumentError(f"each of {some_of(names, 8)} has its own config, so start the key with one{example}")
    return component, key.removeprefix(component.prefix)


def _near_key(content: Section, key: str) -> str:
    """A question, if the key is new and is probably meant to be one that exists."""
    known = [path + name for path, section in sections(content) for name in section]
    if key in known:
        return ""
    nested = [each for each in known if each.endswith(f".{key}")]
    return f" Did you mean {nested[0]!r}?" if nested else suggestion(key, known, cutoff=0.88)


def _set(key: str, text: str, content: Section) -> None:
    *path, last = key.split(".")
    section = content
    for name in path:
        if section.get(name) is None:
            section[name] = {}
        section = section[name]
        if not isinstance(section, dict):
            raise ArgumentError(f"can't set {key!r}: the config's {name!r} is {section!r:.60}, which has no keys")
    old, new = section.get(last), json.loads(text)
    if isinstance(old, Number) and isinstance(new, str):
        raise ArgumentError(f"the config's {key} is {json.dumps(old)}, so it can't be set to the text {new!r}")
    if isinstance(old, dict) and isinstance(new, dict) and "model_type" in old and "model_type" not in new:
        for name, value in new.items():  # some keys of a part's config, and not a whole one
            _set(name, json.dumps(value), old)
        return
    section[last] = new
    if last == "num_hidden_layers" and isinstance(new, int):
        _resize_uniform_lists(section, new)


def _resize_uniform_lists(section: Section, layers: int) -> None:
    """Where all layers are alike, it doesn't matter which of them are kept."""
    for key in PER_LAYER_KEYS:
        values = section.get(key)
        if isinstance(values, list) and values and all(value == values[0] for value in values):
            section[key] = values[:1] * layers
