"""The files of a model's tokenizer, and the tokens that they define."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from tensorsmith.base.scope import Scope
from tensorsmith.base.units import MIB
from tensorsmith.formats.base import Input
from tensorsmith.models.tokenizer_json import TokenizerJson, read_bytes
from tensorsmith.storage.places import Place

# These have the original vocabulary alone, so they stay true when tokens are added.
_ORIGINAL = (
    "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "tekken.json", "vocab.json",
    "vocab.txt", "merges.txt",
)  # fmt: skip
TEMPLATE = "chat_template.jinja"
SETTINGS = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", TEMPLATE)
FILES = (*_ORIGINAL, *SETTINGS)
VOCABULARIES = (*_ORIGINAL, "tokenizer.json")
TEMPLATES_FOLDER = "additional_chat_templates"
PROCESSOR_TEMPLATE = "chat_template.json"
_MOST_TOKENS = 1 << 22


def files_in(folder: Input) -> dict[str, Input]:
    return {name: folder.child(name) for name in folder.names if name in FILES}


def original_files(folder: Input) -> list[str]:
    return [name for name in folder.names if name in _ORIGINAL]


def is_in(folder: Place) -> bool:
    return any(name in VOCABULARIES for name in Input(folder, Scope()).names)


def vocabulary_file(folder: Place, scope: Scope) -> Input | None:
    files = files_in(Input(folder, scope))
    return next((files[name] for name in ("tokenizer.json", "vocab.json", "vocab.txt") if name in files), None)


def are_identical(file: Input, other: Input) -> bool:
    size = file.storage.size
    pieces = ((start, min(MIB, size - start)) for start in range(0, size, MIB))
    return size == other.storage.size and all(file.storage.read(*at) == other.storage.read(*at) for at in pieces)


def _tokens(file: Input) -> Iterator[tuple[int, str, bool]]:
    """Each with its id, and whether it was added. An added one may come twice, and then comes last."""
    if file.path.suffix == ".txt":
        lines = (line.decode("utf-8-sig", "replace") for line in read_bytes(file).splitlines())
        yield from ((id, token, False) for id, token in enumerate(lines))
        return
    document = TokenizerJson(file)
    yield from ((id, token, False) for batch in document.tokens() for token, id in batch.items())
    if file.path.name == "vocab.json":
        return
    try:
        scored = document.outline["model"]["vocab"]  # Unigram's is a list, which stays in the outline
        yield from ((id, token, False) for id, (token, _) in enumerate(scored))
        added = document.outline.get("added_tokens")
        yield from ((int(entry["id"]), str(entry["content"]), True) for entry in added or ())
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise file.error(f"its vocabulary can't be read: {error!r:.100}") from None


class Difference(NamedTuple):
    id: int
    first: str
    second: str
    is_added: bool  # in either


def differences(file: Input, other: Input) -> list[Difference]:
    """The ids that both have, for different tokens. Only one vocabulary is in memory at a time."""
    hashes = [_hashes(file), _hashes(other)]
    ids = {id for id, (a, b) in enumerate(zip(*hashes, strict=False)) if a and b and a != b}
    if not ids:
        return []
    first, second = _tokens_with(ids, file), _tokens_with(ids, other)
    return [Difference(id, first[id][0], second[id][0], first[id][1] or second[id][1]) for id in sorted(ids)]


def _tokens_with(ids: set[int], file: Input) -> dict[int, tuple[str, bool]]:
    return {id: (token, is_added) for id, token, is_added in _tokens(file) if id in ids}


def _hashes(file: Input) -> array[int]:
    """By id. 0 where there is no token."""
    hashes = array("q")
    for id, token, _ in _tokens(file):
        if not 0 <= id < _MOST_TOKENS:
            raise file.error(f"the token {token!r:.80} has the id {id}")
        hashes.frombytes(bytes(hashes.itemsize * max(0, id + 1 - len(hashes))))
        hashes[id] = hash(token) or 1
    return hashes
