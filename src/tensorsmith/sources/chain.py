"""Element-wise arithmetic that is built an operation at a time, as a Tensor's operators build it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.sources.array_source import ArraySource
from tensorsmith.sources.computed import Computation, Computed, Kernel, Output
from tensorsmith.sources.expression import Compiler, Expression, Opcode, Program
from tensorsmith.sources.view import View

_OPERATIONS: dict[Opcode, Callable[..., Any]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: operator.truediv,
    Opcode.NEGATE: operator.neg,
}


class Chain(Computed):
    """It is compiled when it is first used. So a step costs the same however many came before, and adds no depth.

    Unless its dtype is a float, its views have that dtype too, and it has no constants, which are floats.
    """

    def __init__(self, expression: Expression, dtype: DType, shape: Shape) -> None:
        ArraySource.__init__(self, dtype, shape)
        self.expression = expression
        self.number = 0

    @cached_property
    def computation(self) -> Computation:  # type: ignore[override]
        compiler = Compiler(self.expression, working=self.dtype)
        program = compiler.storing(self.expression)
        kernel: Kernel = program if self.dtype.is_floating_point else _InNumPy(program)
        tile = (1,) * len(self.shape)
        return Computation(kernel, compiler.operands(tile), [Output(self.dtype, self.shape, tile)])


def continued(view: View, dtype: DType) -> Expression | None:
    """The steps that give a view, if it is all of a Chain and they can be taken in this dtype."""
    source = view.source
    if not isinstance(source, Chain) or view.layout != Layout.row_major(source.shape):
        return None
    are_floats = source.dtype.is_floating_point and dtype.is_floating_point
    return source.expression if are_floats or source.dtype == dtype else None


class _InNumPy(NamedTuple):
    """For integers, which floats would round, and for booleans and complex numbers."""

    program: Program

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        import numpy

        dtype = DTYPES[self.program.working].numpy()
        registers = {}
        with numpy.errstate(all="ignore"):
            for opcode, target, arguments, _ in self.program.steps():
                if opcode is Opcode.LOAD:
                    registers[target] = numpy.frombuffer(operands[arguments[0]], dtype)
                elif opcode is Opcode.STORE:
                    numpy.frombuffer(outputs[0], dtype)[:] = registers[arguments[0]]
                else:
                    registers[target] = _OPERATIONS[opcode](*(registers[number] for number in arguments))
