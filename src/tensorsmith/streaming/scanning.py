"""Passing every chunk of some tensors to a function. Small tensors are read together, in few calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from tensorsmith.errors import TensorsmithError
from tensorsmith.streaming.batches import contents_of
from tensorsmith.streaming.chunking import Operands
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.reading import chunk_of

Result = TypeVar("Result")


def scan(
    items: Sequence[Operands],
    work: Callable[[int, int, Sequence[memoryview]], Result],
    merge: Callable[[Result, Result], Result] | None,
    executor: Executor,
    *,
    in_order: bool = False,
    on_error: Callable[[TensorsmithError], Result] | None = None,
) -> list[Result | None]:
    """As `Executor.run`, but it reads too: `work(item number, start, chunks)` gets a chunk of each operand.

    The chunks are only lent, and must not be written to. Every item has as many operands.
    `on_error` makes the result for one that can't be read.
    """

    def work_on_chunk(number: int, start: int, stop: int) -> Result:
        with ExitStack() as stack:
            try:
                chunks = [stack.enter_context(chunk_of(tensor, start, stop)) for tensor in items[number]]
            except TensorsmithError as error:
                if on_error is None:
                    raise
                return on_error(error)
            return work(number, start, chunks)

    def work_on_batch(numbers: list[int]) -> list[Result] | None:
        with ExitStack() as stack:
            operands = []
            for tensors in zip(*[items[number] for number in numbers], strict=True):
                contents = stack.enter_context(contents_of(tensors))
                if contents is None:
                    return None
                operands.append(contents)
            chunks_of_items = zip(*operands, strict=True)
            return [work(number, 0, chunks) for number, chunks in zip(numbers, chunks_of_items, strict=True)]

    return executor.run(items, work_on_chunk, merge, in_order=in_order, batch_work=work_on_batch)
