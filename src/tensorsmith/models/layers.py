"""A model's stacks of layers, which are found by the first number in each name."""

from __future__ import annotations

import re
from collections.abc import Iterable

LAYER = re.compile(r"(.*?\.)(\d+)\.")  # the stack, and the place in it
_ROLES = {"decoder": "decoder", "vision": "vision", "visual": "vision", "audio": "audio", "single": "single"}
# Buffers that older versions saved, and that a library computes.
_COMPUTED = r".*\.(inv_freq|position_ids|token_type_ids|masked_bias|attn\.bias|attention\.bias|causal_mask)"


def stacks_of(names: Iterable[str]) -> dict[str, set[int]]:
    """The numbers of each one's layers, by the start of their names."""
    stacks: dict[str, set[int]] = {}
    for match in filter(None, map(LAYER.match, names)):
        stacks.setdefault(match[1], set()).add(int(match[2]))
    return stacks


def role_of(text: str) -> str | None:
    """Of a stack, or of a config's key that counts one. None for the main stack."""
    return next((role for word, role in _ROLES.items() if word in text), None)


def is_computed(name: str) -> bool:
    return bool(re.fullmatch(_COMPUTED, name))
