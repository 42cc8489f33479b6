"""Naming every dataset and attribute of a file.

h5py is only ever asked to open one hard link. Given a longer path or any other link, it would follow
external links wherever they lead.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, from_typestr, opaque
from tensorsmith.errors import FormatError, StorageError, some_of
from tensorsmith.formats.base import Input, stored_tensor
from tensorsmith.formats.hdf5.datasets import dataset_tensor
from tensorsmith.formats.hdf5.library import H5PY_ERRORS, File, decode, explaining, h5py
from tensorsmith.formats.unlisted import Unlisted
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.storage.base import InMemory, Storage

_MOST_HOPS = 16  # HDF5's own limit
_LONGEST_SETTING = 64  # elements. An attribute with more numbers is a tensor
Identity: TypeAlias = tuple[File, int]


class _Node(NamedTuple):
    file: File
    id: Any

    @property
    def identity(self) -> Identity:
        return self.file, h5py.h5o.get_info(self.id).addr


class _Content(NamedTuple):
    """What HDF5 says of an object. It is asked once, however many paths lead there."""

    tensor: Tensor | None
    attributes: dict[str, str]
    arrays: dict[str, Tensor]  # the attributes that are arrays of numbers, or opaque bytes
    links: dict[bytes, Identity | Tensor]  # filled as they are first followed. A Tensor stands for a dead end


class _DeadEnd(Exception):
    def __init__(self, problem: str, kind: type[Absent]) -> None:
        self.tensor = Tensor(kind(opaque("link"), problem), Layout.row_major(()))


def _link_names(group: Any) -> list[bytes]:
    names: list[bytes] = []
    is_tracked = group.get_create_plist().get_link_creation_order() & h5py.h5p.CRT_ORDER_TRACKED
    group.links.iterate(names.append, idx_type=h5py.h5.INDEX_CRT_ORDER if is_tracked else h5py.h5.INDEX_NAME)
    return names


def _has_link(node: _Node, name: str) -> bool:
    """A name with a slash might be that of anything further down."""
    return isinstance(node.id, h5py.h5g.GroupID) and ("/" in name or node.id.links.exists(name.encode()))


def _plain(value: object) -> object:
    if isinstance(value, numpy.ndarray | numpy.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str):  # h5py turns what isn't UTF-8 into surrogates, which no writer accepts
        value = value.encode(errors="surrogateescape")
    return decode(value) if isinstance(value, bytes) else value


def _array(value: object, path: str) -> Tensor | None:
    """An attribute's data, unless it is text or a single number. What isn't plain numbers is given as bytes."""
    if not isinstance(value, numpy.ndarray | numpy.void) or value.dtype.kind not in "biufcV" or value.dtype.hasobject:
        return None
    data, dtype = InMemory(path, value.tobytes()), from_typestr(value.dtype.str)
    if dtype.kind == "opaque":
        return stored_tensor(data, 0, DTYPES["uint8"], (data.size,))
    return stored_tensor(data, 0, dtype, value.shape, big_endian=value.dtype.str.startswith(">"))


class Tree:
    def __init__(self, source: Input, storage: Storage) -> None:
        self.tensors: list[tuple[str, Tensor]] = []
        self.metadata: dict[str, str] = {}
        self.notes: list[str] = []
        self._path = source.path
        self._entries = limits.Budget(limits.ENTRIES, source.path)
        self._text_bytes = limits.Budget(limits.HEADER_BYTES, source.path)
        self._deepest = limits.NESTING.value
        self._cycles: list[str] = []
        self._odd_attributes: list[str] = []
        self._unlisted: dict[str, Tensor] = {}
        self._contents: dict[Identity, _Content] = {}
        file = File(source, storage)
        self._files = {os.path.normpath(str(source.path)): file}
        with explaining(source.path):
            root = _Node(file, file.root())
            self._visit(root, root.identity, "", ())
        for each in self._files.values():
            each.finish_listing()
        if self._cycles:
            self.notes.append(f"the links {some_of(self._cycles)}, which lead back to a group that holds them")
        if self._unlisted:
            note = f"the arrays in the attributes {some_of(list(self._unlisted))}, other than as metadata"
            self.notes.append(Unlisted.of(note, self._unlisted))
        if self._odd_attributes:
            self.notes.append(
                f"the attributes {some_of(self._odd_attributes)}, which are damaged or can't be put as text"
            )

    def _content(self, node: _Node, prefix: str) -> _Content:
        attributes, arrays = self._attributes(node, prefix)
        tensor = None
        if isinstance(node.id, h5py.h5d.DatasetID):
            tensor = dataset_tensor(node.file, node.id, attributes.get("dtype"))
            if tensor.dtype == "bfloat16" and attributes.get("dtype") == "bfloat16":
                del attributes["dtype"]
        return _Content(tensor, attributes, arrays, {})

    def _children(
        self, node: _Node | None, content: _Content
    ) -> Iterator[tuple[bytes, _Node | None, Identity | Tensor]]:
        """Each link, the node that it leads to unless that was visited before, and its target."""
        if node is None:
            yield from ((link, None, target) for link, target in content.links.items())
            return
        if not isinstance(node.id, h5py.h5g.GroupID):
            return
        for link in _link_names(node.id):
            try:
                child = self._follow(node, link, iter(range(_MOST_HOPS)))
            except _DeadEnd as end:
                yield link, None, content.links.setdefault(link, end.tensor)
            else:
                identity = content.links[link] = child.identity
                yield link, None if identity in self._contents else child, identity

    def _visit(self, node: _Node | None, identity: Identity, name: str, ancestors: tuple[Identity, ...]) -> None:
        """`node` is None for an object that was visited before."""
        if len(ancestors) > self._deepest:
            raise limits.NESTING.refusal(self._path)
        if identity in ancestors:
            self._cycles.append(name)
            return
        prefix = f"{name}/" if name else ""
        if node is not None:
            self._contents[identity] = self._content(node, prefix)
        tensor, attributes, arrays, _ = content = self._contents[identity]
        if tensor is not None:
            self.tensors.append((name, tensor))
        self.metadata.update((self._named(prefix + key), text) for key, text in attributes.items())
        for key, array in arrays.items():
            if key in attributes and array.size <= _LONGEST_SETTING and array.dtype.kind in ("int", "bool"):
                continue  # a version or a shape
            if key in attributes or array.size <= _LONGEST_SETTING:
                self._unlisted[prefix + key] = array
            else:
                self.tensors.append((self._named(prefix + key), array))
        for link, child, target in self._children(node, content):
            if isinstance(target, Tensor):
                self.tensors.append((self._named(prefix + decode(link)), target))
            else:
                self._visit(child, target, self._named(prefix + decode(link)), (*ancestors, identity))

    def _named(self, name: str) -> str:
        self._entries.spend()
        self._text_bytes.spend(len(name))
        return name

    def _attributes(self, node: _Node, prefix: str) -> tuple[dict[str, str], dict[str, Tensor]]:
        """As text, and as arrays. A long array of numbers gets no text, unless a link has taken its name."""
        if not h5py.h5a.get_num_attrs(node.id):
            return {}, {}
        found, arrays = {}, {}
        attributes = h5py.HLObject(node.id).attrs
        for key in attributes:
            try:
                limits.HEADER_BYTES.check(h5py.h5a.get_info(attributes.get_id(key)).data_size, self._path)
                name, value = str(_plain(key)), attributes[key]
                if (array := _array(value, str(self._path))) is not None:
                    arrays[name] = array
                    if array.size > _LONGEST_SETTING and value.dtype.kind != "V" and not _has_link(node, name):
                        continue
                value = _plain(value)
                found[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            except H5PY_ERRORS:
                self._odd_attributes.append(f"{prefix}{_plain(key)}")
        return found, arrays

    def _follow(self, group: _Node, link: bytes, hops: Iterator[int]) -> _Node:
        if b"/" in link:
            raise FormatError(f"{self._path}: the file is damaged: the link {decode(link)!r} has a '/' in its name")
        kind = group.id.links.get_info(link).type
        if kind == h5py.h5l.TYPE_HARD:
            return _Node(group.file, h5py.h5o.open(group.id, link))
        if next(hops, None) is None:
            raise _DeadEnd(f"it is a link that leads in a circle, or through more than {_MOST_HOPS} others", Absent)
        if kind == h5py.h5l.TYPE_SOFT:
            path = group.id.links.get_val(link)
            start = _Node(group.file, group.file.root()) if path.startswith(b"/") else group
            if (target := self._resolve(start, path, hops)) is None:
                raise _DeadEnd(f"it is a link to {decode(path)!r}, which doesn't exist", Absent)
            return target
        if kind != h5py.h5l.TYPE_EXTERNAL:
            raise _DeadEnd("it is a kind of link that only the program which wrote it can follow", Absent)
        file_name, path = group.id.links.get_val(link)
        file = self._beside(group.file, os.fsdecode(file_name))
        if (target := self._resolve(_Node(file, file.root()), path, hops)) is None:
            raise _DeadEnd(f"it is an external link to {decode(path)!r}, which {file.storage.path} lacks", Broken)
        return target

    def _resolve(self, node: _Node, path: bytes, hops: Iterator[int]) -> _Node | None:
        for link in path.split(b"/"):
            if link not in (b"", b"."):
                if not isinstance(node.id, h5py.h5g.GroupID) or not node.id.links.exists(link):
                    return None
                node = self._follow(node, link, hops)
        return node

    def _beside(self, file: File, name: str) -> File:
        try:
            other = file.source.child(name)
            if (key := os.path.normpath(str(other.path))) not in self._files:
                self._files[key] = File(other, other.storage)
        except (FormatError, StorageError) as error:
            cause = str(error).removeprefix(f"{self._path}: ").rstrip(".")
            raise _DeadEnd(f"it is an external link, and {cause}", Broken) from error
        return self._files[key]
