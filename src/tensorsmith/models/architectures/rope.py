"""Rotary position embeddings, and the ways of stretching them to a longer context.

transformers 5 keeps their settings in `rope_parameters`. We write 4's `rope_theta` and `rope_scaling`, which both read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.models.architectures import keys
from tensorsmith.models.architectures.settings import Translation, different, positive
from tensorsmith.models.config import Section

_BASE, _LOCAL_BASE, _SIZE = "rope.freq_base", "rope.freq_base_swa", "rope.dimension_count"
_KIND, _FACTOR, _OLD_FACTOR = "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"
_ORIGINAL_CONTEXT, _MAGNITUDE = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_ORIGINAL_KEY = "original_max_position_embeddings"
_DEFAULT_BASE = 10_000.0
DIVISORS, LONG_DIVISORS, SHORT_DIVISORS = VECTORS = ("rope_freqs", "rope_factors_long", "rope_factors_short")


class _Parameters(NamedTuple):
    where: str  # their key in the config
    values: Section

    @property
    def kind(self) -> object:
        return self.values.get("rope_type") or self.values.get("type") or "default"

    def number(self, key: str, default: object = None, kind: type[int] | type[float] = float) -> Any:
        value = self.values.get(key)
        return positive(default if value is None else value, f"the config's {self.where}.{key}", kind)


def _parameters(config: Section, layer_type: str = "full_attention") -> _Parameters:
    where = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    values = config.get(where) or {}
    if isinstance(values, dict) and isinstance(values.get(layer_type), dict):
        where, values = f"{where}.{layer_type}", values[layer_type]
    if not isinstance(values, dict):
        raise FormatError(f"the config's {where} must be an object, not {values!r:.80}")
    return _Parameters(where, values)


def _original_context(model: Translation, rope: _Parameters) -> int:
    if model.config.get(_ORIGINAL_KEY):
        return int(model.stated(_ORIGINAL_KEY))
    return int(rope.number(_ORIGINAL_KEY, model.entries[keys.CONTEXT], int))


def _linear(model: Translation, rope: _Parameters) -> None:
    model.entries |= {_KIND: "linear", _FACTOR: rope.number("factor")}


def _yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(1, factor))


def _yarn(model: Translation, rope: _Parameters) -> None:
    """Peng et al., 2023. The runtime applies the paper's magnitude by itself."""
    for key, usual in (("beta_fast", 32), ("beta_slow", 1), ("truncate", True)):
        if rope.values.get(key) not in (None, usual):
            raise different(f"{rope.where}.{key}", rope.values[key], f"reads no such setting, and uses {usual}")
    original = _original_context(model, rope)
    factor = rope.number("factor", model.entries[keys.CONTEXT] / original)
    magnitude = usual_magnitude = _yarn_magnitude(factor)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        magnitude = _yarn_magnitude(factor, rope.number("mscale"))
        magnitude /= _yarn_magnitude(factor, rope.number("mscale_all_dim"))
    model.entries |= {_KIND: "yarn", _FACTOR: factor, _ORIGINAL_CONTEXT: original}
    magnitude = rope.number("attention_factor", magnitude)
    if magnitude != usual_magnitude:
        model.entries[_MAGNITUDE] = magnitude / usual_magnitude


def _llama3_divisors(model: Translation, factor: float, original: int, low: float, high: float) -> list[float]:
    """Of each frequency: 1 if it turns `high` times in the original context, and `factor` if only `low` times."""
    size, base = model.entries[_SIZE], model.entries[_BASE]

    def unscaled_share(turns: float) -> float:
        if turns > high:
            return 1
        return 0 if turns <= low else (turns - low) / (high - low)

    shares = (unscaled_share(original / (2 * math.pi * base ** (at / size))) for at in range(0, size, 2))
    return [1 / ((1 - share) / factor + share) for share in shares]


def _llama3(model: Translation, rope: _Parameters) -> None:
    ends = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    model.vectors[DIVISORS] = _llama3_divisors(model, rope.number("factor"), _original_context(model, rope), *ends)


def _longrope_magnitude(factor: float, original: int) -> float:
    return math.sqrt(1 + math.log(max(1, factor)) / math.log(max(2, original)))


def _longrope(model: Translation, rope: _Parameters) -> None:
    """Ding et al., 2024."""
    count, original = model.entries[_SIZE] // 2, _original_context(model, rope)
    for name, key in ((LONG_DIVISORS, "long_factor"), (SHORT_DIVISORS, "short_factor")):
        divisors, where = rope.values.get(key), f"the config's {rope.where}.{key}"
        if not isinstance(divisors, list) or len(divisors) != count:
            raise FormatError(f"{where} must be a list of {count} numbers")
        model.vectors[name] = [positive(each, f"each of {where}") for each in divisors]
    factor = rope.number("factor", model.entries[keys.CONTEXT] / original)
    magnitude = rope.number("attention_factor", _longrope_magnitude(factor, original))
    model.entries |= {_KIND: "longrope", _ORIGINAL_CONTEXT: original, _MAGNITUDE: magnitude}


_SCALINGS: dict[str, Callable[[Translation, _Parameters], None]] = {
    "linear": _linear,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
}


