"""llama-quantize's mixes: which block type each kind of matrix gets. The facts are those of its llama-quant.cpp."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tensorsmith.errors import ArgumentError, suggestion


class Traits(NamedTuple):
    """Of a whole job."""

    is_falcon: bool
    is_70b: bool
    experts: int
    heads_per_group: int
    has_imatrix: bool


class Position(NamedTuple):
    """Where a matrix is among those of its kind, which is usually its layer."""

    number: int
    total: int
    traits: Traits


Condition: TypeAlias = Callable[[Position], bool]


def _first(count: int) -> Condition:
    return lambda at: at.number < count


def _first_sixteenth(at: Position) -> bool:
    return at.number < at.total // 16


def _first_eighth(at: Position) -> bool:
    return at.number < at.total // 8


def _favoured(at: Position) -> bool:
    """The first and the last eighth, and every third between them."""
    return _first_eighth(at) or at.number >= 7 * at.total // 8 or (at.number - at.total // 8) % 3 == 2


def _falcon(at: Position) -> bool:
    return at.traits.is_falcon


def _not_falcon(at: Position) -> bool:
    return not at.traits.is_falcon


def _eight_experts(at: Position) -> bool:
    return at.traits.experts == 8


def _grouped_heads(at: Position) -> bool:
    return at.traits.heads_per_group >= 4


def _imatrix(at: Position) -> bool:
    return at.traits.has_imatrix


def _no_imatrix(at: Position) -> bool:
    return not at.traits.has_imatrix


class Mix(NamedTuple):
    name: str
    usual_type: str
    file_type: int  # its number in `general.file_type`


MIXES = {
    mix.name: mix
    for mix in (
        Mix("q2_k", "q2_k", 10),
        Mix("q2_k_s", "q2_k", 21),
        Mix("q3_k_s", "q3_k", 11),
        Mix("q3_k_m", "q3_k", 12),
        Mix("q3_k_l", "q3_k", 13),
        Mix("q4_k_s", "q4_k", 14),
        Mix("q4_k_m", "q4_k", 15),
        Mix("q5_k_s", "q5_k", 16),
        Mix("q5_k_m", "q5_k", 17),
        Mix("q6_k", "q6_k", 18),
        Mix("iq4_xs", "iq4_xs", 30),
        Mix("iq4_nl", "iq4_nl", 25),
        Mix("q4_0", "q4_0", 2),
        Mix("q4_1", "q4_1", 3),
        Mix("q5_0", "q5_0", 8),
        Mix("q5_1", "q5_1", 9),
        Mix("q8_0", "q8_0", 7),
    )
}
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
UNIFORM = ("q8_0", "q4_0")  # which are plain block types unless a target is given
BLOCK_TYPES = tuple(dict.fromkeys(mix.usual_type for mix in MIXES.values()))
_LACKING = (
    "q1_0", "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "iq3_s", "iq3_m",
    "tq1_0", "tq2_0", "mxfp4_moe",
)  # fmt: skip

_ALL = " ".join(MIXES)
# For each kind of matrix, rows of the mixes, the type and its conditions. The first row that applies decides.
_RULES: dict[str, Sequence[tuple[str, str, Sequence[Condition]]]] = {
    "output": (
        ("q8_0", "q8_0", []),
        (_ALL, "q8_0", [_falcon]),
        (_ALL, "q6_k", []),
    ),
    "attn_k": ((_ALL, "q8_0", [_eight_experts]),),
    "attn_v": (
        (_ALL, "q8_0", [_eight_experts]),
        ("q2_k q2_k_s", "q4_k", [_grouped_heads]),
        ("q2_k", "q3_k", []),
        ("q3_k_m", "q5_k", [_first(2)]),
        ("q3_k_m", "q4_k", []),
        ("q3_k_l", "q5_k", []),
        ("q4_k_s", "q5_k", [_first(4)]),
        ("q4_k_m q5_k_m", "q6_k", [_favoured]),
        ("iq4_xs iq4_nl", "q5_k", [_grouped_heads]),
    ),
    "attn_output": (
        ("q2_k q3_k_s q3_k_m q4_k_s q4_k_m iq4_xs iq4_nl", "q5_k", [_eight_experts, _not_falcon]),
        ("q3_k_l", "q4_k", [_falcon]),
        ("q3_k_l", "q3_k", [_eight_experts]),
        ("q3_k_l", "q5_k", []),
        ("q3_k_m", "q4_k", [_not_falcon]),
        ("q2_k", "q3_k", [_not_falcon]),
    ),
    "ffn_down": (
        ("q2_k", "q3_k", []),
        ("q2_k_s", "q4_k", [_first_eighth]),
        ("q3_k_m", "q5_k", [_first_sixteenth]),
        ("q3_k_m", "q4_k", [_not_falcon]),
        ("q3_k_m", "q4_k", [_favoured]),
        ("q3_k_l", "q4_k", [_falcon]),
        ("q3_k_l", "q5_k", []),
        ("q4_k_s", "q5_k", [_first_eighth, _not_falcon]),
        ("q4_k_m", "q6_k", [_first_sixteenth]),
        ("q4_k_m", "q5_k", [_favoured, _falcon]),
        ("q4_k_m q5_k_m", "q6_k", [_favoured]),
        ("iq4_xs iq4_nl", "q5_k", [_first_eighth, _no_imatrix]),
        ("q4_0", "q4_1", [_first_eighth, _imatrix]),
        ("q5_0", "q5_1", [_first_eighth, _imatrix]),
    ),
}
# For rows that are no multiple of 256. These have blocks of 32.
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"}


def type_for(mix: Mix, kind: str, position: Position) -> str:
    chosen = mix.usual_type
    for mixes, block_type, conditions in _RULES.get(kind, ()):
        if mix.name in mixes.split() and all(holds(position) for holds in conditions):
            chosen = block_type
            break
    is_cheap_to_raise = kind == "attn_v" and position.traits.is_70b  # where eight heads share it
    return "q5_k" if is_cheap_to_raise and chosen in ("q3_k", "q4_k") else chosen


def nearest_to_uniform(block_type: str) -> Mix:
    return MIXES.get(block_type) or MIXES[f"{block_type}_s"]


def is_for_gguf(scheme: str) -> bool:
    return scheme in MIXES or scheme in _LACKING


def refuse_unknown(scheme: str) -> None:
    if scheme in MIXES:
        return
    listing = f"In GGUF, tensorsmith quantises to {', '.join(MIXES)}."
    if scheme in _LACKING:
        raise ArgumentError(
            f"{scheme} is a mix of llama-quantize's that tensorsmith can't write. {listing} "
            f"For {scheme}, convert with --target llama.cpp alone, and give the result to llama-quantize."
        )
    raise ArgumentError(f"there is no mix {scheme!r}.{suggestion(scheme, MIXES)} {listing}")
