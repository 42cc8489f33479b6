"""What `flax.serialization` writes: one MessagePack tree, whose arrays are values of extension types.

It has no signature, so a file is Flax's if it parses as far as an array.
"""

from __future__ import annotations

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats import messagepack
from tensorsmith.formats.base import Input

_FIRST_TAGS = {*messagepack.MAPS, *messagepack.ARRAYS, *messagepack.EXTENSIONS, *messagepack.FIXED_EXTENSIONS}


def sniff(source: Input) -> bool:
    if not source.head or source.head[0] not in _FIRST_TAGS:
        return False
    from tensorsmith.formats.flax import serialization

    return serialization.has_array(source.storage)


def read(source: Input) -> Checkpoint:
    from tensorsmith.formats.flax import serialization, trees

    tree, notes = serialization.parse(source.storage)
    return trees.checkpoint(source, tree, "flax", notes)
