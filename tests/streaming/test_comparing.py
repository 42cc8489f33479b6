"""The compare kernel against float64 NumPy, and the assertions on top of it."""

import itertools

import ml_dtypes  # noqa: F401 - registers its dtypes with NumPy
import numpy as np
import pytest
from oracles import random_array

import tensorsmith as ts
from tensorsmith import _native
from tensorsmith.streaming.comparison import Tolerance, compare


def difference(a, b, **tolerance):
    return compare([(ts.asarray(a), ts.asarray(b))], Tolerance(**tolerance))[0]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    "dtypes", list(itertools.combinations_with_replacement(["float64", "float32", "bfloat16", "int8", "int64"], 2))
)
def test_figures_agree_with_numpy(dtypes):
    a = random_array(5003)
    a, b = (
        a.astype(dtypes[0]),
        np.where(np.arange(5003) < 2100, a, a + random_array(5003, seed=1) / 20).astype(dtypes[1]),
    )
    found = difference(a, b, rtol=0.01, atol=0.1)
    _native.use_instruction_set("baseline")
    assert found == difference(a, b, rtol=0.01, atol=0.1)
    a, b = a.astype(np.float64), b.astype(np.float64)
    error, differs = np.abs(a - b), ~np.isclose(a, b, rtol=0.01, atol=0.1)
    relative = np.divide(error, np.abs(b), out=np.zeros_like(b), where=b != 0)
    assert found[:7] == (
        differs.sum(),
        differs.argmax(),
        5003,
        error.max(),
        error.argmax(),
        relative.max(),
        relative.argmax(),
    )
    assert found[7:] == pytest.approx((error @ error, a @ b, a @ a, b @ b), rel=1e-12)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_changed_bit_is_found_anywhere_among_equal_values(dtype):
    b = random_array(2048).astype(dtype)
    for position in range(1000, 2048, 7):
        a = b.copy()
        a[position] = np.nextafter(a[position], 9)
        assert difference(a, b)[:2] == (1, position)


@pytest.mark.usefixtures("instruction_set")
def test_relative_errors_that_differ_only_by_rounding():
    for seed in range(20):
        b = random_array(8192, seed=seed).astype(np.float64)
        relative = np.abs((a := b * 1.7) - b) / np.abs(b)
        assert difference(a, b)[5:7] == (relative.max(), relative.argmax())


@pytest.mark.usefixtures("instruction_set")
def test_special_values_follow_numpy():
    specials = [0.0, -0.0, 1.0, np.inf, -np.inf, np.nan]
    for x, y in itertools.product(specials, specials):
        a, b = np.ones(2048, np.float32), np.ones(2048, np.float32)
        a[1500], b[1500] = x, y
        assert difference(a, b, rtol=0.5).mismatches == (not np.isclose(x, y, rtol=0.5, equal_nan=True))
        assert ts.asarray(a).equals(b) == (x == y)


def test_integers_are_never_rounded():
    assert difference(np.int64([2**60]), np.int64([2**60 + 1])).max_abs == 1
    assert difference(np.uint64([2**64 - 1]), np.uint64([2**64 - 2])).max_abs == 1
    assert not ts.asarray(np.int64([2**60 + 1])).equals(np.float64([2**60]))
    assert ts.asarray(np.int64([-(2**63)])).equals(np.float32([-(2**63)]))
    assert difference(np.complex64([3 + 4j]), np.int8([0])).max_abs == 5


def test_approx_eq_is_a_distance():
    ts.asarray([0.004, np.nan]).assert_approx_eq([0.006, np.nan], 2)
    with pytest.raises(AssertionError, match="1 of 1 elements"):
        ts.asarray([0.0]).assert_approx_eq([0.011], precision=2)
    with pytest.raises(AssertionError, match=r"\(1,\) against \(1, 1\)"):
        ts.asarray([0.0]).assert_approx_eq([[0.0]], 2)
    assert not ts.asarray([0.0]).equals([[0.0]])


def test_a_failure_shows_the_count_the_first_and_the_worst():
    a, b = np.zeros((4, 5)), np.zeros((4, 5))
    a[1:3], a[2, 4] = 1, 9
    with pytest.raises(AssertionError) as caught:
        ts.assert_close({"m": {"w": a}, "same": b, "extra": b}, {"m": {"w": b}, "same": b}, rtol=0, atol=0.5)
    assert str(caught.value).splitlines() == [
        "only the actual mapping has 'extra'",
        "'m.w': 10 of 20 elements differ (rtol=0, atol=0.5)",
        *(f"  at [1, {column}]: 1.0 against 0.0" for column in range(5)),
        "  and 5 more",
        "  worst absolute error 9 at [2, 4]: 9.0 against 0.0",
    ]
