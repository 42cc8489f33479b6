"""The settings of attention: its heads, its scale and its sliding window."""

from __future__ import annotations

from typing import NamedTuple

from tensorsmith.errors import ArgumentError
from tensorsmith.models.architectures import keys
from tensorsmith.models.architectures.settings import Translation, different

_VALUE_SIZE = "attention.value_length"
_WINDOW, _PERIOD = "attention.sliding_window", "attention.sliding_window_pattern"
_SLIDING, _FULL = "sliding_attention", "full_attention"
_SHORTEST_CONTEXT = 2047  # Phi-3's window


class Heads(NamedTuple):
    """After the width and the number of heads."""

    has_any_size: bool = True  # or else the heads must add up to the width
    has_groups: bool = True

    def to_gguf(self, model: Translation) -> None:
        entries = model.entries
        width, heads = entries[keys.WIDTH], entries[keys.HEADS]
        size = model.stated_or("head_dim", width // heads)
        if not size or (size * heads != width and not self.has_any_size):
            raise different("head_dim", size, f"needs this architecture's {heads} heads to add up to its width")
        entries[keys.HEAD_SIZE] = entries[_VALUE_SIZE] = size
        if self.has_groups:
            entries[keys.KV_HEADS] = model.stated_or("num_key_value_heads", heads)
            if heads % entries[keys.KV_HEADS]:
                raise different("num_key_value_heads", entries[keys.KV_HEADS], f"needs that to divide {heads} heads")

    def from_gguf(self, model: Translation) -> None:
        width, heads = model.entry(keys.WIDTH), model.entry(keys.HEADS)
        size = model.entry(keys.HEAD_SIZE, default=width // heads)
        if model.entry(_VALUE_SIZE, default=width // heads) != size:
            raise ArgumentError(f"the metadata {_VALUE_SIZE} is not {keys.HEAD_SIZE}, as transformers needs it to be")
        if self.has_any_size:
            model.config["head_dim"] = size
        if self.has_groups:
            model.config["num_key_value_heads"] = model.entry(keys.KV_HEADS, default=heads)


class QueryScale(NamedTuple):
    """Gemma's, which llama.cpp doesn't store. It tells the 27B models by their depth."""

    layers_of_27b: int

    def _of_runtime(self, model: Translation) -> int:
        is_27b = model.entry(keys.LAYERS) == self.layers_of_27b
        return int(model.entry(keys.WIDTH) // model.entry(keys.HEADS) if is_27b else model.entry(keys.HEAD_SIZE))

    def to_gguf(self, model: Translation) -> None:
        scalar, own = model.stated("query_pre_attn_scalar", float), self._of_runtime(model)
        if scalar != own:
            raise different("query_pre_attn_scalar", scalar, f"uses {own} for a model of these sizes")

    def from_gguf(self, model: Translation) -> None:
        model.config["query_pre_attn_scalar"] = self._of_runtime(model)


class NoWindow(NamedTuple):
    """llama.cpp ignores these architectures' sliding window, which changes nothing in a context that it covers."""

    switch: str | None = None  # the key that turns the window on
    is_by_layer: bool = False  # or else every layer has it, whatever the config says of them

    def _slides(self, model: Translation) -> bool:
        config = model.config
        if not config.get("sliding_window") or (self.switch and not config.get(self.switch)):
            return False
        if not self.is_by_layer:
            return True
        if isinstance(kinds := config.get("layer_types"), list):
            return _SLIDING in kinds
        first = config.get("max_window_layers")
        return not isinstance(first, int) or first < model.entries[keys.LAYERS]

    def to_gguf(self, model: Translation) -> None:
        context = model.entries[keys.CONTEXT]
        window = model.stated("sliding_window") if self._slides(model) else context
        if window >= context:
            return
        without = f"--config {model.section}sliding_window=null"
        if window < _SHORTEST_CONTEXT:
            raise different(
                "sliding_window", window, f"has no window for this architecture. To drop it, add {without}."
            )
        model.entries[keys.CONTEXT] = window
        model.warnings.append(
            f"llama.cpp ignores this architecture's sliding_window, so the context is cut from {context:,} tokens to "
            f"the window's {window:,}. For the whole context, in which it computes another model, add {without}."
        )

    def from_gguf(self, model: Translation) -> None:
        model.config["sliding_window"] = None


def _layer_types(layers: int, period: int) -> list[str]:
    """The last layer of each period sees everything. With a period of 0, none does."""
    return [_FULL if period and (layer + 1) % period == 0 else _SLIDING for layer in range(layers)]


class AlternatingWindow(NamedTuple):
    period: int  # unless it is stated
    window: int | None = None  # of the runtime, unless it is stated

    def to_gguf(self, model: Translation) -> None:
        layers, config = model.entries[keys.LAYERS], model.config
        period_key = "sliding_window_pattern" if config.get("sliding_window_pattern") else "_sliding_window_pattern"
        kinds = config.get("layer_types") or _layer_types(layers, model.stated_or(period_key, self.period))
        first_full = kinds.index(_FULL) + 1 if isinstance(kinds, list) and _FULL in kinds else 0
        period = next((each for each in (self.period, first_full) if kinds == _layer_types(layers, each)), None)
        if period is None:
            raise different("layer_types", kinds, f"needs {layers} layers, with {_FULL} in every nth")
        if len(set(kinds)) == 1:
            raise ArgumentError(
                f"the config's layer_types are all {kinds[0]}, and llama.cpp aborts unless this architecture has "
                f"layers both with and without a window"
            )
        model.entries[_WINDOW] = model.stated("sliding_window")
        if period != self.period:
            model.entries[_PERIOD] = period

    def from_gguf(self, model: Translation) -> None:
        if model.entries.get(_WINDOW, self.window):
            period = 0 if model.entries.get(_PERIOD) == 0 else model.entry(_PERIOD, default=self.period)
            window = model.entry(_WINDOW, default=self.window)
        else:  # every layer sees everything
            period, window = 1, model.entry(keys.CONTEXT)
        model.config["sliding_window"] = window
        model.config["layer_types"] = _layer_types(model.entry(keys.LAYERS), period)
