"""TensorFlow's checkpoints, SavedModels and frozen graphs, read without TensorFlow.

    checkpoint                        text, which names the latest prefix
    PREFIX.index, PREFIX.data-N-of-M  a tensor bundle (bundle.py), whose index is a LevelDB table (table.py)
    PREFIX, or PREFIX-N-of-M          the older kind, which is one such table (slices.py)
    PREFIX.meta                       a graph without weights
    saved_model.pb, variables/        a graph, and a bundle whose prefix is `variables`
    NAME.pb                           a graph whose weights are constants (graph.py)

Any of these files stands for its whole checkpoint, and so does their folder (finding.py).
"""

from __future__ import annotations

import re

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats.base import Input
from tensorsmith.formats.tensorflow import signs
from tensorsmith.storage.places import Place, names_in

_ANY_SHARD = "-?????-of-"  # in the name that a sharded Saver of the older kind returns


def sniff(source: Input) -> bool:
    return signs.is_own_folder(source) if source.is_folder else signs.is_own_file(source)


def read(source: Input) -> Checkpoint:
    from tensorsmith.formats.tensorflow import finding

    return finding.read(source)


def file_for_prefix(path: Place) -> Place | None:
    """TensorFlow names a checkpoint by what its files start with, such as `model.ckpt-1000`, which is no file."""
    first_shard = re.escape(path.name.replace(_ANY_SHARD, "-00000-of-"))
    pattern = rf"{re.escape(path.name)}(\.index|{signs.DATA_SUFFIX}|-00000-of-\d{{5}})|{first_shard}"
    try:
        names = [name for name in names_in(path.parent) if name != path.name and re.fullmatch(pattern, name)]
    except OSError:
        return None
    return path.parent / min(names, key=lambda name: not name.endswith(".index")) if names else None
