"""Programs, sums, products and masks against NumPy, on every instruction set. Nothing here needs torch."""

import math
import struct

import ml_dtypes  # noqa: F401  (NumPy learns the names of its dtypes)
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorsmith as ts
from tensorsmith import _native
from tensorsmith.core.tensor import as_tensor
from tensorsmith.sources import masks, quickselect
from tensorsmith.sources.expression import Opcode, added, evaluated, term, where
from tensorsmith.sources.product import product
from tensorsmith.sources.totals import Formula, from_sums, scaled_by_row

pytestmark = [pytest.mark.usefixtures("instruction_set"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def of(array):
    return term(ts.asarray(array))


def values(expression):
    return as_tensor(evaluated(term(expression))).numpy()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("size", [1, 15, 512, 1100])
def test_every_opcode(dtype, size):
    arrays = [normal(size, dtype, seed) for seed in range(2)]
    specials = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-40]
    arrays[0][1:7], arrays[1][4:10] = specials[: len(arrays[0][1:7])], specials[: len(arrays[1][4:10])]
    x, y = (array.astype("float64" if dtype == "float64" else "float32") for array in arrays)
    a, b = map(of, arrays)
    cases = [
        (a * b + 0.1, x * y + 0.1),  # which a fused multiply-add would round differently
        (-a / b - a, -x / y - x),
        (where(a < b, abs(a), -0.0), np.where(x < y, abs(x), -0.0)),
        (where(a, b, arrays[0][0].item()) * of(arrays[1][:1]), np.where(x != 0, y, x[0]) * y[0]),
    ]
    for expression, expected in cases:
        expected[np.isnan(expected)] = np.nan  # one NaN, for the same bytes everywhere
        assert values(expression).tobytes() == expected.tobytes()


def test_a_result_joins_the_next_program():
    x, y = normal((2, 40))
    a, b = of(x), of(y)
    first = evaluated(where(a < b, -a, abs(b)) / 3)
    second = evaluated(term(first) * first + a)
    expected = np.where(x < y, -x, abs(y)) / 3
    assert second.source.inputs == first.source.inputs
    np.testing.assert_array_equal(as_tensor(second).numpy(), expected * expected + x)


def test_many_values_alive_at_once():
    rows = normal((40, 600))
    terms = [of(row) * 3 for row in rows]
    np.testing.assert_array_equal(values(added(terms) * added(terms[::-1])), sum(rows * 3) * sum(rows[::-1] * 3))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_are_summed_in_order(dtype):
    @settings(max_examples=25)
    @given(st.integers(1, 9), st.sampled_from([1, 2, 95, 97, 193, 385, 800]), st.integers(1, 140))
    def check(rows, depth, columns):
        left, right = normal((rows, depth), dtype), normal((depth, columns), dtype, seed=1)
        expected = np.cumsum(left[:, :, None] * right, axis=1)[:, -1]
        result = as_tensor(product(ts.asarray(left), ts.asarray(right)))
        assert result.tobytes() == expected.tobytes()
        assert result[rows // 2 :, columns // 3 :].tobytes() == expected[rows // 2 :, columns // 3 :].tobytes()

    check()


def scaled_sums(sums, factor):
    return [each * factor for each in sums]


def over_root(sums):
    return [1 / math.sqrt(sums[0])]


@pytest.mark.parametrize("shape", [(1,), (33,), (7, 150), (2, 3, 700)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_of_a_tensor_and_of_its_rows(shape, dtype, tiny_chunks):
    x, y = normal(shape, dtype), normal(shape[-1:], dtype, seed=1)
    a, b = of(x), of(y)
    numbers = from_sums(Formula(scaled_sums, (2,)), [a * b, abs(a), a * b], "w", 3)
    expected = [2 * math.fsum(each.ravel()) for each in (x * y, abs(x), x * y)]
    tolerance = 1e-6 if dtype == "float32" else 1e-12
    np.testing.assert_allclose([values(each) for each in numbers], expected, rtol=tolerance)
    rows = as_tensor(scaled_by_row(a + b, Formula(over_root), [a * a], "w"))
    expected = (x + y) / np.sqrt((x * x).sum(-1, np.float64, keepdims=True))
    np.testing.assert_allclose(rows.numpy(), expected, rtol=tolerance)
    assert rows[..., 1:].tobytes() == rows.numpy()[..., 1:].tobytes()


def test_sums_are_taken_in_float64():
    x = np.array([2**24, *[1] * 999, -(2**24)], np.float32)
    assert values(from_sums(Formula(scaled_sums, (1,)), [of(x)], "w")[0]) == 999


def with_ties(size, kind):
    x = normal(size)
    return {
        "none": x,
        "16 bits": x.astype("bfloat16").astype("float32"),
        "few values": x.round(1),
        "mostly zero": x * (x > 1),
        "subnormal": (x * 3).round() * np.float32(1e-45),
    }[kind]


@pytest.mark.parametrize("kind", ["none", "16 bits", "few values", "mostly zero", "subnormal"])
@pytest.mark.parametrize("chunk_bytes", [9000, 2**23])
def test_the_largest_of_a_long_tensor_are_the_earliest_of_equals(kind, chunk_bytes, monkeypatch):
    monkeypatch.setattr("tensorsmith.sources.team._MOST_CHUNK_BYTES", chunk_bytes)
    x = with_ties((90, 101), kind).T
    order = np.argsort(-abs(x).ravel(), stable=True)
    for count in (1, 1234, x.size // 2, x.size - 1):
        mask = values(masks.largest(of(x), count, "w"))
        assert np.flatnonzero(mask).tolist() == sorted(order[:count])


@pytest.mark.parametrize("kind", ["none", "few values", "mostly zero"])
@pytest.mark.parametrize("size", [2, 16, 17, 300, quickselect.MOST_ELEMENTS])
def test_the_largest_of_a_short_tensor(kind, size):
    x = with_ties(size, kind)
    for count in (0, 1, size // 3, size - 1, size):
        mask = values(masks.largest(of(x), count, "w") + of(np.zeros(size, np.float32)))
        assert sorted(abs(x)[mask == 1]) == sorted(abs(x))[size - count :]


@pytest.mark.parametrize("size", [100, 10_000])
@pytest.mark.parametrize("spoiler", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_refused_by_name(size, spoiler):
    x = normal(size)
    x[77] = spoiler
    for expression in (
        masks.largest(of(x), 5, "w"),
        from_sums(Formula(scaled_sums, (1,)), [of(x)], "w")[0],
        scaled_by_row(of(x), Formula(over_root), [abs(of(x))], "w"),
    ):
        with pytest.raises(ts.TensorsmithError, match="'w' holds NaN, infinity"):
            values(expression)


def test_a_random_mask_depends_on_its_key_and_position_alone():
    mask = as_tensor(evaluated(masks.at_random((200, 500), 0.3, "a")))
    flat, other = (values(masks.at_random((100_000,), 0.3, key)) for key in "ab")
    np.testing.assert_array_equal(mask.T[7::3].numpy(), flat.reshape(200, 500).T[7::3])
    shares = [flat.mean(), (flat * other).mean(), (flat[1:] * flat[:-1]).mean()]
    np.testing.assert_allclose(shares, [0.3, 0.09, 0.09], atol=0.005)
    assert [values(masks.at_random((999,), density, "a")).sum() for density in (0, 1)] == [0, 999]


def code(*steps):
    """From (opcode, target, operand)."""
    return b"".join(struct.pack("<6Id", *step, 0, 0, 0, 0) for step in steps)


def floats(count):
    return memoryview(bytearray(4 * count))


LOAD, STORE, TOTAL = (Opcode.LOAD, 0, 0), (Opcode.STORE, 0, 0), (Opcode.TOTAL, 0, 0)
EVALUATE = {
    "code": code(LOAD, STORE),
    "working": "float32",
    "inputs": [floats(8)],
    "dtypes": ["float32"],
    "out": floats(8),
    "dtype": "float32",
}
TOTALS = {"code": code(LOAD, TOTAL), "working": "float32", "inputs": [floats(8)], "dtypes": ["float32"]}
TOTALS |= {"rows": 2, "length": 4}
MULTIPLY = {"left": floats(6), "right": floats(14), "pitch": 5, "out": floats(8), "rows": 2}
MULTIPLY |= {"working": "float32", "adds": False}
TALLY = {"prefix": 0, "shift": 16, "width": 16}
REFUSALS = {
    "evaluate": (
        EVALUATE,
        [
            {"code": b""},
            {"code": code(LOAD, STORE)[:-1]},
            {"code": code(LOAD, (99, 0, 0))},
            {"code": code((Opcode.LOAD, 0, 1), STORE)},
            {"code": code((Opcode.LOAD, 2, 0), STORE)},
            {"code": code(LOAD, (Opcode.STORE, 0, 2**32 - 1))},
            {"code": code(LOAD, TOTAL)},
            {"working": "float16"},
            {"inputs": [floats(7)]},
            {"inputs": [floats(8)[:-1]]},
            {"dtypes": []},
            {"dtypes": ["float64"]},
            {"dtypes": ["nothing"]},
            {"dtypes": ["float4_e2m1fn"], "inputs": [floats(1)]},
            {"out": floats(9)},
            {"out": floats(1), "dtype": "float4_e2m1fn"},
        ],
    ),
    "totals": (TOTALS, [{"rows": 3}, {"length": 2**63 + 4}, {"code": code(LOAD, STORE)}]),
    "multiply": (
        MULTIPLY,
        [
            {"left": floats(8)},
            {"left": floats(0)},
            {"right": floats(13)},
            {"pitch": 3},
            {"pitch": 0},
            {"pitch": 2**63},
            {"out": floats(7)},
            {"rows": 0},
            {"working": "int32"},
        ],
    ),
    "Tally": (TALLY, [{"shift": -1}, {"shift": 17}, {"shift": 32, "width": 0}, {"shift": 0, "width": 17}]),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_the_binding_checks_every_extent(name):
    sound, changes = REFUSALS[name]
    getattr(_native, name)(*sound.values())
    for change in changes:
        with pytest.raises(ValueError, match=r"\w"):
            getattr(_native, name)(*(sound | change).values())


def test_the_kernels_write_to_no_read_only_buffer():
    frozen = {"out": memoryview(bytes(32))}
    for function, arguments in [
        (_native.evaluate, (EVALUATE | frozen).values()),
        (_native.multiply, (MULTIPLY | frozen).values()),
        (_native.uniform, (0, 0, frozen["out"])),
    ]:
        with pytest.raises(BufferError):
            function(*arguments)
