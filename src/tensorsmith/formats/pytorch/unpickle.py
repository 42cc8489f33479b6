"""Reads a pickle into inert data. Nothing that it names is imported or called.

A name becomes a Global, and a call becomes a Record of what would have been called with what.
Long strings and bytes stay in the file as Blobs, since they may be the data of a NumPy array.
"""

from __future__ import annotations

import codecs
import struct
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, count, islice
from typing import Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.units import KIB
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.formats.pytorch import joblib
from tensorsmith.formats.pytorch.cursor import Cursor
from tensorsmith.formats.pytorch.records import Blob, FrozenMembers, Global, Members, Record, decode_value
from tensorsmith.formats.pytorch.shortcuts import Shortcut
from tensorsmith.storage.base import Storage

_BLOB_BYTES = 1 * KIB
_STEPS_AT_ONCE = 16
_STEPS_OF_AN_OBJECT = 5  # for one that takes several times the memory of a list
_STEPS_OF_A_CALL = 2  # for one that a single instruction stands for
_LONGEST_KEY = 1000  # values inside one dict key
_FIRST_LONG_INDEX = 256  # of the memo. Shortcuts start here, so a small pickle doesn't pay for compiling their patterns
_MISSES_AT_FIRST, _MISSES_FOR_A_HIT = 1000, 4  # tries of a shortcut that may fail, since no step pays for them


class Pickle(NamedTuple):
    root: Any
    end: int  # the offset after its last byte
    globals: set[Global]


class SharedBudget(limits.Budget):
    """Steps, and the bytes that any number of pickles may take together. With a plain Budget, each has its own."""

    __slots__ = ("header_bytes",)

    def __init__(self, where: object) -> None:
        super().__init__(limits.STEPS, where)
        self.header_bytes = limits.Budget(limits.HEADER_BYTES, where)


def unpickle(
    storage: Storage,
    offset: int,
    steps: limits.Budget,
    persistent: Callable[[Any], Any] | None = None,
    memo: dict[int, Any] | None = None,
    shortcuts: Mapping[str, Shortcut] | None = None,
) -> Pickle:
    """A file's pickles share `steps`. `persistent` gives the object for a reference to something outside the pickle.

    A shortcut is tried wherever the global that it is listed under is fetched. It needs a memo of its own, and
    `persistent` may then be asked twice for the same object.
    """
    if isinstance(steps, SharedBudget):
        header_bytes = steps.header_bytes
    else:
        header_bytes = limits.Budget(limits.HEADER_BYTES, storage.path, steps.scale)
    if shortcuts and memo is None:
        left = steps.left, header_bytes.left
        machine = _Machine(Cursor(storage, offset, header_bytes), steps, persistent, {}, shortcuts)
        try:
            return machine.run()
        except limits.LimitError:
            raise
        except (FormatError, ArgumentError, LookupError, TypeError, ValueError, AttributeError):
            if not machine.forgotten:
                raise
        del machine
        steps.left, header_bytes.left = left
    cursor = Cursor(storage, offset, header_bytes)
    return _Machine(cursor, steps, persistent, {} if memo is None else memo, {}).run()


def _code(character: str) -> int:
    return character.encode("latin-1")[0]


_SIZED = {  # opcode: (bytes in the length, kind)
    _code(opcode): entry
    for opcode, entry in {
        "\x8c": (1, "text"), "X": (4, "text"), "\x8d": (8, "text"),
        "C": (1, "bytes"), "B": (4, "bytes"), "\x8e": (8, "bytes"),
        "U": (1, "str"), "T": (4, "str"),
    }.items()
}  # fmt: skip
_CONSTANTS = {_code("N"): None, _code("\x88"): True, _code("\x89"): False, _code(")"): ()}
_DICT_CLASSES = frozenset({"collections.OrderedDict", "builtins.dict"})
_BYTEARRAY = Global("builtins.bytearray")
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_read_u32 = struct.Struct("<I").unpack_from


