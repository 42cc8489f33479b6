"""Element-wise arithmetic on views. An Expression is compiled to a Program, which is the kernel of a Computed source.

A Program takes a few hundred elements through all of its steps at a time, so only its result reaches memory.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache, reduce
from itertools import count
from typing import NamedTuple, TypeAlias

from tensorsmith.base import indexing
from tensorsmith.base.layout import Layout, Shape
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.engines import kernels
from tensorsmith.sources.cast import require_castable
from tensorsmith.sources.computed import ALL, Computed, Operand, Output, computed
from tensorsmith.sources.deferred import unrounded, widened
from tensorsmith.sources.source import Source
from tensorsmith.sources.view import View

Term: TypeAlias = "Expression | View | float"

_STEP = struct.Struct("<6Id")  # as in kernels.h: the opcode, the target, three operands, padding and a constant
_MOST_STEPS_INLINED = 256  # a longer program becomes an operand, so that a long sum is built in linear time


class Opcode(IntEnum):
    LOAD = 0
    CONSTANT = 1
    ADD = 2
    SUBTRACT = 3
    MULTIPLY = 4
    DIVIDE = 5
    NEGATE = 6
    ABSOLUTE = 7
    LESS = 8
    WHERE = 9
    STORE = 10
    TOTAL = 11


_ARGUMENT_COUNTS = {
    Opcode.CONSTANT: 0,
    **dict.fromkeys((Opcode.LOAD, Opcode.NEGATE, Opcode.ABSOLUTE, Opcode.STORE, Opcode.TOTAL), 1),
    **dict.fromkeys((Opcode.ADD, Opcode.SUBTRACT, Opcode.MULTIPLY, Opcode.DIVIDE, Opcode.LESS), 2),
    Opcode.WHERE: 3,
}


class Step(NamedTuple):
    opcode: Opcode
    target: int  # a register, or the number of a total
    arguments: Sequence[int]  # registers, or the number of the operand that is loaded
    constant: float


class Expression:
    """Its views are broadcast as in NumPy. A comparison gives 1 or 0."""

    __slots__ = ("constant", "opcode", "operands", "view")

    def __init__(self, opcode: Opcode, *operands: Term, constant: float = 0, view: View | None = None) -> None:
        self.opcode = opcode
        self.operands = tuple(map(term, operands))
        self.constant = constant  # for a TOTAL, its number
        self.view = view

    def __add__(self, other: Term) -> Expression:
        return Expression(Opcode.ADD, self, other)

    def __sub__(self, other: Term) -> Expression:
        return Expression(Opcode.SUBTRACT, self, other)

    def __mul__(self, other: Term) -> Expression:
        return Expression(Opcode.MULTIPLY, self, other)

    def __truediv__(self, other: Term) -> Expression:
        return Expression(Opcode.DIVIDE, self, other)

    def __neg__(self) -> Expression:
        return Expression(Opcode.NEGATE, self)

    def __abs__(self) -> Expression:
        return Expression(Opcode.ABSOLUTE, self)

    def __lt__(self, other: Term) -> Expression:
        return Expression(Opcode.LESS, self, other)


def where(condition: Term, chosen: Term, otherwise: Term) -> Expression:
    return Expression(Opcode.WHERE, condition, chosen, otherwise)


def added(terms: Iterable[Term]) -> Expression:
    """From the first to the last."""
    return reduce(Expression.__add__, map(term, terms))


def term(value: Term) -> Expression:
    """The result of arithmetic is taken before its rounding, and its steps join the new program."""
    if isinstance(value, Expression):
        return value
    if not isinstance(value, View):
        return Expression(Opcode.CONSTANT, constant=float(value))
    view = unrounded(value)
    require_castable(view.source, DTYPES["float32"], view.name)
    return _inlined(view) or Expression(Opcode.LOAD, view=widened(view))


def _inlined(view: View) -> Expression | None:
    source = view.source
    if not isinstance(source, Computed) or view.layout != Layout.row_major(source.shape):
        return None
    computation = source.computation
    program = computation.kernel
    if not isinstance(program, Program) or len(program.code) > _MOST_STEPS_INLINED * _STEP.size:
        return None
    if program.working != working_dtype(computation.sources).name:  # as for a quotient of integers
        return None
    *steps, store = program.steps()
    registers: dict[int, Expression] = {}
    for opcode, target, arguments, constant in steps:
        if opcode is Opcode.LOAD:
            layout = computation.geometry.operands[arguments[0]][0]
            registers[target] = Expression(Opcode.LOAD, view=View(computation.sources[arguments[0]], layout))
        else:
            registers[target] = Expression(opcode, *(registers[number] for number in arguments), constant=constant)
    return registers[store.arguments[0]]


def working_dtype(inputs: Iterable[View | Source]) -> DType:
    return DTYPES["float64" if any(each.dtype.name == "float64" for each in inputs) else "float32"]


class Program(NamedTuple):
    code: bytes
    working: str  # the dtype that it computes in
    dtypes: tuple[str, ...]  # of its operands

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        self.into(DTYPES[self.working], extent, operands, outputs[0])

    def steps(self) -> Iterator[Step]:
        for opcode, target, *arguments, constant in _STEP.iter_unpack(self.code):
            yield Step(Opcode(opcode), target, arguments[: _ARGUMENT_COUNTS[opcode]], constant)

    def into(self, dtype: DType, extent: Shape, operands: Sequence[memoryview], out: memoryview) -> bool:
        return kernels.evaluate(self.code, self.working, operands, self.dtypes, out, dtype.name)

    def totals(self, operands: Sequence[memoryview], rows: int, length: int) -> list[float]:
        """Those of the first row, then those of the next. They are summed in float64."""
        return kernels.totals(self.code, self.working, operands, self.dtypes, rows, length)


_shared_program = lru_cache(maxsize=256)(Program)  # a model has many tensors, and few formulas


class _Value(NamedTuple):
    """Equal ones are computed once."""

    opcode: Opcode
    operands: tuple[int, ...]  # the numbers of earlier values
    detail: Hashable  # the number of a view or of a total, or a constant in hexadecimal, which tells the zeros apart


class Compiler:
    """For programs that share their operands."""

    def __init__(self, *expressions: Expression, working: DType | None = None) -> None:
        self._views: dict[Hashable, View] = {}
        for node in _in_order(expressions):
            if node.view is not None:
                self._views.setdefault((node.view.source, node.view.layout), node.view)
        self.shape = indexing.common_shape([view.shape for view in self._views.values()])
        self.working = working or working_dtype(self._views.values())

    def views(self) -> list[View]:
        """Each has the common shape, or else is a single element of that rank."""
        return [View(view.source, self._fitted(view.layout), view.name) for view in self._views.values()]

    def _fitted(self, layout: Layout) -> Layout:
        if layout.size == 1:
            return Layout.row_major((1,) * len(self.shape), layout.offset)
        return layout if layout.shape == self.shape else indexing.broadcast(layout, self.shape)

    def operands(self, tile: Shape) -> list[Operand]:
        return [Operand(view, (ALL,) * len(tile) if view.size == 1 else tile) for view in self.views()]

    def storing(self, expression: Expression) -> Program:
        return self._program([Expression(Opcode.STORE, expression)])

    def summing(self, expressions: Sequence[Expression]) -> Program:
        return self._program([Expression(Opcode.TOTAL, each, constant=n) for n, each in enumerate(expressions)])

    def _program(self, results: Sequence[Expression]) -> Program:
        dtypes = tuple([view.dtype.name for view in self._views.values()])
        return _shared_program(_assembled(self._values(results)), self.working.name, dtypes)

    def _values(self, results: Sequence[Expression]) -> tuple[_Value, ...]:
        inputs = {key: number for number, key in enumerate(self._views)}
        values: dict[_Value, int] = {}
        numbers: dict[Expression, int] = {}
        for node in _in_order(results):
            detail: Hashable = node.constant.hex() if node.opcode is Opcode.CONSTANT else node.constant
            if node.view is not None:
                detail = inputs[node.view.source, node.view.layout]
            value = _Value(node.opcode, tuple([numbers[each] for each in node.operands]), detail)
            numbers[node] = values.setdefault(value, len(values))
        return tuple(values)


def _in_order(results: Sequence[Expression]) -> Iterable[Expression]:
    """Each node once, after its operands. A long sum is too deep for recursion."""
    done: dict[Expression, None] = {}
    stack = list(reversed(results))
    while stack:
        if pending := [each for each in stack[-1].operands if each not in done]:
            stack += reversed(pending)
        else:
            done[stack.pop()] = None
    return done


@lru_cache(maxsize=256)
def _assembled(values: Sequence[_Value]) -> bytes:
    """A register is used again once its value is dead, so that they all stay in the first-level cache."""
    last_uses = {operand: number for number, value in enumerate(values) for operand in value.operands}
    registers: dict[int, int] = {}
    free: list[int] = []
    fresh = count()
    steps = []
    for number, (opcode, operands, detail) in enumerate(values):
        arguments = [detail] if opcode is Opcode.LOAD else [registers[operand] for operand in operands]
        free += [registers[operand] for operand in dict.fromkeys(operands) if last_uses[operand] == number]
        if opcode is not Opcode.TOTAL:
            registers[number] = free.pop() if free else next(fresh)
        constant = float.fromhex(detail) if isinstance(detail, str) else 0
        padded = (*arguments, 0, 0, 0, 0)[:4]
        steps.append(_STEP.pack(opcode, registers.get(number, detail), *padded, constant))
    return b"".join(steps)


def evaluated(expression: Expression, working: DType | None = None) -> View:
    """In float32, or in float64 if one of its views is. Nothing is read yet."""
    compiler = Compiler(expression, working=working)
    tile = (1,) * len(compiler.shape)
    output = Output(compiler.working, compiler.shape, tile)
    return computed(compiler.storing(expression), compiler.operands(tile), output)[0]
