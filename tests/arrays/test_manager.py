"""Ownership, accounting and creation."""

import ctypes
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes  # noqa: F401 - registers its dtypes with NumPy
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same, random_array

import tensorsmith as ts


@pytest.fixture
def manager(device):
    with ts.Manager(device=device) as manager:
        yield manager


class Resource:
    def __init__(self, log, name, fails=False):
        self.log, self.name, self.fails = log, name, fails

    def close(self):
        self.log.append(self.name)
        if self.fails:
            raise RuntimeError("stuck")


def test_close_runs_newest_first_once_and_past_failures():
    log, root = [], ts.Manager()
    root.attach(Resource(log, "a"))
    child = root.child()
    child.attach(Resource(log, "b", fails=True))
    root.attach(Resource(log, "c"))
    root.detach(root.attach(Resource(log, "detached")))
    with pytest.raises(ts.TensorsmithError, match="stuck"):
        root.close()
    root.close()
    assert (log, root.is_open, child.is_open, child.parent, root.parent) == (["c", "b", "a"], False, False, root, None)


def test_use_after_close(manager):
    with manager.child() as child:
        tensor = child.ones(3)
        view, derived, array, kept = tensor[1:], tensor.astype("f16"), tensor.numpy(), child.keep(child.ones(2))
    for action in (view.tolist, derived.numpy, lambda: child.zeros(1), child.child, lambda: child.attach(kept)):
        with pytest.raises(ts.TensorsmithError, match="closed"):
            action()
    assert (array.tolist(), kept.tolist(), kept.memory.owner, manager.live_bytes) == ([1, 1, 1], [1, 1], manager, 16)
    assert "closed" in repr(view)


def test_loans_unwind_one_level_at_a_time(manager):
    tensor, first, second = manager.ones(2), ts.Manager(), ts.Manager()
    second.borrow(first.borrow(tensor))
    assert "(borrowed)" in second.debug_dump()
    second.close()
    assert tensor.memory.owner is first
    first.close()
    assert (tensor.memory.owner, manager.live_bytes) == (manager, 16)
    with ts.Manager() as borrower:
        borrower.borrow(tensor)
        manager.close()
        assert tensor.tolist() == [1, 1]
    assert not tensor.memory.is_open


def test_a_limit_covers_descendants_and_refuses_before_allocating(device):
    with ts.Manager(device=device, limit="1KiB") as root:
        child = root.child().child()
        tensor = child.allocate(1000)
        for action in (lambda: child.allocate(25), lambda: root.normal(2**50), tensor.copy):
            with pytest.raises(MemoryError, match="limit of 1,024"):
                action()
        root.attach(tensor)  # moving inside the tree needs no room
        assert (root.live_bytes, child.live_bytes, child.peak_bytes, tensor.data_ptr % 64) == (1000, 0, 1000, 0)
        tensor.close()
        assert (root.live_bytes, root.peak_bytes) == (0, 1000)
        with pytest.raises(ValueError, match="descendants"):
            child.attach(root)


def test_debug_dump_shows_the_tree(manager):
    child = manager.child(device="cpu")
    child.allocate(2000)
    assert manager.debug_dump().splitlines()[1:] == [
        f"  <Manager {child.uid} on cpu: 1 resource, 2 kB, peak 2 kB>",
        "    <Buffer of 2 kB on cpu>",
    ]


def test_the_engine():
    manager = ts.Manager()
    assert (manager.engine.name, manager.engine.version, manager.engine.devices) == ("numpy", np.__version__, ("cpu",))
    with pytest.raises(ts.TensorsmithError, match="'tpu'"):
        manager.child(device="tpu")


def test_threads_keep_the_books_straight(manager):
    def work(_):
        with manager.child() as child:
            child.zeros(10)
            return child.keep(child.allocate(3))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            kept = list(pool.map(work, range(1000)))
    finally:
        sys.setswitchinterval(interval)
    assert manager.live_bytes == 3 * len(kept)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_really_goes_back():
    manager = ts.Manager()

    def resident_mebibytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) / 256

    def churn(scopes):
        for _ in range(scopes):
            with manager.child() as child:
                child.allocate(50_000)

    churn(100)
    before = resident_mebibytes()
    churn(10_000)
    with manager.child() as child:
        held = child.ones(2**23)
        assert resident_mebibytes() - before > 60
    assert resident_mebibytes() - before < 2
    assert held.nbytes == 2**26