class _Machine:
    """The stack machine that a pickle is a program for. `pickletools` documents its instructions."""

    def __init__(
        self,
        cursor: Cursor,
        steps: limits.Budget,
        persistent: Callable[[Any], Any] | None,
        memo: dict[int, Any],
        shortcuts: Mapping[str, Shortcut],
    ) -> None:
        self._cursor = cursor
        self._persistent = persistent
        self._steps = steps
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo = memo
        self._globals: set[Global] = set()
        self._shortcuts = shortcuts
        self._misses_left = _MISSES_AT_FIRST
        self.forgotten = 0  # entries that shortcuts left out of the memo

    def _since_mark(self) -> list[Any]:
        mark = self._marks.pop()
        values = self._stack[mark:]
        del self._stack[mark:]
        return values

    def run(self) -> Pickle:
        """The instructions that make up nearly all of a state dict are handled here, without a call."""
        cursor, stack, memo, marks = self._cursor, self._stack, self._memo, self._marks
        push, window, at, safe_end = stack.append, cursor.window, cursor.at, -1
        counter = self._counted()
        for _ in counter:
            if at >= safe_end:  # too near the window's end for an opcode and four more bytes
                cursor.at = at
                if not self._step(cursor.take(1)[0]):
                    break
                window, at, safe_end = cursor.window, cursor.at, len(cursor.window) - 5
                continue
            opcode = window[at]
            if opcode == 0x72:  # LONG_BINPUT
                index = _read_u32(window, at + 1)[0]
                if self._shortcuts and index != len(memo) + self.forgotten:
                    self._leave_shortcuts()
                memo[index] = stack[-1]
                at += 5
            elif opcode == 0x68 or opcode == 0x6A:  # BINGET, LONG_BINGET
                is_long = opcode == 0x6A
                value = memo[_read_u32(window, at + 1)[0] if is_long else window[at + 1]]
                if type(value) is Global and value in self._shortcuts and (after := self._skip(value, at, counter)):
                    at = after
                else:
                    push(value)
                    at += 5 if is_long else 2
            elif opcode == 0x4B:  # BININT1
                push(window[at + 1])
                at += 2
            elif opcode == 0x28:  # MARK
                marks.append(len(stack))
                at += 1
            elif opcode == 0x94:  # MEMOIZE
                memo[len(memo) + self.forgotten] = stack[-1]
                at += 1
            elif opcode == 0x74:  # TUPLE
                mark = marks.pop()
                stack[mark:] = [tuple(stack[mark:])]
                at += 1
            elif opcode == 0x52:  # REDUCE
                arguments = stack.pop()
                stack[-1] = self._called(stack[-1], arguments)
                at += 1
            elif opcode == 0x86:  # TUPLE2
                second = stack.pop()
                stack[-1] = (stack[-1], second)
                at += 1
            elif opcode in _CONSTANTS:
                push(_CONSTANTS[opcode])
                at += 1
            elif opcode == 0x58 and (end := at + 5 + _read_u32(window, at + 1)[0]) < min(safe_end, at + _BLOB_BYTES):
                push(window[at + 5 : end].decode("utf-8", "surrogatepass"))  # BINUNICODE
                at = end
            else:
                cursor.at = at + 1
                if not self._step(opcode):
                    break
                window, at, safe_end = cursor.window, cursor.at, len(cursor.window) - 5
        cursor.pay()
        return Pickle(stack.pop(), cursor.position, self._globals)

    def _counted(self) -> Iterator[int]:
        """Endless. Steps are paid for in batches, which keeps the counting out of the loop."""

        def batch(_: int) -> range:
            self._steps.spend(_STEPS_AT_ONCE)
            return range(_STEPS_AT_ONCE)

        return chain.from_iterable(map(batch, count()))

    def _skip(self, start: Global, at: int, counter: Iterator[int]) -> int | None:
        """Try the shortcut that starts with this fetch. Gives the position after what it read, if it read anything."""
        index = len(self._memo) + self.forgotten
        if index < _FIRST_LONG_INDEX or self._misses_left < 0:
            return None
        skipped = self._shortcuts[start](self._cursor.window, at, index, self._stack, self._memo)
        if skipped.end == at:
            self._misses_left -= 1
            return None
        self._misses_left += _MISSES_FOR_A_HIT
        self.forgotten = skipped.next_index - len(self._memo)
        batches, rest = divmod(skipped.steps - 1, _STEPS_AT_ONCE)  # the fetch is counted already
        self._steps.spend(batches * _STEPS_AT_ONCE)
        next(islice(counter, rest, rest), None)  # advances it by `rest`
        return skipped.end

    def _leave_shortcuts(self) -> None:
        """They rely on a memo whose entries are numbered in order, and never replaced."""
        if self.forgotten:
            raise ValueError("a memo that is out of order")
        self._shortcuts = {}

    def _step(self, opcode: int) -> bool:
        """Carry out one instruction. False means that it was the last."""
        if handler := _HANDLERS.get(opcode):
            handler(self)
        elif opcode in _CONSTANTS:
            self._stack.append(_CONSTANTS[opcode])
        elif opcode in _SIZED:
            length_bytes, kind = _SIZED[opcode]
            self._stack.append(self._value(self._cursor.integer(length_bytes), kind))
        elif opcode == _code("."):  # STOP
            return False
        else:
            path, position = self._cursor.storage.path, self._cursor.position - 1
            raise FormatError(f"{path}: the pickle is damaged: opcode {opcode:#04x} at byte {position:,}")
        return True

    def _value(self, size: int, kind: str) -> Blob | bytes | str:
        if kind == "str" or size >= _BLOB_BYTES:
            self._steps.spend(_STEPS_OF_AN_OBJECT)
        if size < _BLOB_BYTES:
            return decode_value(self._cursor.take(size), kind)
        return Blob(self._cursor.pass_over(size), kind)

    def _global(self, module: str, name: str) -> Global:
        named = Global(f"{_OLD_MODULES.get(module, module)}.{name}")
        self._steps.spend(_STEPS_OF_AN_OBJECT + len(named) // 64)
        self._globals.add(named)
        return named

    def _named_global(self) -> Global:
        return self._global(self._cursor.line().decode(), self._cursor.line().decode())

    def _stack_global(self) -> None:
        name, module = self._stack.pop(), self._stack.pop()
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("a global whose name is not text")
        self._stack.append(self._global(module, name))

    def _called(self, function: Any, arguments: Any, keywords: Any = None) -> Record:
        if not isinstance(arguments, tuple):
            arguments = arguments.arguments  # a named tuple, or torch.Size
        if not (isinstance(function, Global) and function in _DICT_CLASSES):
            return Record(function, arguments, keywords)
        if arguments and isinstance(arguments[0], Record) and not (arguments[0].entries or arguments[0].items):
            return Record(function, arguments, keywords)  # only the object that it is made from knows its items
        record = Record(function, ())
        if arguments:
            self._set_items(record, self._keys_and_values(arguments[0]))
        return record

    def _keys_and_values(self, content: Any) -> list[Any]:
        """Of what a dict is made from: a list of pairs, as Python 2 passes, or a mapping."""
        if isinstance(content, Record):
            content = content.entries or content.items
        self._steps.spend(len(content))
        pairs = content.items() if isinstance(content, dict) else content
        return [part for pair in pairs for part in pair[:2]]

    def _reduce(self) -> Record:
        arguments = self._stack.pop()
        return self._called(self._stack.pop(), arguments)

    def _reduce_with_keywords(self) -> Record:
        keywords, arguments = self._stack.pop(), self._stack.pop()
        return self._called(self._stack.pop(), arguments, keywords)

    def _old_instance(self, function: Global | None) -> Record:
        values = self._since_mark()
        return self._called(function or values.pop(0), tuple(values))

    def _build(self) -> None:
        state = self._stack.pop()
        target = self._stack[-1]
        if isinstance(target, Record):  # nothing else has a state that could matter
            target.state = state
            if joblib.is_wrapper(target):
                self._stack[-1] = joblib.inline_array(target, self._cursor, self._inner_pickle)

    def _inner_pickle(self) -> Any:
        """The object of a whole pickle that interrupts this one."""
        self._steps.spend(_STEPS_OF_AN_OBJECT)
        inner = _Machine(self._cursor, self._steps, None, {}, {}).run()
        self._globals |= inner.globals
        return inner.root

    def _tuple(self, length: int) -> None:
        if len(self._stack) < length:
            raise IndexError("a tuple of more values than there are")
        self._stack[-length:] = [tuple(self._stack[-length:])]

    def _extend(self, values: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, Record):
            target.items = target.items or []
            target = target.items
        target.extend(values)

    def _set_items(self, target: Any, values: list[Any]) -> Any:
        if isinstance(target, Record):
            entries = target.entries = target.entries or {}
        elif isinstance(target, dict):
            entries = target
        else:
            raise TypeError("an item set on what is not a mapping")
        for key, value in zip(values[::2], values[1::2], strict=True):
            entries[key if type(key) is str else self._as_key(key)] = value
        return target

    def _as_key(self, key: Any) -> Any:
        """Hashing a tuple recurses without a guard, so its size is checked first."""
        if isinstance(key, Blob):
            self._cursor.header_bytes.spend(key.storage.size)
            return key.load()
        parts = [key]
        for part in parts:
            if isinstance(part, tuple):
                parts.extend(part[: _LONGEST_KEY + 1])
            if len(parts) > _LONGEST_KEY:
                break
        self._steps.spend(len(parts))
        has_set = any(isinstance(part, list) for part in parts)  # a frozenset is read as a list, which has no hash
        return Record(None, (key,)) if has_set or len(parts) > _LONGEST_KEY else key

    def _set_item(self) -> None:
        value, key = self._stack.pop(), self._stack.pop()
        self._set_items(self._stack[-1], [key, value])

    def _set_marked_items(self) -> None:
        values = self._since_mark()
        self._set_items(self._stack[-1], values)

    def _put(self, index: int) -> None:
        if self._shortcuts and index != len(self._memo) + self.forgotten:
            self._leave_shortcuts()
        self._memo[index] = self._stack[-1]

    def _pop(self) -> None:
        if self._marks and self._marks[-1] == len(self._stack):
            self._marks.pop()
        else:
            self._stack.pop()

    def _reference(self, identifier: Any) -> Any:
        return self._persistent(identifier) if self._persistent else Record(None, (identifier,))

    def _long_integer(self) -> Any:
        size = self._cursor.integer(4)
        return self._cursor.integer(size, signed=True) if size < _BLOB_BYTES else self._value(size, "bytes")

    def _text_integer(self) -> int | bool:
        line = self._cursor.line()
        if line in (b"00", b"01"):  # how protocols 0 and 1 write a bool
            return line == b"01"
        return int(line.rstrip(b"L"))

    def _bytearray(self) -> Record:
        """As the call that protocols before 5 write."""
        self._steps.spend(_STEPS_OF_A_CALL)
        return Record(_BYTEARRAY, (self._value(self._cursor.integer(8), "bytes"),))

    def _quoted_string(self) -> bytes | str:
        self._steps.spend(_STEPS_OF_AN_OBJECT)
        return decode_value(codecs.decode(self._cursor.line()[1:-1], "unicode-escape").encode("latin-1"), "str")

    def _out_of_band(self) -> None:
        path = self._cursor.storage.path
        raise FormatError(f"{path}: the pickle's buffers were saved out of band, and are not in the file")


def _pushing(value: Callable[[_Machine], Any]) -> Callable[[_Machine], None]:
    return lambda machine: machine._stack.append(value(machine))


_BY_CHARACTER: dict[str, Callable[[_Machine], object]] = {
    "\x80": lambda m: m._cursor.take(1),  # PROTO
    "\x95": lambda m: m._cursor.take(8),  # FRAME
    "(": lambda m: m._marks.append(len(m._stack)),  # MARK
    "0": _Machine._pop,  # POP
    "1": _Machine._since_mark,  # POP_MARK
    "2": _pushing(lambda m: m._stack[-1]),  # DUP
    # Numbers and text
    "K": _pushing(lambda m: m._cursor.integer(1)),  # BININT1
    "M": _pushing(lambda m: m._cursor.integer(2)),  # BININT2
    "J": _pushing(lambda m: m._cursor.integer(4, signed=True)),  # BININT
    "\x8a": _pushing(lambda m: m._cursor.integer(m._cursor.integer(1), signed=True)),  # LONG1
    "\x8b": _pushing(_Machine._long_integer),  # LONG4
    "I": _pushing(_Machine._text_integer),  # INT
    "L": _pushing(_Machine._text_integer),  # LONG
    "G": _pushing(lambda m: struct.unpack(">d", m._cursor.take(8))[0]),  # BINFLOAT
    "F": _pushing(lambda m: float(m._cursor.line())),  # FLOAT
    "S": _pushing(_Machine._quoted_string),  # STRING
    "V": _pushing(lambda m: m._cursor.line().decode("raw-unicode-escape")),  # UNICODE
    "\x96": _pushing(_Machine._bytearray),  # BYTEARRAY8
    "\x97": _Machine._out_of_band,  # NEXT_BUFFER
    "\x98": lambda m: None,  # READONLY_BUFFER
    # Containers
    "t": _pushing(lambda m: tuple(m._since_mark())),  # TUPLE
    "\x85": lambda m: m._tuple(1),  # TUPLE1
    "\x86": lambda m: m._tuple(2),  # TUPLE2
    "\x87": lambda m: m._tuple(3),  # TUPLE3
    "]": _pushing(lambda m: []),  # EMPTY_LIST
    "\x8f": _pushing(lambda m: Members()),  # EMPTY_SET
    "l": _pushing(_Machine._since_mark),  # LIST
    "\x91": _pushing(lambda m: FrozenMembers(m._since_mark())),  # FROZENSET
    "a": lambda m: m._extend([m._stack.pop()]),  # APPEND
    "e": lambda m: m._extend(m._since_mark()),  # APPENDS
    "\x90": lambda m: m._extend(m._since_mark()),  # ADDITEMS
    "}": _pushing(lambda m: {}),  # EMPTY_DICT
    "d": _pushing(lambda m: m._set_items({}, m._since_mark())),  # DICT
    "s": _Machine._set_item,  # SETITEM
    "u": _Machine._set_marked_items,  # SETITEMS
    # The memo
    "p": lambda m: m._put(int(m._cursor.line())),  # PUT
    "q": lambda m: m._put(m._cursor.integer(1)),  # BINPUT
    "r": lambda m: m._put(m._cursor.integer(4)),  # LONG_BINPUT
    "\x94": lambda m: m._put(len(m._memo) + m.forgotten),  # MEMOIZE
    "g": _pushing(lambda m: m._memo[int(m._cursor.line())]),  # GET
    "h": _pushing(lambda m: m._memo[m._cursor.integer(1)]),  # BINGET
    "j": _pushing(lambda m: m._memo[m._cursor.integer(4)]),  # LONG_BINGET
    # Names and calls
    "c": _pushing(_Machine._named_global),  # GLOBAL
    "\x93": _Machine._stack_global,  # STACK_GLOBAL
    "\x82": _pushing(lambda m: m._global("copyreg", f"extension_{m._cursor.integer(1)}")),  # EXT1
    "\x83": _pushing(lambda m: m._global("copyreg", f"extension_{m._cursor.integer(2)}")),  # EXT2
    "\x84": _pushing(lambda m: m._global("copyreg", f"extension_{m._cursor.integer(4)}")),  # EXT4
    "R": _pushing(_Machine._reduce),  # REDUCE
    "\x81": _pushing(_Machine._reduce),  # NEWOBJ
    "\x92": _pushing(_Machine._reduce_with_keywords),  # NEWOBJ_EX
    "i": _pushing(lambda m: m._old_instance(m._named_global())),  # INST
    "o": _pushing(lambda m: m._old_instance(None)),  # OBJ
    "b": _Machine._build,  # BUILD
    "P": _pushing(lambda m: m._reference(m._cursor.line().decode())),  # PERSID
    "Q": _pushing(lambda m: m._reference(m._stack.pop())),  # BINPERSID
}
_HANDLERS = {_code(character): handler for character, handler in _BY_CHARACTER.items()}
