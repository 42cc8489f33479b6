"""All that one file holds: `pickle.dump` and `torch.save` can be called again and again on an open file.

The object that their own loaders give keeps its names: the first pickle, or the last zip. Each of
the others is named after its position in the file, as `object_1`, or `tensor_1` if it is a bare tensor.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import opaque
from tensorsmith.errors import FormatError, UnknownFormatError
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.pytorch import joblib
from tensorsmith.formats.pytorch.containers import (
    Saved,
    foreign_members,
    load_stream,
    load_zip,
    pickle_member,
    root_folder,
)
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.pytorch.records import Annotated
from tensorsmith.formats.unlisted import other_members, stray_bytes
from tensorsmith.sources.source import Broken
from tensorsmith.storage.base import Storage
from tensorsmith.storage.tar import is_tar

if TYPE_CHECKING:
    from tensorsmith.storage.archive import Archive

# Protocols 2 to 5 announce themselves. Before those come the legacy magic number in decimal, an
# empty dict or list that is memoised, and a class. Last is the header that joblib once gave to a compressed pickle.
PICKLE_START = re.compile(
    rb"\x80[\x02-\x05]|L119547037146038801333356L|[}\]]q[\0\1]|\([dl]p[01]\n|c[\w.]+\n\w+\n[pq]|ZF0x[0-9a-f]+L? "
)
_NEXT_IN_PROTOCOL_0 = re.compile(rb"(\([dl]p|g)\d+\n")  # from a Pickler whose memo is in use already
_ZIP_START = b"PK\3\4"
_STRAY = "of the file that is not part of the saved object"
_SIGNATURE_BYTES = 256
_STEPS_OF_AN_OBJECT = 100


class Objects:
    """The saved objects of a file, in its order. A Broken tensor stands for an appended one that is damaged."""

    def __init__(self, source: Input, steps: limits.Budget) -> None:
        self.notes: list[str] = []
        self._found: list[Saved | Tensor] = []
        self._steps = steps
        self._memo: dict[int, Any] = {}
        self._has_one_pickler = False
        if source.archive is not None:
            self._main = self._add_zips(source.archive)
        elif source.head.startswith(b"ZF"):
            raise UnknownFormatError(
                f"{source.path}: this is the compressed format of joblib before 0.10, which tensorsmith doesn't read. "
                f"{joblib.SAVE_AGAIN}."
            )
        elif is_tar(source.head):
            from tensorsmith.formats.pytorch.tar import load_tar

            self._main = load_tar(source.storage)
            self._found.append(self._main)
        else:
            self._main = load_stream(source.storage, steps, self._memo)
            self._found.append(self._main)
            self._add_appended(source.storage, source.storage.size - self._main.trailing_bytes)

    @property
    def saved(self) -> list[Saved]:
        return [each for each in self._found if isinstance(each, Saved)]

    def root(self, rebuilder: Rebuilder) -> Any:
        """One graph that has them all."""
        others = _constants(self._main)
        for position, found in enumerate(self._found):
            if isinstance(found, Tensor):
                others[f"object_{position}"] = found
            elif found is not self._main:
                is_bare = isinstance(rebuilder.meaning(found.pickle.root), Tensor)
                label = f"tensor_{position}" if is_bare else f"object_{position}"
                others[label] = Annotated(found.pickle.root, _constants(found))
        return Annotated(self._main.pickle.root, others) if others else self._main.pickle.root

    def _add_appended(self, file: Storage, offset: int, *, may_be_zip: bool = True) -> None:
        while offset < file.size:
            self._steps.spend(_STEPS_OF_AN_OBJECT)
            rest = file.window(offset, file.size - offset)
            head = rest.read(0, min(rest.size, _SIGNATURE_BYTES))
            try:
                with parsing(file.path):
                    if may_be_zip and head.startswith(_ZIP_START):
                        self._add_zips(_archive(rest))
                        return
                    if not (PICKLE_START.match(head) or _NEXT_IN_PROTOCOL_0.match(head)):
                        self.notes += stray_bytes(file, offset, _STRAY)
                        return
                    saved = self._next_stream(rest)
            except limits.LimitError:
                raise
            except FormatError as error:
                cause = str(error).removeprefix(f"{file.path}: ").rstrip(".")
                problem = f"it was appended at byte {offset:,}, and {cause}"
                self._found.append(Tensor(Broken(opaque("unknown"), problem), Layout((), ())))
                return
            self._found.append(saved)
            offset = file.size - saved.trailing_bytes

    def _next_stream(self, rest: Storage) -> Saved:
        """A Pickler that dumps twice refers back to what it wrote before. Only such a reference shows that it did."""
        if not self._has_one_pickler:
            memo: dict[int, Any] = {}
            try:
                saved = load_stream(rest, self._steps, memo)
            except (LookupError, TypeError, AttributeError):
                self._has_one_pickler = True
            else:
                self._memo = memo
                return saved
        return load_stream(rest, self._steps, self._memo)

    def _add_zips(self, last: Archive) -> Saved:
        """A zip is found from its end, so they are found from last to first. Gives the last one's object."""
        archives = [last]
        while earlier := self._zip_before(archives[-1], last.storage):
            archives.append(earlier)
        for archive in reversed(archives):
            saved = load_zip(archive, self._steps)
            self._found.append(saved)
            self.notes += other_members(archive, foreign_members(archive), "the saved object", root_folder(archive))
            self._add_appended(archive.storage, archive.end, may_be_zip=False)
        return saved

    def _zip_before(self, archive: Archive, file: Storage) -> Archive | None:
        if archive.start <= 0:
            return None
        before = file.window(0, archive.start)
        self._steps.spend(_STEPS_OF_AN_OBJECT)
        try:
            earlier = _archive(before)
            if pickle_member(earlier) is not None:
                return earlier
        except limits.LimitError:
            raise
        except FormatError:
            pass
        self.notes += stray_bytes(before, 0, _STRAY)
        return None


def _archive(storage: Storage) -> Archive:
    from tensorsmith.storage.archive import Archive

    return Archive(storage)


def _constants(saved: Saved) -> dict[str, Any]:
    return {f"CONSTANTS.c{number}": each for number, each in enumerate(saved.constants)}
