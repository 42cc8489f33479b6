"""What `torch.save` writes, and plain pickles. Parsing (unpickle) is apart from meaning (rebuild)."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.stored import stored_under
from tensorsmith.core.tensor import Tensor
from tensorsmith.formats.base import Input
from tensorsmith.formats.pytorch.containers import Saved, load_stream, load_zip, pickle_member
from tensorsmith.formats.pytorch.flatten import flatten
from tensorsmith.formats.pytorch.rebuild import Rebuilder, is_foreign
from tensorsmith.units import counted, format_size

# Protocols 2 to 5 announce themselves. Before those come the legacy magic number in decimal, an
# empty dict or list that is memoised, and a class.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|L119547037146038801333356L|[}\]]q[\0\1]|\([dl]p[01]\n|c[\w.]+\n\w+\n[pq]")
_DCP_INDEX = re.compile(rb"\x80.{2,12}torch\.distributed\.checkpoint\.metadata.{1,3}Metadata", re.DOTALL)
_FRAMEWORKS = ("pt", "tf", "flax", "mlx")


def is_dcp_file(source: Input) -> bool:
    """The index or a data file of torch.distributed.checkpoint. Neither means anything without the other."""
    return bool(_DCP_INDEX.match(source.head)) or (source.path.suffix == ".distcp" and not source.is_folder)


def _is_tar(source: Input) -> bool:
    return source.head[257:262] == b"ustar" and not _PICKLE_START.match(source.head)


def sniff(source: Input) -> bool:
    if is_dcp_file(source):
        return False
    if source.archive is not None:
        return pickle_member(source.archive) is not None
    return bool(_PICKLE_START.match(source.head)) or _is_tar(source)


def read(source: Input) -> Checkpoint:
    if source.archive is not None:
        saved = load_zip(source.archive)
    elif _is_tar(source):
        from tensorsmith.formats.pytorch.tar import load_tar

        saved = load_tar(source.storage)
    else:
        saved = load_stream(source.storage)
    rebuilder = Rebuilder(str(source.path))
    tensors, metadata, notes = flatten(saved.pickle.root, rebuilder)
    tensors += flatten({f"CONSTANTS.c{n}": each for n, each in enumerate(saved.constants)}, rebuilder).tensors
    return source.checkpoint(
        tensors,
        portable(metadata),
        "pytorch",
        framework="pt",
        metadata_in_tree=True,
        foreign_classes=tuple(sorted(map(str, filter(is_foreign, saved.pickle.globals)))),
        notes=(*notes, *_unaccounted(saved, [tensor for _, tensor in tensors])),
    )


def portable(metadata: dict[str, str]) -> dict[str, str]:
    """transformers would refuse a file that carried on a `format` of the user's own."""
    if metadata.get("format", "pt") in _FRAMEWORKS:
        return metadata
    return {"format.original" if key == "format" else key: value for key, value in metadata.items()}


def _unaccounted(saved: Saved, tensors: list[Tensor]) -> Iterator[str]:
    """A last guard against losing data unnoticed, wherever in the object graph it was hidden."""
    named = {stored.storage for tensor in tensors for stored in stored_under(tensor.source)}
    unnamed = [storage for storage in saved.storages if storage.size and storage.data not in named]
    if unnamed and not any(tensor.source.problem for tensor in tensors):
        size = format_size(sum(storage.nbytes for storage in unnamed))
        yield f"{counted(len(unnamed), 'storage')} ({size}) of tensors that have no name, such as dict keys"
    if saved.other_bytes:
        yield f"{format_size(saved.other_bytes)} of the file that is not part of the saved object"
