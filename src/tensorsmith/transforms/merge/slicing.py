"""Which of each model's tensors go into each tensor of the output, and what the config must then say of its layers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError
from tensorsmith.models import embeddings
from tensorsmith.models.config import LAYER_COUNT_KEYS, PER_LAYER_KEYS, Section, sections
from tensorsmith.models.layers import LAYER, is_computed, role_of, stacks_of
from tensorsmith.models.model import Model
from tensorsmith.transforms.merge.recipe import Input, Recipe, Slice

# What a model computes before its layers. The rest, such as the final norm and the head, comes after them.
_BEFORE = r"embed|wte|wpe|position|patch|cls_token|vision|visual|audio|projector|conv_in|(^|\.)(shared|ln_pre)\."


class Group(NamedTuple):
    """A layer of the output, or what comes before or after the layers."""

    slice: Slice
    names: list[dict[str, str]]  # for each of the slice's members: its own names, by those in the output
    depths: Mapping[str, float]  # from 0 to 1, by the name in the output


class _Stack(NamedTuple):
    prefix: str
    layers: list[list[str]]  # each as the names of its tensors, after the layer's number
    others: list[str]  # the model's tensors outside it


def _depth(place: int, count: int) -> float:
    return place / (count - 1) if count > 1 else 1


def _depths(names: Sequence[str]) -> dict[str, float]:
    """Each in its own stack. What is in none is at 0."""
    places = {stack: {n: at for at, n in enumerate(sorted(numbers))} for stack, numbers in stacks_of(names).items()}
    layers = ((name, LAYER.match(name)) for name in names)
    return {name: _depth(places[at[1]][int(at[2])], len(places[at[1]])) if at else 0 for name, at in layers}


def _unmoved(slice: Slice, names: Sequence[Sequence[str]]) -> Group:
    return Group(
        slice,
        [dict(zip(each, each, strict=True)) for each in names],
        _depths([*dict.fromkeys(name for each in names for name in each)]),
    )


def _main_stack(model: Model) -> _Stack:
    """The largest, unless that is a tower for images or sound."""
    sizes: dict[str, int] = {}
    for match in filter(None, map(LAYER.match, model)):
        sizes[match[1]] = sizes.get(match[1], 0) + model[match.string].size
    if not sizes or model.is_pipeline or model.components[0].config.content.get("is_encoder_decoder"):
        raise ArgumentError(
            f"{model.where}layer_range needs a model with one stack of numbered layers. List it under models."
        )
    prefix = max(sizes, key=lambda stack: (role_of(stack) not in ("vision", "audio"), sizes[stack]))
    layers: dict[int, list[str]] = {}
    others = []
    for name in model:
        if (layer := LAYER.match(name)) and layer[1] == prefix:
            layers.setdefault(int(layer[2]), []).append(name[layer.end() :])
        else:
            others.append(name)
    if max(layers) >= len(layers):
        raise ArgumentError(
            f"{model.where}the layers of {prefix}* aren't numbered from 0 without gaps. Mend that with --rename."
        )
    return _Stack(prefix, [layers[number] for number in range(len(layers))], others)


def _is_before(name: str) -> bool:
    return bool(re.search(_BEFORE, name)) and not embeddings.is_head(name)


def has_layer_ranges(recipe: Recipe) -> bool:
    return len(recipe.slices) > 1 or any(member.layers for member in recipe.slices[0].members)


def whole(models: Sequence[Model], recipe: Recipe) -> list[Group]:
    """For a recipe without layer ranges."""
    (slice,) = recipe.slices
    return [_unmoved(slice, [list(models[member.model]) for member in slice.members])]


class Slicing:
    """For a recipe with layer ranges. The output's layers are numbered from 0."""

    def __init__(self, models: Sequence[Model], recipe: Recipe) -> None:
        self._models, self._recipe = models, recipe
        self._stacks = list(map(_main_stack, models))
        self._template = self._stacks[recipe.template]

    def _range(self, input: Input) -> range:
        count = len(self._stacks[input.model].layers)
        start, stop = input.layers or (0, count)
        if stop > count:
            raise ArgumentError(
                f"{self._models[input.model].where}layer_range is [{start}, {stop}], but the model has only "
                f"{counted(count, 'layer')}. The second number is the one after the last layer, so at most {count}."
            )
        return range(start, stop)

    def _layers(self) -> Iterator[tuple[Slice, Sequence[int], float]]:
        """For each of the output's: its slice, the layer of each member, and its depth."""
        for slice in self._recipe.slices:
            ranges = list(map(self._range, slice.members))
            if len(set(map(len, ranges))) > 1:
                given = " and ".join(f"[{each.start}, {each.stop}]" for each in ranges)
                raise ArgumentError(f"the sources of one slice must have as many layers, and these have {given}")
            for place, numbers in enumerate(zip(*ranges, strict=True)):
                yield slice, numbers, _depth(place, len(ranges[0]))

    def _ends(self, slice: Slice, *, is_before: bool) -> Group:
        others = [self._stacks[member.model].others for member in slice.members]
        return _unmoved(slice, [[name for name in names if _is_before(name) == is_before] for names in others])

    def groups(self) -> Iterator[Group]:
        yield self._ends(self._recipe.slices[0], is_before=True)
        for place, (slice, numbers, depth) in enumerate(self._layers()):
            names = []
            for member, number in zip(slice.members, numbers, strict=True):
                prefix, layers, _ = self._stacks[member.model]
                names.append(
                    {f"{self._template.prefix}{place}.{end}": f"{prefix}{number}.{end}" for end in layers[number]}
                )
            yield Group(slice, names, dict.fromkeys((name for each in names for name in each), depth))
        yield self._ends(self._recipe.slices[-1], is_before=False)

    # The config

    def _origins(self) -> list[tuple[int, int]]:
        """For each of the output's layers, the model and the layer whose kind it has."""
        return [(slice.members[-1].model, numbers[-1]) for slice, numbers, _ in self._layers()]

    def _per_layer(self, key: str) -> list[object] | None:
        lists = [model.components[0].config.value(key) for model in self._models]
        origins = self._origins()
        if all(isinstance(lists[model], list) and number < len(lists[model]) for model, number in origins):
            return [lists[model][number] for model, number in origins]
        return None

    def described(self, merged: Model) -> Model:
        """With a config that counts the new layers."""
        origins, old = self._origins(), len(self._template.layers)
        if [number for _, number in origins] == list(range(old)):
            return merged
        (component,) = merged.components
        lists = {key: values for key in PER_LAYER_KEYS if (values := self._per_layer(key))}
        edited = component.edited(partial(_count_layers, old, len(origins), lists))
        if len(origins) != old and edited.config.content == component.config.content:
            return merged.with_warning(
                f"the merge has {counted(len(origins), 'layer')}, and no config was found that counts them."
            )
        merged = merged.with_components([edited])
        return merged if lists else self._with_kinds_checked(merged)

    def _with_kinds_checked(self, merged: Model) -> Model:
        """A config may say by a rule which layers are dense, or have a sliding window."""
        config, kinds = merged.components[0].config, self._template.layers
        period = config.value("sliding_window_pattern") or (2 if config.value("model_type") == "gemma2" else 1)
        for place, (model, number) in enumerate(self._origins()):
            expected = kinds[min(place, len(kinds) - 1)]
            has_other_tensors = set(filter(_is_needed, self._stacks[model].layers[number])) != set(
                filter(_is_needed, expected)
            )
            if has_other_tensors or (isinstance(period, int) and (place - number) % period):
                return merged.with_warning(
                    f"layer {place} of the merge was layer {number}, which is of another kind than the config gives "
                    f"that place. Keep the order of the kinds, or describe them with --config."
                )
        return merged


def _is_needed(end: str) -> bool:
    return not is_computed(f".{end}")


def _count_layers(old: int, new: int, lists: Mapping[str, list[object]], content: Section) -> None:
    for path, section in sections(content):
        uncounted = section.get("num_nextn_predict_layers") or 0  # DeepSeek's last, which predicts further tokens
        for key in LAYER_COUNT_KEYS if role_of(path) not in ("vision", "audio") else ():
            if isinstance(section.get(key), int) and old in (section[key], section[key] + uncounted):
                section[key] = new
                section.update({name: values for name, values in lists.items() if name in section})