def test_a_tensor_without_a_manager_is_freed_when_unreachable():
    gc.disable()
    try:
        alive = weakref.ref(array := np.ones(3))
        tensor = ts.asarray(array)[1:]
        del array, tensor
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("zeros", [(2, 3)], {}),
        ("zeros", [(0, 3)], {"dtype": "int8"}),
        ("ones", [()], {"dtype": "bfloat16"}),
        ("full", [(2, 2), 7], {}),
        ("full", [(2, 2), [1.5, 2]], {"dtype": "float16"}),
        ("arange", [200_000], {}),
        ("arange", [2**60, 2**60 - 7, -2], {}),
        ("arange", [5, 1], {}),
        ("arange", [-2.5, 3], {"dtype": "int32"}),
        ("arange", [2**63, 2**63 + 3], {"dtype": "uint64"}),
        ("linspace", [np.uint8(200), np.uint8(10), 3], {}),
        ("arange", [0.1, 9.3, 0.7], {}),
        ("linspace", [0.1, 1, 70_001], {}),
        ("linspace", [0, 1, 4], {"endpoint": False, "dtype": "float32"}),
        ("linspace", [-3, 3, 5], {"dtype": "int32"}),
        ("linspace", [3, 4, 1], {}),
        *(("eye", [rows, cols, k], {}) for rows, cols in [(3, 5), (5, 3), (2, 0)] for k in (-6, -1, 0, 2, 6)),
    ],
)
def test_creation_agrees_with_numpy(manager, name, arguments, options):
    assert_same(tensor := getattr(manager, name)(*arguments, **options), getattr(np, name)(*arguments, **options))
    assert tensor.memory.owner is manager


