"""Whether a folder is a tree, a step or a manager's root. Every folder is asked, so the names come first."""

from __future__ import annotations

import re

from tensorsmith.formats.base import Input
from tensorsmith.formats.messagepack import ARRAYS, MAPS
from tensorsmith.formats.names import WEIGHTS, visible_names

STRUCTURE, MANIFEST, AGGREGATE = "_METADATA", "manifest.ocdbt", "checkpoint"
MANIFEST_MAGIC = b"\x0c\xdb\x3a\x2a"
STEP_METADATA = "_CHECKPOINT_METADATA"
UNFINISHED = ".orbax-checkpoint-tmp"  # in a folder's name until its save is done

_STEP = r"(.+_)?(\d+(?:\.\d+)?)(?:\.orbax-checkpoint-tmp.*)?"  # Flax takes a float as a step too
_PROCESS = "ocdbt.process_"  # starts the name of a database that has one process's share of a tree


def stands_for_tree(file: Input) -> bool:
    """Whether it is one of the files from which the rest of a tree is found."""
    name = file.path.name
    if name == STRUCTURE:
        return b'"tree_metadata"' in file.head
    if name == MANIFEST:
        return file.head.startswith(MANIFEST_MAGIC) and not file.path.parent.name.startswith(_PROCESS)
    # TensorFlow's file of this name is text, and a pickle starts as an empty map would.
    return name == AGGREGATE and bool(file.head) and file.head[0] in {*MAPS, *ARRAYS} - {0x80}


def _has_other_weights(folder: Input) -> bool:
    return any(map(WEIGHTS.search, folder.names))


def is_tree(folder: Input) -> bool:
    if STRUCTURE in folder.names or MANIFEST in folder.names:
        return not folder.path.name.startswith(_PROCESS)
    return AGGREGATE in folder.names and not _has_other_weights(folder) and stands_for_tree(folder.child(AGGREGATE))


def is_step(folder: Input) -> bool:
    """Older releases leave no mark on a step."""
    if STEP_METADATA in folder.names or UNFINISHED in folder.path.name:
        return True
    if _has_other_weights(folder) or not ("default" in folder.names or re.fullmatch(_STEP, folder.path.name)):
        return False
    items = (name for name in visible_names(folder) if not re.fullmatch(_STEP, name))
    return any(is_tree(folder.child(name)) for name in items)


def steps_in(root: Input) -> list[str]:
    """The names of its steps, finished or not, the latest last."""
    if _has_other_weights(root):
        return []
    numbers = {name: float(match[2]) for name in visible_names(root) if (match := re.fullmatch(_STEP, name))}
    names = sorted(numbers, key=numbers.__getitem__)
    return names if _are_steps(root, names) else []


def _are_steps(root: Input, names: list[str]) -> bool:
    ends = map(root.child, names[:1] + names[-1:])  # a remote folder may have thousands, and each takes a request
    return any(is_tree(end) or is_step(end) for end in ends)


def without_lookalikes(root: Input, names: list[str]) -> list[str]:
    """Logs and plots beside the steps may be numbered too, but under a prefix of their own."""
    series: dict[str, list[str]] = {}
    for name in names:
        series.setdefault(re.sub(_STEP, r"\1", name, count=1), []).append(name)
    steps = {name for each in series.values() if _are_steps(root, each) for name in each}
    return [name for name in names if name in steps]
