"""The cast kernels, in every build, against ml_dtypes, NumPy, torch and exact arithmetic."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorsmith as ts
from tensorsmith import _native

pytestmark = [pytest.mark.usefixtures("instruction_set"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS = ["float64", "float32", *NARROW]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def cast(array, dtype, overflow="ieee"):
    return ts.asarray(array).astype(dtype, overflow=overflow).numpy()


def assert_same_values(ours, expected):
    """Bit for bit, except that a NaN may be any NaN."""
    assert ours.dtype == expected.dtype
    is_nan = np.isnan(expected.astype(np.float64))
    np.testing.assert_array_equal(np.isnan(ours.astype(np.float64)), is_nan)
    np.testing.assert_array_equal(ours[~is_nan].view(f"u{ours.itemsize}"), expected[~is_nan].view(f"u{ours.itemsize}"))


def every_pattern(dtype):
    width = np.dtype(dtype).itemsize
    return np.arange(16 if "float4" in dtype else 256**width).astype(f"u{width}").view(dtype)


def float32_edges():
    """Every top half, with the bottom halves that lie on and beside a tie of any narrower type."""
    bottoms = [0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    return (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.uint32(bottoms)).ravel().view(np.float32)


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.product([*NARROW, "float8_e8m0fnu", "float4_e2m1fn"], FLOATS))
)
def test_every_narrow_pattern(source, target):
    values = every_pattern(source)
    assert_same_values(cast(values, target), values.astype(np.float32).astype(target))


@pytest.mark.parametrize("target", [*NARROW, "float64"])
def test_float32_edges(target):
    values = float32_edges()
    assert_same_values(cast(values, target), values.astype(target))


@pytest.mark.parametrize("target", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_values_in_range_agree_with_torch(target):
    values = float32_edges()
    values = values[np.abs(values) <= float(ml_dtypes.finfo(target).max)]
    expected = torch.from_numpy(values).to(getattr(torch, target)).view(torch.uint8).numpy()
    np.testing.assert_array_equal(cast(values, target, "error").view(np.uint8), expected)


def test_float4_and_e8m0_targets():
    values = float32_edges()
    values = values[~np.isnan(values)]
    assert_same_values(cast(values, "float4_e2m1fn"), values.astype("float4_e2m1fn"))
    normal = values[(values >= 2.0**-126) & (values < 1.5 * 2.0**127)]
    assert_same_values(cast(normal, "float8_e8m0fnu", "error"), normal.astype("float8_e8m0fnu"))
    odd = np.float32([0, -1, np.inf, 2.0**-127])
    assert cast(odd, "float8_e8m0fnu").view(np.uint8).tolist() == [255, 255, 255, 0]
    assert cast(odd, "float8_e8m0fnu", "saturate").view(np.uint8).tolist() == [0, 0, 254, 0]


@pytest.mark.parametrize("target", NARROW)
def test_float64_is_rounded_once(target):
    """Just beside a tie, a detour through float32 would land on the tie and go the wrong way."""
    grid = np.unique(every_pattern(target).astype(np.float64))
    grid = grid[np.isfinite(grid) & (grid > 0)]
    ties = (grid[:-1] + grid[1:]) / 2
    np.testing.assert_array_equal(cast(np.nextafter(ties, np.inf), target).astype(np.float64), grid[1:])
    np.testing.assert_array_equal(cast(np.nextafter(ties, 0), target).astype(np.float64), grid[:-1])


def test_int64_is_rounded_once():
    tie = 2**60 + 2**52
    assert cast(np.int64([tie + 1, tie, -tie - 1]), "bfloat16").astype(np.float64).tolist() == [
        2**60 + 2**53,
        2**60,
        -(2**60 + 2**53),
    ]


@pytest.mark.parametrize("target", NARROW)
def test_overflow_policies(target):
    largest = float(ml_dtypes.finfo(target).max)
    values = np.float64([1, largest, -4 * largest, 4 * largest, np.nan])
    np.testing.assert_array_equal(
        cast(values, target, "saturate").astype(np.float64), [1, largest, -largest, largest, np.nan]
    )
    with pytest.raises(OverflowError, match=f"holds -.*overflows {target}"):
        cast(values, target, "error")
    assert np.isnan(cast(values[-1:], target, "error").astype(np.float64)).all()


def test_overflow_is_rounding_past_the_largest_value():
    assert cast(np.float32([464]), "float8_e4m3fn", "error").astype(float) == 448
    assert cast(np.float32([65519.99]), "float16", "error") == 65504
    for value, target in [(464.1, "float8_e4m3fn"), (65520, "float16"), (1e39, "float32")]:
        with pytest.raises(OverflowError, match=target):
            cast(np.float64([*[0] * 3000, value]), target, "error")
    assert cast(np.float64([-1e300]), "float32", "saturate") == np.finfo(np.float32).min


def test_infinity_is_kept_where_the_type_has_it_and_is_an_overflow_elsewhere():
    infinities = np.float32([np.inf, -np.inf] * 8)
    for target, policy in itertools.product(["float16", "bfloat16", "float8_e5m2"], ["error", "saturate"]):
        np.testing.assert_array_equal(cast(infinities, target, policy).astype(np.float32), infinities)
    with pytest.raises(OverflowError, match="holds inf"):
        cast(infinities, "float8_e4m3fn", "error")


@pytest.mark.parametrize(("source", "target"), list(itertools.product([*INTEGERS, "float32", "float64"], INTEGERS)))
def test_casts_to_integers(source, target):
    edges = [
        sign * 2**bits + step for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0, 1)
    ]
    if source in INTEGERS:
        values = np.array([n for n in edges if np.iinfo(source).min <= n <= np.iinfo(source).max], source)
    else:
        values = np.array([n + fraction for n in edges for fraction in (-0.9, 0.0, 0.9)], source)
    exact = [math.trunc(Fraction(value)) for value in values.tolist()]
    clamped = [min(max(n, np.iinfo(target).min), np.iinfo(target).max) for n in exact]
    assert cast(values, target, "saturate").tolist() == clamped
    fits = np.array([a == b for a, b in zip(exact, clamped, strict=True)])
    cast(values[fits], target, "error")
    for value in values[~fits]:
        with pytest.raises(OverflowError):
            cast(np.array([value]), target, "error")


def test_nan_bool_and_complex():
    with pytest.raises(OverflowError, match="holds nan"):
        cast(np.float32([np.nan]), "int32", "error")
    assert cast(np.float32([0, -0.0, 1e-45, np.nan]), "bool").tolist() == [False, False, True, True]
    assert cast(np.array([True, False]), "complex64").tolist() == [1, 0]
    assert cast(np.complex128([1j, 0]), "bool").tolist() == [True, False]
    assert cast(np.complex128([1.5 + 2j]), "complex64").tolist() == [1.5 + 2j]
    assert cast(np.complex64([3]), "int8", "error").tolist() == [3]
    with pytest.raises(OverflowError, match=r"\(3\+1j\)"):
        cast(np.complex64([3 + 1j]), "float32", "error")


@pytest.mark.parametrize("target", FLOATS)
def test_builds_agree_on_every_bit_even_of_nans(target):
    sources = [float32_edges()[::5], *map(every_pattern, NARROW)]
    ours = [cast(values, target).tobytes() for values in sources]
    _native.use_instruction_set("baseline")
    assert ours == [cast(values, target).tobytes() for values in sources]
