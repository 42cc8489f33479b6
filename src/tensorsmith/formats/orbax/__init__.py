"""Orbax's checkpoints, which are folders.

A *tree* is what a checkpointer saves: `pytree.py` reads its structure, and `zarr.py` its arrays, whose chunks are the
values of a key-value store, `stores.py`. A *step* has a folder for each of its *items*, such as `default/`.
A CheckpointManager's root has a folder for each step. `folders.py` tells those three apart.
"""

from __future__ import annotations

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats.base import Input
from tensorsmith.formats.orbax import folders


def sniff(source: Input) -> bool:
    if not source.is_folder:
        return folders.stands_for_tree(source)
    return folders.is_tree(source) or folders.is_step(source) or bool(folders.steps_in(source))


def read(source: Input) -> Checkpoint:
    from tensorsmith.formats.orbax import steps

    return steps.read(source)