def test_random_values_are_those_of_numpy_s_generator(manager):
    shape, generator = (300, 401), np.random.default_rng
    assert_same(manager.uniform(shape, -1, 3, seed=1), generator(1).uniform(-1, 3, shape))
    assert_same(manager.uniform(shape, -5, 5, dtype="int64", seed=1), generator(1).integers(-5, 5, shape))
    assert_same(
        manager.normal(shape, 2, 3, dtype="f32", seed=generator(2)), generator(2).normal(2, 3, shape).astype("f4")
    )
    assert_same(manager.bernoulli(shape, 0.2, dtype=bool, seed=3), generator(3).random(shape) < 0.2)
    assert_same(
        manager.multinomial(9, [0.2, 0.3, 0.5], shape, seed=4), generator(4).multinomial(9, [0.2, 0.3, 0.5], shape)
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float4_e2m1fn"])
def test_uniform_stays_in_range_after_rounding(manager, dtype):
    values = manager.uniform(10_000, 0.1, 2, dtype=dtype, seed=0).tolist()
    assert 0.1 <= min(values) < 0.6
    assert 1.4 < max(values) < 2


@pytest.mark.parametrize(
    "action",
    [
        lambda m: m.zeros(-1),
        lambda m: m.arange(0, 5, 0),
        lambda m: m.arange(300, dtype="int8"),
        lambda m: m.uniform(3, 1, 1),
        lambda m: m.normal(3, std=-1),
        lambda m: m.bernoulli(3, 1.5),
        lambda m: m.multinomial(3, [0.9, 0.9, 0.1]),
        lambda m: m.from_pointer(0, (3,), "int8"),
        lambda m: m.attach(3),
        lambda m: m.normal(3, mean=[0, 1]),
        lambda m: m.eye(3, k=0.5),
        lambda m: m.zeros(3, "f4"),
        lambda m: m.csr([1], [0, 2], [0], (1, 2)),
        lambda m: m.csr([1], [0, 1], [2], (1, 2)),
        lambda m: m.csr([1, 1], [0, 2, 1, 2], [0, 1], (3, 2)),
        lambda m: m.coo([1], [[0], [-1]], (2, 2)),
        lambda m: m.coo([1], [[0.5], [1]], (2, 2)),
        lambda m: m.row_sparse([[1, 2, 3]], [0], (2, 2)),
        lambda m: m.invoke("matmul", [[1, 2], [1, 2, 3]]),
        lambda m: m.invoke("save", ["a.npy", [1]]),
    ],
)
def test_a_mistake_is_a_value_error_and_leaks_nothing(manager, action):
    with pytest.raises(ts.TensorsmithError) as caught:
        action(manager)
    assert isinstance(caught.value, ValueError)
    assert manager.live_bytes == 0


def test_from_pointer():
    manager = ts.Manager()
    memory = (ctypes.c_int16 * 4)(1, 2, 3, 4)
    tensor = manager.from_pointer(ctypes.addressof(memory) + 6, 2, "int16", strides=[-2], keep_alive=memory)
    tensor[1] = 9
    assert (tensor.tolist(), list(memory)) == ([4, 9], [1, 9, 3, 4])


def test_load(manager, tmp_path):
    torch.save({"a": (tied := torch.randn(3, 4).T), "b": tied, "ids": torch.arange(2), "epoch": 1}, tmp_path / "a.pt")
    with manager.child() as child:
        loaded = child.keep(child.load(tmp_path / "a.pt", dtype="bf16"))
    (tmp_path / "a.pt").unlink()
    assert_same(loaded["b"], tied.bfloat16())
    assert (loaded.ties, loaded.metadata, manager.live_bytes) == ([["a", "b"]], {"epoch": "1"}, 24 + 16)
    loaded.close()
    assert manager.live_bytes == 0


def test_invoke(manager):
    a = ts.asarray(array := random_array((3, 3), "float64"))
    ts.assert_close(manager.invoke("matmul", [a, a.T]), array @ array.T, rtol=1e-12)
    ts.assert_close(manager.invoke("sum", a, axis=0), array.sum(0), rtol=1e-12)
    assert_same(manager.invoke("concatenate", [a, a], axis=1), np.hstack([array, array]))
    q, r = manager.invoke("linalg.qr", [a])
    ts.assert_close(manager.invoke("dot", [q, r]), a)
    turned, out = manager.invoke("transpose", [a]), manager.empty((3, 3), "float32")
    assert turned.memory.owner is manager
    assert not np.shares_memory(turned.numpy(), array)
    assert manager.invoke("add", [a, 1], out=out) is out
    assert_same(out, (array + 1).astype(np.float32))
    with pytest.raises(ValueError, match="Did you mean 'matmul'"):
        manager.invoke("matmull", [a, a])


@given(
    seed=st.integers(0, 50),
    format=st.sampled_from(["csr", "coo", "row_sparse"]),
    ranges=st.lists(st.lists(st.integers(0, 6), min_size=2, max_size=2).map(sorted), max_size=3),
    rows=st.slices(6),
)
def test_sparse_agrees_with_scipy(manager, seed, format, ranges, rows):
    theirs = scipy.sparse.random_array(
        (6, 5), density=seed % 4 / 5, rng=seed, format="csr" if format == "csr" else "coo"
    )
    dense = theirs.toarray()
    if format == "row_sparse":
        used = np.flatnonzero(dense.any(1))[::-1]
        ours = manager.row_sparse(dense[used], used, dense.shape)
    else:
        ours = manager.from_scipy(theirs)
    assert ours.format == ours[rows].format == format
    assert_same(ours.to_dense(), dense)
    assert_same(ours[rows].to_dense(), dense[rows])
    assert_same(ours.copy_rows(ranges).to_dense(), np.concatenate([dense[:0], *(dense[a:b] for a, b in ranges)]))
    np.testing.assert_array_equal(ours.to_scipy().toarray(), dense)


def test_sparse_repeats_add_up_and_parts_move_together(manager):
    with manager.child() as child:
        sparse = child.keep(child.coo(ts.asarray([1, 2, 4], "bf16"), [[0, 1, 1], [0, 1, 1], [1, 0, 0]], (2, 2, 2)))
    assert sparse.to_dense().tolist() == [[[0, 1], [0, 0]], [[0, 0], [6, 0]]]


def test_invoke_writes_to_out_as_numpy_does(manager):
    out = manager.full(3, 7.0)
    assert manager.invoke("add", [manager.ones(3), 2], out=out, where=ts.asarray([True, False, False])).tolist() == [
        3,
        7,
        7,
    ]
    assert manager.invoke("flip", [ts.asarray([1, 2, 3])], out=out).tolist() == [3, 2, 1]


def test_what_a_descendant_holds_can_be_kept_and_loans_may_close_in_any_order(manager):
    with ts.Manager() as root:
        tensor = root.keep(root.child().ones(1))
    first, second = ts.Manager(), ts.Manager()
    second.borrow(first.borrow(manager.attach(tensor)))
    first.close()
    second.close()
    assert (tensor.memory.owner, 1.0 in tensor) == (manager, True)
