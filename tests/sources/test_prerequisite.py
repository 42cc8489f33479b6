"""Values that several threads wait for: computed once, failing for all, and freed in time."""

import threading
import weakref
from concurrent.futures import Future

import numpy as np
import pytest

import tensorsmith as ts
from tensorsmith.core.tensor import as_tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.sources.expression import evaluated, term
from tensorsmith.sources.prerequisite import prerequisite
from tensorsmith.sources.team import Team

THREADS = 12
PATIENCE = 60  # seconds, after which a deadlock fails its test
VALUES = np.arange(4000, dtype=np.float64).reshape(200, 20)

pytestmark = pytest.mark.usefixtures("tiny_chunks")


def on_many_threads(function):
    """What each one returned or raised."""
    futures, barrier = [Future() for _ in range(THREADS)], threading.Barrier(THREADS)

    def run(future):
        barrier.wait(PATIENCE)
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_result(error)

    for future in futures:
        threading.Thread(target=run, args=(future,), daemon=True).start()
    return [future.result(PATIENCE) for future in futures]


class ColumnSums:
    """Notes a weak reference to each value that it gives, and how many earlier ones were still alive."""

    def __init__(self, columns=20, of_chunk=lambda chunk: None):
        self.columns, self.of_chunk = columns, of_chunk
        self.given, self.alive = [], []

    def __call__(self, tensors, team):
        chunks = team.scan(tensors, lambda chunk: self.of_chunk(chunk) or bytes(chunk))
        sums = np.frombuffer(b"".join(chunks)).reshape(-1, self.columns).sum(0)
        self.alive.append(sum(each() is not None for each in self.given))
        self.given.append(weakref.ref(sums))
        return memoryview(sums).cast("B")

    def of(self, tensor):
        return prerequisite(self, [tensor], DTYPES["float64"], (self.columns,))


def test_waiting_threads_share_the_pass():
    team, is_shared = Team(), threading.Event()

    def work(start, stop):
        if start:
            is_shared.set()
        assert is_shared.wait(PATIENCE)  # the first chunk ends only once another thread has taken a share
        return start, stop

    def compute():
        cuts = team.over_chunks([ts.asarray(VALUES)], work)
        return memoryview(np.array(cuts))

    results = on_many_threads(lambda: team.outcome(compute))
    starts, stops = np.array(results[0]).T
    assert all(result is results[0] for result in results)
    assert [*starts, VALUES.size] == [0, *stops]


@pytest.mark.parametrize("columns", [1, 20])
def test_nested_values_are_computed_once(columns):
    reductions, tensor, expected = [ColumnSums(columns) for _ in range(3)], ts.asarray(VALUES), VALUES
    for reduction in reductions:
        tensor = evaluated(term(tensor) - reduction.of(tensor))
        expected = expected - expected.reshape(-1, columns).sum(0)
    finished = threading.Barrier(THREADS)

    def first_row():
        out = bytearray(VALUES[0].nbytes)
        tensor.source.read_runs([0], [20], memoryview(out))
        finished.wait(PATIENCE)  # a large value lasts only while some thread holds it
        return out

    assert on_many_threads(first_row) == [expected[0].tobytes()] * THREADS
    assert len(reductions[-1].given) == 1


@pytest.mark.parametrize("error", [OSError("unplugged"), KeyboardInterrupt()], ids=repr)
def test_an_error_in_one_share_reaches_every_thread_and_is_not_remembered(error):
    failures = [error]

    def of_chunk(chunk):
        if failures and 2000 in np.frombuffer(chunk):
            raise failures[0]

    inner = evaluated(term(ts.asarray(VALUES)) + ColumnSums(of_chunk=of_chunk).of(ts.asarray(VALUES)))
    source = ColumnSums().of(inner).source
    assert on_many_threads(source.value) == [error] * THREADS
    failures.clear()
    assert on_many_threads(lambda: bytes(source.value())) == [(VALUES.sum(0) * 201).tobytes()] * THREADS


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_large_values_are_freed_as_the_work_moves_on(tmp_path, threads, is_stacked):
    reduction, tensors = ColumnSums(), [ts.asarray(VALUES[:20] + number) for number in range(30)]
    results = [as_tensor(evaluated(term(tensor) / reduction.of(tensor))) for tensor in tensors]
    named = {"all": ts.stack(results)} if is_stacked else {str(n): result for n, result in enumerate(results)}
    ts.save(named, tmp_path / "a.safetensors", threads=threads)
    assert max(reduction.alive) <= 3 * threads
    assert [each() for each in reduction.given] == [None] * len(reduction.given)
    assert threads > 1 or len(reduction.given) == len(tensors)
