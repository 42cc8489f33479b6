"""Making a config describe layers that have been dropped, repeated or reordered."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, cycle, takewhile
from typing import Any, TypeAlias

from tensorsmith.base.units import counted
from tensorsmith.errors import some_of
from tensorsmith.formats.gguf.keys import ARCHITECTURE
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.config import LAYER_COUNT_KEYS, Section, sections
from tensorsmith.models.model import Model
from tensorsmith.transforms.merge.stacks import Layer, Stack, is_tower, layers_of

# What a config says of each layer, as a list for each of its keys.
Kinds: TypeAlias = dict[str, list[Any]]

_NUMBERS_OF_LAYERS = r"(moe|mlp_only|cross_attention)_layers|\w+_(idxs|indices|layer_ids)"
_NOT_ABOUT_LAYERS = r"token|architectures"  # lists that may happen to be as long
_LETTERS = "hybrid_override_pattern"  # one for each layer
_LEADING_DENSE = "first_k_dense_replace"
# By model_type, how often a layer attends to everything, unless the config says.
_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}


def described(merged: Model, template: Stack, layers: Sequence[Layer]) -> Model:
    """`layers` are those that the merge has, and `template` is what its config describes so far."""
    key = f"{merged.metadata.get(ARCHITECTURE)}.block_count"
    if key in merged.metadata:
        result = merged.derive(metadata=merged.metadata | {key: Value.of("uint32", len(layers))})
        problems = _gguf_problems(result, template, layers)
    else:
        kinds = _kinds_of(layers, template)
        edit = partial(_describe, len(template.layers), len(layers), kinds)
        result = merged.with_components([merged.components[0].edited(edit)])
        problems = _problems(result, template, layers, kinds)
    for problem in problems:
        result = result.with_warning(problem)
    return result


# Reading


def _count_keys(section: Section, count: int) -> list[str]:
    uncounted = section.get("num_nextn_predict_layers") or 0  # DeepSeek's last, which predicts further tokens
    return [key for key in LAYER_COUNT_KEYS if section.get(key) in (count, count - uncounted)]


def _counting_sections(content: Section, count: int) -> list[Section]:
    """A text_config may leave the count to its default."""
    found = [section for path, section in sections(content) if not is_tower(path) and _count_keys(section, count)]
    return found or [section for path, section in sections(content) if path == "text_config."]


def _kinds_in(section: Section, count: int) -> Kinds:
    kinds: Kinds = {}
    period = section.get("sliding_window_pattern") or _PERIODS.get(str(section.get("model_type")))
    if isinstance(period, int):
        kinds["layer_types"] = ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(count)]
    for key, value in section.items():
        if key == _LEADING_DENSE and isinstance(value, int):
            kinds[key] = [number < value for number in range(count)]
        elif key == _LETTERS and isinstance(value, str):
            kinds[key] = list(value)
        elif not isinstance(value, list) or re.search(_NOT_ABOUT_LAYERS, key):
            continue
        elif re.fullmatch(_NUMBERS_OF_LAYERS, key):
            kinds[key] = [number in value for number in range(count)]
        elif len(value) in (count, section.get("num_hidden_layers")):
            kinds[key] = value
    return kinds


def _stated_kinds(model: Model, count: int) -> Kinds:
    found = _counting_sections(model.components[0].config.content, count)
    return {key: values for section in found for key, values in _kinds_in(section, count).items()}


def _kinds_of(layers: Sequence[Layer], template: Stack) -> Kinds:
    """Each as its own model's config says. An older one may lack a key, and then the template's tells."""
    usual = _stated_kinds(template.model, len(template.layers))
    stacks = {id(layer.stack): layer.stack for layer in layers}
    stated = {key: usual | _stated_kinds(stack.model, len(stack.layers)) for key, stack in stacks.items()}
    kinds: Kinds = {}
    for layer in layers:
        for key, values in stated[id(layer.stack)].items():
            kinds.setdefault(key, []).extend(values[layer.number : layer.number + 1])
    return {key: values for key, values in kinds.items() if len(values) == len(layers)}


# Writing


def _as_stated(key: str, values: list[Any]) -> object:
    if key == _LEADING_DENSE:
        return len(list(takewhile(bool, values)))
    if key == _LETTERS:
        return "".join(values)
    if re.fullmatch(_NUMBERS_OF_LAYERS, key):
        return [number for number, is_listed in enumerate(values) if is_listed]
    return values


def _describe(old: int, new: int, kinds: Kinds, content: Section) -> None:
    for section in _counting_sections(content, old):
        before = _kinds_in(section, old)
        if new != old:
            section.update(dict.fromkeys(_count_keys(section, old) or ["num_hidden_layers"], new))
        for key in before:
            if key in kinds and kinds[key] != before[key]:
                section[key] = _as_stated(key, kinds[key])


# What remains untrue


def _is_moved(template: Stack, layers: Sequence[Layer]) -> bool:
    return [layer.number for layer in layers] != list(range(len(template.layers)))


def _gguf_problems(merged: Model, template: Stack, layers: Sequence[Layer]) -> Iterator[str]:
    own = (key for key in merged.metadata if key.startswith(f"{merged.metadata[ARCHITECTURE]}."))
    keys = [key for key in own if "sliding_window" in key or merged.metadata[key].startswith("[")]
    if keys and _is_moved(template, layers):
        yield f"the metadata {some_of(keys)} may tell layers apart by their places, and still describes the old ones."


def _problems(merged: Model, template: Stack, layers: Sequence[Layer], kinds: Kinds) -> Iterator[str]:
    count, old = len(layers), len(template.layers)
    if count != old and not _counting_sections(template.model.components[0].config.content, old):
        yield f"the merge has {counted(count, 'layer')}, and no config was found that counts them."
    if _is_moved(template, layers) and (names := [name for name in template.others if "per_layer" in name]):
        yield f"{some_of(names)}: these have a part for each layer, and were not rearranged with the layers."
    before, after = _stated_kinds(template.model, old), _stated_kinds(merged, count)
    if untrue := [key for key in before if key not in kinds or after.get(key) != kinds[key]]:
        yield f"the config's {some_of(untrue)} can't be made to describe these layers, so they won't load as they are."
    elif (place := _first_misplaced(template, layers, before, after)) is not None:
        yield (
            f"layer {place} of the merge was layer {layers[place].number}, which has other tensors than the config "
            f"gives that place. It won't load, unless you keep the order of the kinds or describe them with --config."
        )


def _first_misplaced(template: Stack, layers: Sequence[Layer], before: Kinds, after: Kinds) -> int | None:
    """Where layers differ by a rule that we don't know, each must have the tensors that its place had."""

    def kind(kinds: Kinds, number: int) -> str:
        return repr([kinds[key][number : number + 1] for key in before])

    places = layers_of(template)
    variants: dict[str, set[frozenset[str]]] = {}
    for layer in places:
        variants.setdefault(kind(before, layer.number), set()).add(layer.parts)
    continued = chain(places, cycle(places[len(places) // 2 :]))  # only the first few are special
    for place, (layer, expected) in enumerate(zip(layers, continued, strict=False)):
        is_by_rule = len(variants.get(kind(after, place), ())) > 1
        if is_by_rule and layer.parts != expected.parts:
            return place
    return None
