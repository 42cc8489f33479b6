"""What `torch.save` writes, and plain pickles. Parsing (unpickle) is apart from meaning (rebuild)."""

from __future__ import annotations

import re

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats.base import Input
from tensorsmith.formats.pytorch.containers import load_stream, load_zip, pickle_member
from tensorsmith.formats.pytorch.flatten import flatten
from tensorsmith.formats.pytorch.rebuild import Rebuilder, is_foreign

# Protocols 2 to 5 announce themselves. Before those come the legacy magic number in decimal, an
# empty dict or list that is memoised, and a class.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|L119547037146038801333356L|[}\]]q[\0\1]|\([dl]p[01]\n|c[\w.]+\n\w+\n[pq]")
_FRAMEWORKS = ("pt", "tf", "flax", "mlx")


def sniff(source: Input) -> bool:
    if source.archive is not None:
        return pickle_member(source.archive) is not None
    return bool(_PICKLE_START.match(source.head))


def read(source: Input) -> Checkpoint:
    pickle = load_stream(source.storage) if source.archive is None else load_zip(source.archive)
    tensors, metadata, notes = flatten(pickle.root, Rebuilder(str(source.path)))
    if metadata.get("format", "pt") not in _FRAMEWORKS:  # transformers would refuse a file that carried it on
        metadata["format.original"] = metadata.pop("format")
    return source.checkpoint(
        tensors,
        metadata,
        "pytorch",
        framework="pt",
        metadata_in_tree=True,
        foreign_classes=tuple(sorted(map(str, filter(is_foreign, pickle.globals)))),
        notes=notes,
    )
