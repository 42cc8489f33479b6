"""Telling where a config no longer describes the tensors, so that a library would load another model, or none."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.base.units import counted
from tensorsmith.errors import some_of
from tensorsmith.models.config import LAYER_COUNT_KEYS, PER_LAYER_KEYS, WEIGHTS_KEY, Config, Section, sections
from tensorsmith.models.embeddings import TIE_KEY
from tensorsmith.models.layers import LAYER, is_computed, role_of, stacks_of
from tensorsmith.models.model import Model

_HEADS = r"(.*\.)?(lm_head|predictions\.decoder|vocab_projector|proj_out)\.weight"  # tied, unless the config says not
# A state_dict() has these, and save_pretrained leaves them out.
_TIED_COPIES = r"(.*\.)?((en|de)coder\.embed_tokens\.weight|(lm_head|predictions)\.decoder\.(weight|bias))"
_WRAPPERS = ("model.", "base_model.model.", "transformer.")  # prefixes that a library adds by itself
# Keys that are the length of an axis, each with a pattern of the tensors to look for it in.
_SIZE_KEYS = {
    "vocab_size": "embed|wte|shared",
    "max_position_embeddings": "position",
    "n_positions": "wpe",
    **dict.fromkeys(("hidden_size", "intermediate_size", "d_model", "n_embd", "cross_attention_dim"), ""),
}
# Keys that add no tensor and give none its shape.
_SETTINGS = (
    r"(.*\.)?(rope_.*|\w+_token_id|\w*drop(out)?\w*|\w+_eps(ilon)?|(torch_)?dtype|use_cache|sliding_window"
    r"|tie_word_embeddings|lora_alpha|_name_or_path|base_model_name_or_path)"
)


class _Count(NamedTuple):
    key: str  # dotted
    old: int
    new: object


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
    return [count for count in counts if role_of(count.key) == role_of(stack)] or counts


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
        stacks = stacks_of(self._model)
        for old_stack, before in stacks_of(self._described).items():
            counts, stack = _counts_of(old_stack, len(before), self._config), _successor(old_stack, stacks)
            if not counts or stack is None:
                continue
            now = stacks[stack]
            self._gone_layers.update(f"{old_stack}{number}." for number in before - now)
            is_unchanged = now == before and any(count.new == count.old for count in counts)
            has_gaps = now != set(range(len(now)))
            is_recounted = not has_gaps and any(count.new == len(now) for count in counts)
            if not (is_unchanged or is_recounted):
                yield self._about_stack(stack, len(now), counts[0], has_gaps=has_gaps)

    def _about_stack(self, stack: str, length: int, count: _Count, *, has_gaps: bool) -> str:
        key, _, stated = count
        gaps = ", with gaps" if has_gaps else ""
        facts = f"{stack}* has {counted(length, 'layer')}{gaps}, and the config's {key} is {stated}"
        recount = f"add --config {self._key_prefix}{key}={length}"
        if isinstance(stated, int) and stated < length and not has_gaps:
            return f"{facts}, so the rest are written but never used. Leave them out with --exclude, or {recount}."
        advice = [f"number them from 0 to {length - 1} with --rename"] if has_gaps else []
        if stated != length:
            advice.append(recount)
        return (
            f"{facts}. A layer that it expects and doesn't find gets random weights. "
            f"To mend that, {' and '.join(advice)}."
        )

    def per_layer_lists(self) -> Iterator[str]:
        for path, section in sections(self._config.content):
            count = section.get("num_hidden_layers")
            if not isinstance(count, int):
                continue
            for key in PER_LAYER_KEYS:
                values = section.get(key)
                if isinstance(values, list) and len(values) != count and self._config.keys_set:
                    setting = f"{self._key_prefix}{path}{key}={json.dumps(values[:count], separators=(',', ':'))}"
                    yield (
                        f"the config's {key} has {len(values)} entries for {count} layers, which transformers refuses. "
                        f"Give those of the layers that are kept, as in --config '{setting}'."
                    )

    def sizes(self) -> Iterator[str]:
        """Those that the user has changed in the config, and not in the tensors."""
        now = dict(sections(self._config.content))
        for path, section in sections(self._config.original):
            for key, pattern in _SIZE_KEYS.items():
                old, new = section.get(key), now.get(path, {}).get(key)
                if new is None or new == old:
                    continue
                lengths = dict(self._lengths_now(pattern, old))
                if lengths and new not in lengths:
                    length, name = next(iter(lengths.items()))
                    yield (
                        f"the config's {path}{key} is now {new}, but {name!r} has the shape "
                        f"{list(self._model[name].shape)}, so it won't load. "
                        f"Resize the tensors too, or use --config {self._key_prefix}{path}{key}={length}."
                    )

    def _lengths_now(self, pattern: str, old: object) -> Iterator[tuple[int, str]]:
        """Of the axes that had the old length, each with its tensor's name."""
        for name, shape in self._described.items():
            if old in shape and name in self._model and re.search(pattern, name):
                axes = zip(shape, self._model[name].shape, strict=False)
                yield from ((length, name) for before, length in axes if before == old)

    def untied_head(self) -> Iterator[str]:
        is_untied = self._config.original.get(TIE_KEY, True) and not self._config.content.get(TIE_KEY, True)
        if is_untied and not any(re.fullmatch(_HEADS, name) for name in (*self._model, *self._described)):
            yield (
                f"{TIE_KEY} is now false, but the model has no head of its own, so it will get a random one. "
                f"Add the head's tensor, or leave that key as it is."
            )

    @property
    def _is_loaded(self) -> bool:
        """Whether a library would load the source's weights with this config."""
        return self._component.weights is not None or WEIGHTS_KEY in self._config.original

    def _sets_other_than(self, *keys: str) -> bool:
        """Whether the user has set keys whose effect on the tensors we can't know."""
        known = (*LAYER_COUNT_KEYS, *PER_LAYER_KEYS, *keys)
        unknown = (key for key in self._config.keys_set if key.rpartition(".")[2] not in known)
        return any(not re.fullmatch(_SETTINGS, key) for key in unknown)

    def _is_dispensable(self, name: str) -> bool:
        layer = LAYER.match(name)
        is_tied_head = re.fullmatch(_HEADS, name) and self._config.content.get(TIE_KEY, True)
        is_alias = self._model.metadata.get(name) in self._model
        return bool((layer and layer[0] in self._gone_layers) or is_tied_head or is_alias or is_computed(name))

    def _is_found(self, name: str) -> bool:
        """Under its own name, one without a prefix such as `_orig_mod.`, or one that a library tries too."""
        if name in self._model:
            return True
        parts = name.split(".")
        shorter = (".".join(parts[start:]) for start in range(1, len(parts) - 1))
        others = (*shorter, *(wrapper + name for wrapper in _WRAPPERS))
        return any(other in self._model and other not in self._described for other in others)

    def lacking(self) -> list[str]:
        described = self._described if self._is_loaded else {}
        return [name for name in described if not self._is_found(name) and not self._is_dispensable(name)]

    def reshaped(self) -> list[str]:
        described = self._described if self._is_loaded else {}
        return [name for name, old in described.items() if name in self._model and self._model[name].shape != old]

    def missing(self) -> Iterator[str]:
        if self._sets_other_than(*_SIZE_KEYS) or not (names := self.lacking()):
            return
        # transformers has other names in memory than on disk for some models, and loads either.
        is_renamed = any(name not in self._described for name in self._model)
        unless = ", unless the library knows the new names" if is_renamed else ""
        yield (
            f"the config still describes {some_of(names)}, which the output lacks. Loading it will fail, or give "
            f"them random values{unless}. Keep them under their names, or change the config with --config."
        )

    def shapes(self) -> Iterator[str]:
        for name in self.reshaped():
            old, new = self._described[name], self._model[name].shape
            key = _vocabulary_key(self._config.content, old, new)
            if key or not self._sets_other_than():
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
    is_its_own = model.origin.folder is not None or config.is_made
    if not is_its_own or (model.described is None and not config.keys_set) or not config.exists:
        return []
    check = _Check(model, key_prefix)
    # `layers` comes before `missing`, which passes over the layers that it found to be gone.
    checks = (check.layers, check.per_layer_lists, check.missing, check.shapes, check.sizes, check.untied_head)
    return [warning for each in checks for warning in each()]


def misfits(model: Model, *, like: Model) -> list[str]:
    """The tensors that `like`, of one component, needs, and that the model lacks or has in another shape."""
    check = _Check(like.with_tensors_of(model), "")
    is_tied = like.components[0].config.content.get(TIE_KEY, True)
    shapes = {tensor.shape for tensor in model.values()}
    copies = {name for name in like if is_tied and re.fullmatch(_TIED_COPIES, name) and like[name].shape in shapes}
    return [name for name in check.lacking() if name not in copies] + check.reshaped()
