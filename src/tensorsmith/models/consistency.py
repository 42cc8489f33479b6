"""Telling where a config no longer describes the tensors, so that a library would load another model, or none."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.base.units import counted
from tensorsmith.errors import some_of
from tensorsmith.models.config import LAYER_COUNT_KEYS, PER_LAYER_KEYS, Config, Section, sections
from tensorsmith.models.model import Model

_LAYER = re.compile(r"(.*?\.)(\d+)\.")  # the stack, and the place in it
_ROLES = {"decoder": "decoder", "vision": "vision", "visual": "vision", "audio": "audio", "single": "single"}
# Buffers that older versions saved, and that a library computes.
_COMPUTED = r".*\.(inv_freq|position_ids|token_type_ids|masked_bias|attn\.bias|attention\.bias|causal_mask)"
_HEADS = r"(.*\.)?(lm_head|predictions\.decoder|vocab_projector|proj_out)\.weight"  # tied, unless the config says not
_WRAPPERS = ("model.", "base_model.model.", "transformer.")  # prefixes that a library adds by itself


class _Count(NamedTuple):
    key: str  # dotted
    old: int
    new: object


def _stacks(names: Iterable[str]) -> dict[str, set[int]]:
    stacks: dict[str, set[int]] = {}
    for match in filter(None, map(_LAYER.match, names)):
        stacks.setdefault(match[1], set()).add(int(match[2]))
    return stacks


def _role(text: str) -> str | None:
    return next((role for word, role in _ROLES.items() if word in text), None)


def _counts(config: Config) -> Iterator[_Count]:
    now = dict(sections(config.content))
    for path, section in sections(config.original):
        for key in LAYER_COUNT_KEYS:
            if isinstance(section.get(key), int):
                yield _Count(path + key, section[key], now.get(path, {}).get(key))


def _counts_of(stack: str, length: int, config: Config) -> list[_Count]:
    """The keys that may count a stack. DeepSeek's last layer, which predicts further tokens, isn't counted."""
    uncounted = config.original.get("num_nextn_predict_layers") or 0
    counts = [count for count in _counts(config) if length in (count.old, count.old + uncounted)]
    return [count for count in counts if _role(count.key) == _role(stack)] or counts


def _successor(stack: str, stacks: Mapping[str, set[int]]) -> str | None:
    """The same stack, perhaps with a longer or a shorter prefix."""
    related = (other for other in stacks if other.endswith(f".{stack}") or stack.endswith(f".{other}"))
    return stack if stack in stacks else next(related, None)


class _Check:
    def __init__(self, model: Model, key_prefix: str) -> None:
        (self._component,) = model.components
        self._model, self._config, self._key_prefix = model, self._component.config, key_prefix
        self._described = model.described or {name: tensor.shape for name, tensor in model.items()}
        self._gone_layers: set[str] = set()  # each as the start of its tensors' names

    def layers(self) -> Iterator[str]:
        stacks = _stacks(self._model)
        for old_stack, before in _stacks(self._described).items():
            counts, stack = _counts_of(old_stack, len(before), self._config), _successor(old_stack, stacks)
            if not counts or stack is None:
                continue
            now = stacks[stack]
            self._gone_layers.update(f"{old_stack}{number}." for number in before - now)
            is_unchanged = now == before and any(count.new == count.old for count in counts)
            has_gaps = now != set(range(len(now)))
            if is_unchanged or (not has_gaps and any(count.new == len(now) for count in counts)):
                continue
            key, _, stated = counts[0]
            advice = [f"number them from 0 to {len(now) - 1} with --rename"] if has_gaps else []
            advice += [f"add --config {self._key_prefix}{key}={len(now)}"] if stated != len(now) else []
            yield (
                f"{stack}* has {counted(len(now), 'layer')}{', with gaps' if has_gaps else ''}, and the config's {key} "
                f"is {stated}. A layer that it expects and doesn't find gets random weights. "
                f"To mend that, {' and '.join(advice)}."
            )

    def per_layer_lists(self) -> Iterator[str]:
        for path, section in sections(self._config.content):
            count = section.get("num_hidden_layers")
            for key in PER_LAYER_KEYS if isinstance(count, int) else ():
                values = section.get(key)
                if isinstance(values, list) and len(values) != count and self._config.keys_set:
                    setting = f"{self._key_prefix}{path}{key}={json.dumps(values[:count], separators=(',', ':'))}"
                    yield (
                        f"the config's {key} has {len(values)} entries for {count} layers, which transformers refuses. "
                        f"Give those of the layers that are kept, as in --config '{setting}'."
                    )

    @property
    def _is_redescribed(self) -> bool:
        """Whether the user has set keys whose effect on the tensors we can't know."""
        known = (*LAYER_COUNT_KEYS, *PER_LAYER_KEYS, "vocab_size")
        return any(key.rpartition(".")[2] not in known for key in self._config.keys_set)

    def _is_dispensable(self, name: str) -> bool:
        layer = _LAYER.match(name)
        is_tied_head = re.fullmatch(_HEADS, name) and self._config.content.get("tie_word_embeddings", True)
        is_alias = self._model.metadata.get(name) in self._model
        return bool(
            (layer and layer[0] in self._gone_layers) or is_tied_head or is_alias or re.fullmatch(_COMPUTED, name)
        )

    def _is_found(self, name: str) -> bool:
        """Under its own name, one without a prefix such as `_orig_mod.`, or one that a library tries too."""
        parts = name.split(".")
        shorter = (".".join(parts[start:]) for start in range(1, len(parts) - 1))
        others = (*shorter, *(wrapper + name for wrapper in _WRAPPERS))
        return name in self._model or any(other in self._model and other not in self._described for other in others)

    def missing(self) -> Iterator[str]:
        if self._component.weights is None or self._is_redescribed:
            return
        names = [name for name in self._described if name not in self._model]
        if names := [name for name in names if not self._is_found(name) and not self._is_dispensable(name)]:
            yield (
                f"the config still describes {some_of(names)}, which the output lacks. Loading it will fail, or give "
                f"them random values. Keep them under their names, or change the config with --config."
            )

    def shapes(self) -> Iterator[str]:
        if self._component.weights is None:
            return
        kept = ((name, old, self._model[name].shape) for name, old in self._described.items() if name in self._model)
        for name, old, new in kept:
            if old == new:
                continue
            key = _vocabulary_key(self._config.content, old, new)
            if key or not self._config.keys_set:
                setting = f" {self._key_prefix}{key}={new[0]}" if key else ""
                yield (
                    f"{name!r} has the shape {list(new)}, but the config describes {list(old)}, so it won't load. "
                    f"Change the config with --config{setting}."
                )
                return


def _vocabulary_key(content: Section, old: Shape, new: Shape) -> str | None:
    """The key that still has the old number of rows, if only that has changed."""
    if not old or len(old) != len(new) or old[1:] != new[1:]:
        return None
    return next((f"{path}vocab_size" for path, each in sections(content) if each.get("vocab_size") == old[0]), None)


def disagreements(model: Model, key_prefix: str = "") -> list[str]:
    """For a model of one component. `key_prefix` leads to its config in the advice."""
    config = model.components[0].config
    if model.origin.folder is None or (model.described is None and not config.keys_set) or not config.exists:
        return []
    check = _Check(model, key_prefix)
    return [*check.layers(), *check.per_layer_lists(), *check.missing(), *check.shapes()]