def _as_longrope(long: list[float], short: list[float], model: Translation) -> Section:
    original = model.entry(_ORIGINAL_CONTEXT, default=model.entries[keys.CONTEXT])
    model.config[_ORIGINAL_KEY] = original
    scaling: Section = {"type": "longrope", "long_factor": long, "short_factor": short}
    factor, magnitude = model.entries[keys.CONTEXT] / original, model.entry(_MAGNITUDE, float, 1)
    if math.isclose(magnitude, _longrope_magnitude(factor, original), rel_tol=1e-6):
        return scaling  # transformers 4's Phi-3 takes these three keys, and no other
    return scaling | {_ORIGINAL_KEY: original, "factor": factor, "attention_factor": magnitude}


def _from_divisors(divisors: list[float], model: Translation) -> Section:
    """Llama 3's settings, if they give these. LongRoPE's can hold any."""
    factor = max(divisors)
    for original in (8192, *(2**bits for bits in range(4, 21))):
        expected = _llama3_divisors(model, factor, original, 1, 4)
        if all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(divisors, expected, strict=True)):
            ends = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
            return {"rope_type": "llama3", "factor": factor, **ends, _ORIGINAL_KEY: original}
    return _as_longrope(divisors, divisors, model)


def _divisors(model: Translation, name: str) -> list[float]:
    divisors, count = model.vectors.get(name, []), model.entries[_SIZE] // 2
    if len(divisors) != count:
        raise FormatError(f"the tensor {name}.weight must have {count} values")
    return [positive(each, f"each value of {name}.weight") for each in divisors]


def _scaling_of(model: Translation) -> Section | None:
    entries = model.entries
    kind = entries.get(_KIND, "linear")
    key = _FACTOR if _FACTOR in entries else _OLD_FACTOR
    factor = model.entry(key, float) if entries.get(key) and kind != "none" else 1
    if model.vectors and factor != 1:
        raise ArgumentError(f"transformers can't combine the metadata {key} with a tensor of rope factors")
    if DIVISORS in model.vectors:
        return _from_divisors(_divisors(model, DIVISORS), model)
    if model.vectors:
        return _as_longrope(_divisors(model, LONG_DIVISORS), _divisors(model, SHORT_DIVISORS), model)
    magnitude = model.entry(_MAGNITUDE, float, 1)
    if kind == "yarn":
        original = model.entry(_ORIGINAL_CONTEXT, default=entries[keys.CONTEXT])
        scaling = {"rope_type": "yarn", "factor": factor, _ORIGINAL_KEY: original}
        if magnitude != 1:
            scaling["attention_factor"] = magnitude * _yarn_magnitude(factor)
        return scaling
    if magnitude != 1:
        raise ArgumentError(f"transformers has the metadata {_MAGNITUDE} only with YaRN or LongRoPE")
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


class Rope(NamedTuple):
    """After the heads, and before anything shortens the context."""

    scalings: Sequence[str]  # that llama.cpp computes for the architecture
    may_be_partial: bool = False
    old_names_of_longrope: Sequence[str] = ()

    def to_gguf(self, model: Translation) -> None:
        config, rope = model.config, _parameters(model.config)
        share = rope.number("partial_rotary_factor", config.get("partial_rotary_factor") or 1)
        size = int(model.entries[keys.HEAD_SIZE] * share)
        if share > 1 or (share < 1 and not self.may_be_partial):
            raise different("partial_rotary_factor", share, "rotates whole heads in this architecture")
        if size % 2 or not size:
            raise different("head_dim", model.entries[keys.HEAD_SIZE], f"rotates pairs, and so not {size} features")
        model.entries |= {_SIZE: size, _BASE: rope.number("rope_theta", config.get("rope_theta", _DEFAULT_BASE))}
        kind = "longrope" if rope.kind in self.old_names_of_longrope else rope.kind
        if kind in self.scalings:
            _SCALINGS[str(kind)](model, rope)
        elif kind != "default":
            raise different(
                f"{rope.where}.rope_type",
                kind,
                f"has only {' and '.join(self.scalings)} for this architecture. "
                f"To drop the scaling, add --config {model.section}{rope.where}.rope_type=default.",
            )

    def from_gguf(self, model: Translation) -> None:
        head_size = model.entry(keys.HEAD_SIZE)
        if (size := model.entry(_SIZE, default=head_size)) != head_size:
            if not self.may_be_partial:
                raise ArgumentError(f"the metadata {_SIZE} is {size}, and transformers' class rotates whole heads")
            model.config["partial_rotary_factor"] = size / head_size
        model.config["rope_theta"] = model.entry(_BASE, float, _DEFAULT_BASE)
        model.config["rope_scaling"] = scaling = _scaling_of(model)
        if scaling and (kind := _parameters(model.config).kind) not in self.scalings:
            raise ArgumentError(f"its rope scaling is {kind}, which transformers' class lacks")


class LocalRope:
    """Gemma 3's, for the layers that have a window. It is never stretched."""

    def to_gguf(self, model: Translation) -> None:
        rope = _parameters({"rope_parameters": model.config.get("rope_parameters")}, "sliding_attention")
        base = model.stated("rope_local_base_freq", float)
        if rope.where.endswith("sliding_attention"):
            if rope.kind != "default":
                raise different(f"{rope.where}.rope_type", rope.kind, "doesn't scale the layers that have a window")
            base = rope.number("rope_theta", base)
        model.entries[_LOCAL_BASE] = base

    def from_gguf(self, model: Translation) -> None:
        model.config["rope_local_base_freq"] = model.entry(_LOCAL_BASE, float, _DEFAULT_BASE)
