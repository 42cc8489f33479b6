"""The executor either works through every element, or raises."""

import operator
import os
import threading

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorsmith as ts
from tensorsmith.base.layout import Layout
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.sources.source import Source
from tensorsmith.streaming import chunking, executor
from tensorsmith.streaming.executor import Executor

pytestmark = pytest.mark.usefixtures("tiny_chunks")
THREADS = [1, 2, 5]
SIZES = [700, 0, 3, 1, 2000, 24, 0, 25, 900]


class FaultError(Exception):
    pass


class Unread(Source):
    """Planning asks it for its chunk size, which may fail as a lazily opened file does."""

    def __init__(self, fault=None):
        super().__init__(DTYPES["float32"])
        self.fault = fault

    def read_runs(self, starts, counts, out):
        pytest.fail("the executor itself reads nothing")

    def chunk_bytes(self, layout):
        if self.fault:
            raise self.fault
        return super().chunk_bytes(layout)


def job(size, fault=None):
    return (Tensor(Unread(fault), Layout.row_major((size,))),)


def ranges(number, start, stop):
    return [(start, stop)]


@pytest.fixture(autouse=True)
def no_thread_outlives_a_run():
    yield
    assert not [thread for thread in threading.enumerate() if thread.name == "tensorsmith"]


@pytest.mark.parametrize("in_order", [False, True])
def test_chunks_cover_each_job_once_and_are_the_same_for_any_threads(in_order):
    random = np.random.default_rng(0)
    for _ in range(20):
        sizes = random.choice([0, 1, 7, 24, 25, 300, 1001], random.integers(12)).tolist()
        jobs = list(map(job, sizes))
        first, *others = (Executor(n).run(jobs, ranges, operator.add, in_order=in_order) for n in THREADS)
        assert others == [first, first]
        covered = [[at for start, stop in chunks or () for at in range(start, stop)] for chunks in first]
        assert covered == [list(range(size)) for size in sizes]


@pytest.mark.parametrize("threads", THREADS)
def test_progress_rises_to_the_total(threads):
    seen = []
    Executor(threads, lambda *counts: seen.append(counts)).run(list(map(job, SIZES)), ranges)
    assert (seen, seen[-1]) == (sorted(seen), (4 * sum(SIZES),) * 2)


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("kind", [FaultError, SystemExit])
def test_a_fault_while_planning_is_raised(threads, kind):
    for faulty in range(12):
        jobs = [job(200, kind() if number == faulty else None) for number in range(12)]
        with pytest.raises(kind):
            Executor(threads).run(jobs, ranges, operator.add)


@pytest.mark.parametrize("kind", [FaultError, SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("stage", ["planning", "working", "merging", "progress"])
def test_a_fault_that_only_a_helper_meets_is_raised(monkeypatch, stage, kind):
    """The calling thread waits in a chunk until a helper has met the fault."""
    met = threading.Event()

    def fail_in_a_helper(now):
        if now == stage and threading.current_thread() is not threading.main_thread():
            met.set()
            raise kind

    class Planned(Unread):
        def chunk_bytes(self, layout):
            fail_in_a_helper("planning")
            return super().chunk_bytes(layout)

    caller_is_working = threading.Event()

    def work(number, start, stop):
        if threading.current_thread() is not threading.main_thread():
            assert caller_is_working.wait(10)
        elif stage != "merging" or number:  # nothing merges until the first task is done
            caller_is_working.set()
            assert met.wait(10)
        fail_in_a_helper("working")
        return 1

    def merge(a, b):
        fail_in_a_helper("merging")
        return a + b

    jobs = [(Tensor(Planned(), Layout.row_major((100,))),) for _ in range(9)]
    monkeypatch.setattr(chunking, "_OVERHEAD_BYTES", 0)  # small tasks would wait for each other
    monkeypatch.setattr(chunking, "_TASK_BYTES", 1)
    with pytest.raises(kind):
        Executor(2, lambda *_: fail_in_a_helper("progress")).run(jobs, work, merge)


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("stage", ["working", "merging"])
def test_of_several_faults_the_earliest_is_raised(threads, stage):
    for earliest in range(0, 900, 112):

        def fail(now, position, earliest=earliest):
            if now == stage and position >= earliest + 16:
                raise FaultError(position)

        def work(number, start, stop):
            fail("working", start)
            return start

        def merge(_, start):
            fail("merging", start)
            return start

        with pytest.raises(FaultError) as caught:
            Executor(threads).run([job(1000), job(1000, FaultError("later"))], work, merge)
        assert caught.value.args == (earliest + 16,)


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("merge", [None, operator.add])
def test_a_plan_that_misses_elements_is_an_error(monkeypatch, threads, merge):
    whole = executor.tasks_of
    monkeypatch.setattr(executor, "tasks_of", lambda *given, **named: iter(list(whole(*given, **named))[:-1]))
    with pytest.raises(ts.TensorsmithError, match=f"of {sum(SIZES):,} elements"):
        Executor(threads).run(list(map(job, SIZES)), ranges, merge)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_file_that_is_cut_after_opening_never_compares_equal(tmp_path):
    state = {f"w{n:02}": torch.ones(300) for n in range(20)}
    dcp.save(state, checkpoint_id=tmp_path)
    other, data = state | {"w19": torch.zeros(300)}, tmp_path / "__0_0.distcp"
    whole = data.read_bytes()
    for _ in range(12):
        data.write_bytes(whole)
        with ts.open(tmp_path) as checkpoint:
            os.truncate(data, len(whole) * 3 // 4)
            with pytest.raises(ts.TensorsmithError, match="changed while"):
                ts.diff(checkpoint, other, threads=4)
