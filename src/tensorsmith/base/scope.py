"""A tree of ownership. Closing a scope closes all that it holds, and counts memory on the way."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, Self, TypeVar

from tensorsmith.base.units import format_size
from tensorsmith.errors import ArgumentError, ClosedError, MemoryLimitError, TensorsmithError


class Closeable(Protocol):
    def close(self) -> object: ...


class Handle:
    """An object that users pass to a scope, while the scope holds what is behind it."""

    __slots__ = ()

    def _resources(self) -> Sequence[Closeable]:
        raise NotImplementedError


class Charged:
    """A resource whose bytes count against its scope's limit."""

    __slots__ = ()
    nbytes: int


Resource = TypeVar("Resource", bound=Closeable)


class _Holding(NamedTuple):
    resource: Closeable
    lenders: tuple[Scope | None, ...]  # where it goes back to, the latest last


# One lock for all trees: a move touches two of them, and nothing slow happens under it.
_lock = threading.RLock()
# By id(), which is sound because an owner keeps what it owns alive.
_owners: weakref.WeakValueDictionary[int, Scope] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count(1)


@contextmanager
def closing_on_error(resource: Resource) -> Iterator[Resource]:
    try:
        yield resource
    except BaseException:
        resource.close()
        raise


def owner_of(resource: Closeable) -> Scope | None:
    return _owners.get(id(resource))


def disown(resource: Closeable) -> None:
    """Take a resource from its owner, if it has one, without closing it."""
    with _lock:
        _move([resource], None)


def _behind(resource: Closeable) -> Sequence[Closeable]:
    if isinstance(resource, Handle):
        return resource._resources()
    if not callable(getattr(resource, "close", None)):
        raise ArgumentError(f"a manager can hold only what has a close() method, not {type(resource).__name__}")
    return [resource]


def _charge_of(resource: Closeable) -> int:
    if isinstance(resource, Scope):
        return resource._live_bytes
    return resource.nbytes if isinstance(resource, Charged) else 0


def _lineage(scope: Scope | None) -> Iterator[Scope]:
    while scope is not None:
        yield scope
        scope = owner_of(scope)


def _move(resources: Sequence[Closeable], target: Scope | None, lenders: tuple[Scope | None, ...] = ()) -> None:
    for resource in resources:
        charge, previous = _charge_of(resource), _owners.pop(id(resource), None)
        if previous is not None:
            del previous._holdings[id(resource)]
        for scope in _lineage(previous):
            scope._live_bytes -= charge
        if target is not None:
            target._holdings[id(resource)] = _Holding(resource, lenders)
            _owners[id(resource)] = target
        for scope in _lineage(target):
            scope._live_bytes += charge
            scope._peak_bytes = max(scope._peak_bytes, scope._live_bytes)
        if isinstance(resource, Scope) and resource.is_open:
            resource._parent = target


class Scope:
    """Safe to use from several threads. One that is dropped unclosed leaves its holdings to the collector."""

    def __init__(self, limit: int | None = None) -> None:
        self._uid = next(_serial_numbers)
        self._limit = limit
        self._parent: Scope | None = None
        self._holdings: dict[int, _Holding] = {}
        self._live_bytes = self._peak_bytes = 0
        self._is_open = True

    @property
    def uid(self) -> int:
        """Unique in this process."""
        return self._uid

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def limit(self) -> int | None:
        return self._limit

    @property
    def live_bytes(self) -> int:
        """The memory held here and in all descendants."""
        return self._live_bytes

    @property
    def peak_bytes(self) -> int:
        return self._peak_bytes

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._is_open:
            raise ClosedError(f"manager {self._uid} is closed")

    def _require_room(self, resources: Sequence[Closeable]) -> None:
        self._require_open()
        for scope in _lineage(self):
            if any(scope is resource for resource in resources):
                raise ArgumentError(f"manager {scope.uid} can't be held by itself or by one of its descendants")
            if scope._limit is None:
                continue
            arriving = sum(_charge_of(each) for each in resources if scope not in _lineage(owner_of(each)))
            if arriving and scope._live_bytes + arriving > scope._limit:
                raise MemoryLimitError(
                    f"{arriving:,} more bytes would pass manager {scope.uid}'s limit of {scope._limit:,}: "
                    f"it holds {format_size(scope._live_bytes)}. Close something, or raise the limit."
                )

    def attach(self, resource: Resource) -> Resource:
        """Take ownership, from the previous owner if there is one. On an error nothing has moved."""
        self._attach_all(_behind(resource))
        return resource

    def _attach_all(self, resources: Sequence[Closeable]) -> None:
        with _lock:
            self._require_room(resources)
            _move(resources, self)

    def detach(self, resource: Resource) -> Resource:
        """Give up ownership without closing. It does nothing to what isn't held here or by a descendant."""
        with _lock:
            _move([each for each in _behind(resource) if self in _lineage(owner_of(each))], None)
        return resource

    def borrow(self, resource: Resource) -> Resource:
        """Hold it until this closes. It then returns to its owner, or is closed if that has closed."""
        with _lock:
            resources = [each for each in _behind(resource) if owner_of(each) is not self]
            self._require_room(resources)
            for each in resources:
                lender = owner_of(each)
                _move([each], self, (*(lender._holdings[id(each)].lenders if lender else ()), lender))
        return resource

    def close(self) -> None:
        """Close all holdings, the newest first. A failure is raised only after the rest are closed."""
        with _lock:
            if not self._is_open:
                return
            self._is_open = False
            newest_first = list(reversed(self._holdings))
        failures = []
        for key in newest_first:
            if (resource := self._release(key)) is not None:
                try:
                    resource.close()
                except Exception as error:
                    failures.append(error)
        disown(self)
        if failures:
            raise TensorsmithError(
                f"manager {self._uid} is closed, but {len(failures)} of its resources failed to close. "
                f"The first said: {failures[0]!r}"
            ) from ExceptionGroup("failures while closing", failures)

    def _release(self, key: int) -> Closeable | None:
        """Let go of one holding, and return it if it is ours to close."""
        with _lock:
            if key not in self._holdings:  # closed or moved meanwhile
                return None
            resource, lenders = self._holdings[key]
            while lenders and lenders[-1] is not None and not lenders[-1].is_open:
                lenders = lenders[:-1]
            if lenders:
                _move([resource], lenders[-1], lenders[:-1])
                return None
            if not isinstance(resource, Scope):  # which leaves by itself, and remembers its parent
                _move([resource], None)
            return resource


def holdings_of(scope: Scope) -> list[_Holding]:
    with _lock:
        return list(scope._holdings.values())
