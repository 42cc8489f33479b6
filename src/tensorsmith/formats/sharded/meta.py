"""Meta's Llama releases: `consolidated.NN.pth` for each rank of tensor parallelism, and `params.json`.

Every file has every name, and records nothing of the split. `params.json` gives each tensor's whole shape, so the axis
is the one along which a piece falls short of that. A lone `consolidated.00.pth` is an ordinary PyTorch file.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorsmith.base import limits
from tensorsmith.base.layout import Shape
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import some_of
from tensorsmith.formats import pytorch
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.names import INDEX, OTHER_MODELS_NOTE, model_names
from tensorsmith.formats.partial import META_FILE
from tensorsmith.formats.sharded.cover import assembled, broken, refused
from tensorsmith.formats.sharded.files import missing_ranks, unsupported, zip_member_of
from tensorsmith.formats.sharded.meta_params import EMBEDDING, PARAMS, QUERY, RELEASE_ADVICE, Params, contradiction
from tensorsmith.sources.mosaic import Piece

_LIBRARY_FILE = r"(pytorch_|diffusion_pytorch_|adapter_)?model[-.].*(safetensors|bin)"  # the folder stands for that
_CHECKSUMS = "checklist.chk"  # of the ranks' files, so it goes into no output


def _rank_files(folder: Input) -> list[re.Match[str]]:
    matches = (re.fullmatch(META_FILE, name) for name in folder.names if name.startswith("consolidated."))
    return [match for match in matches if match]


def sniff(source: Input) -> bool:
    if not any(int(match[1]) for match in _rank_files(source)):
        return False
    return not any(INDEX.search(name) or re.fullmatch(_LIBRARY_FILE, name) for name in source.names)


def read(source: Input) -> Checkpoint:
    files = _files_by_rank(source)
    _require_ranks(source, files, max(files) + 1)
    params = Params.read(source)
    ranks = [_read_rank(source.child(name)) for name in files.values()]
    _require_same_names(source, ranks)
    params.require_layers(ranks[0])
    world = params.world_size(ranks[0][QUERY].shape)
    if world == 1:
        raise unsupported(source, f"by {PARAMS}, each file has the whole of {QUERY!r}. Name the one to read.")
    if world < len(ranks):
        raise contradiction(source, f"it makes {QUERY} one of {world} pieces, and there are {len(ranks)} files")
    _require_ranks(source, files, world)
    joiner = _Joiner(source, params.with_vocabulary(ranks[0][EMBEDDING].shape, world))
    tensors = [(name, joiner.whole(name, [rank[name] for rank in ranks])) for name in ranks[0]]

    notes = list(dict.fromkeys(note for rank in ranks for note in rank.origin.notes))
    if joiner.varying:
        notes.append(f"the values of {some_of(joiner.varying)} on ranks other than 0, which differ")
    if others := [name for name in model_names(source) if name not in files.values()]:
        notes.append(f"{OTHER_MODELS_NOTE} {some_of(others)}")
    # With that config, transformers would load an output folder, find none of its names, and make up the weights.
    has_config = "config.json" in source.names
    if has_config:
        notes.append(
            f"config.json, which doesn't describe tensors with Meta's names, and with it {PARAMS} and the rest"
        )
    return source.checkpoint(
        tensors,
        ranks[0].metadata,
        "meta",
        framework="pt",
        folder=None if has_config else source.path,
        shards=tuple(source.path / name for name in source.names if name in (*files.values(), _CHECKSUMS)),
        metadata_in_tree=True,
        foreign_classes=tuple(sorted({name for rank in ranks for name in rank.origin.foreign_classes})),
        notes=tuple(notes),
    )


def _files_by_rank(folder: Input) -> dict[int, str]:
    matches = _rank_files(folder)
    files = dict(sorted((int(match[1]), match[0]) for match in matches))
    if len(files) < len(matches) or len({match[2] for match in matches}) > 1:
        raise folder.error("the folder mixes the consolidated files of two saves. Move each to its own folder.")
    return files


def _require_ranks(folder: Input, files: dict[int, str], world: int) -> None:
    limits.ENTRIES.check(world, folder.path)
    extension = files[max(files)].rpartition(".")[2]
    if missing := {rank: f"consolidated.{rank:02}.{extension}" for rank in range(world) if rank not in files}:
        raise folder.error(f"{missing_ranks(missing)}. Every matrix needs a piece from each rank, so fetch them all.")


def _read_rank(file: Input) -> Checkpoint:
    with parsing(file.path):
        if not pytorch.sniff(file):
            from tensorsmith.formats.unknown import diagnose

            raise file.error(diagnose(file))
        return pytorch.read(file)


def _require_same_names(folder: Input, ranks: Sequence[Checkpoint]) -> None:
    for number, rank in enumerate(ranks):
        if odd := sorted(set(rank).symmetric_difference(ranks[0])):
            raise folder.error(
                f"only one of ranks 0 and {number} has {some_of(odd)}, so the files aren't one model's pieces. "
                f"{RELEASE_ADVICE}"
            )


def _differ(copies: Sequence[Tensor]) -> bool:
    """Going by the zip's checksums, so that nothing is read. That of a storage with other tensors says nothing."""
    checksums = set()
    for copy in copies:
        member = zip_member_of(copy.source)
        if member and member.size == copy.nbytes and copy.is_contiguous:
            checksums.add(member.crc)
    return len(checksums) > 1


class _Joiner:
    def __init__(self, folder: Input, params: Params) -> None:
        self._folder, self._params = folder, params
        self.varying: list[str] = []

    def whole(self, name: str, pieces: Sequence[Tensor]) -> Tensor:
        dtype, extent = pieces[0].dtype, pieces[0].shape
        for rank, piece in enumerate(pieces):
            if piece.source.problem:
                return broken(dtype, extent, f"on rank {rank}, {piece.source.problem}")
            if (piece.dtype, piece.shape) != (dtype, extent):
                raise self._folder.error(
                    f"{name!r} is {dtype} {extent} on rank 0 and {piece.dtype} {piece.shape} on rank {rank}. "
                    f"The folder may mix the files of different models."
                )
        shape = extent if name.endswith("rope.freqs") else self._params.shape_of(name)
        if shape is None:
            return refused(dtype, extent, "it is no part of Meta's Llama, so nothing says how its pieces fit together")
        if dtype.kind != "float" or dtype.itemsize < 2:
            raise unsupported(self._folder, f"{name!r} is quantised to {dtype}, which isn't joined. {RELEASE_ADVICE}")
        if shape == extent and len(shape) < 2:
            if _differ(pieces):
                self.varying.append(name)
            return pieces[0]
        return self._joined(name, shape, pieces)

    def _joined(self, name: str, shape: Shape, pieces: Sequence[Tensor]) -> Tensor:
        extent = pieces[0].shape
        copies = len(pieces) if shape == extent else self._params.copies_of(name, len(pieces))
        distinct = pieces[::copies]
        axis = _cut_axis(shape, extent, len(distinct))
        if axis is None:
            raise contradiction(self._folder, f"it makes {name!r} {shape}, and {len(pieces)} ranks each have {extent}")
        if any(_differ(pieces[start : start + copies]) for start in range(0, len(pieces), copies)):
            raise contradiction(self._folder, f"by it, ranks repeat their pieces of {name!r}, and those differ")
        placed = [
            Piece(tuple(number * length if each == axis else 0 for each, length in enumerate(extent)), piece)
            for number, piece in enumerate(distinct)
        ]
        return assembled(pieces[0].dtype, shape, placed)


def _cut_axis(shape: Shape, extent: Shape, count: int) -> int | None:
    """That along which `count` pieces make the shape. For several pieces there can't be two."""
    for axis, length in enumerate(extent):
        if (*extent[:axis], length * count, *extent[axis + 1 :]) == shape:
            return axis
    return None
