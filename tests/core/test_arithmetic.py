"""A Tensor's operators and `stack`, against NumPy. Only the tests of model folders need torch."""

import itertools
import operator
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import tensorsmith as ts
from tensorsmith.storage.local import LocalFile

BINARY = [operator.add, operator.sub, operator.mul, operator.truediv]
FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
OTHERS = ["bool", "int8", "uint8", "int16", "int32", "int64", "uint64", "complex64", "complex128"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, as the oracle divides by zero


def numbers(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).standard_normal(shape) * 3
    if np.dtype(dtype).kind == "c":
        values = np.round(values) + 1j * np.round(values * 2)  # whose products are exact, fused or not
    return np.asarray(np.abs(values) if np.dtype(dtype).kind == "u" else values).astype(dtype)


def assert_equal(tensor, expected):
    """In dtype, shape and every value. NaN matches NaN."""
    expected = np.asarray(expected)
    assert (tensor.dtype.name, tensor.shape) == (expected.dtype.name, expected.shape)
    wide = expected.dtype if expected.dtype.kind in "biuc" else np.float64
    np.testing.assert_array_equal(tensor.numpy().astype(wide), expected.astype(wide))


def in_order(left, right):
    """A product that is summed from its first term to its last."""
    result = np.zeros((len(left), right.shape[1]), left.dtype)
    for column, row in zip(left.T, right, strict=True):
        result += column[:, None] * row
    return result


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder, numbering = tmp_path_factory.mktemp("operands"), itertools.count()

    def store(*arrays):
        path = folder / f"{next(numbering)}.safetensors"
        names = [f"w{number}" for number in range(len(arrays))]
        ts.save({name: np.array(array) for name, array in zip(names, arrays, strict=True)}, path)
        checkpoint = ts.open(path)
        return checkpoint["w0"] if len(arrays) == 1 else [checkpoint[name] for name in names]

    return store


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read_runs = [], LocalFile.read_runs
    monkeypatch.setattr(LocalFile, "read_runs", lambda *given: sizes.append(len(given[3])) or read_runs(*given))
    return sizes


def some_view(draw, shape):
    """A function that gives the same view of a tensor and of an array."""
    index = draw(npst.basic_indices(shape, allow_newaxis=True, max_dims=4))
    axes = draw(st.permutations(range(len(shape))))
    views = [lambda x: x, lambda x: x[index], lambda x: x.transpose(axes), lambda x: x.transpose(axes).reshape(-1)]
    return draw(st.sampled_from(views))


def some_operand(draw, shape, pool):
    """A strided view of one of the pool's tensors, which can be broadcast with `shape`."""
    own = [draw(st.sampled_from([length, length, 1])) for length in shape[draw(st.integers(0, len(shape))) :]]
    step, size = draw(st.sampled_from([1, 1, 2, -1])), int(np.prod(own))
    is_transposed = draw(st.booleans())
    flat = [each[::step][:size] for each in draw(st.sampled_from(pool))]
    return [each.reshape(own[::-1]).T if is_transposed else each.reshape(own) for each in flat]


def some_expression(draw, pool, operations, scalars):
    """A deferred tensor, and the same steps taken by NumPy. The pool's first tensor is stored."""
    shape = draw(npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=6))
    tensor, array = (each[: int(np.prod(shape))].reshape(shape) for each in pool[0])
    for _ in range(draw(st.integers(1, 6))):
        kind = draw(st.sampled_from(["tensor", "tensor", "scalar", "itself", "negation"]))
        if kind == "negation":
            tensor, array = -tensor, -array
        else:
            if kind == "tensor":
                others = some_operand(draw, array.shape, pool)
            else:
                others = [draw(scalars)] * 2 if kind == "scalar" else [tensor, array]
            operation, order = draw(st.sampled_from(operations)), draw(st.sampled_from([1, -1]))
            tensor, array = (operation(*pair[::order]) for pair in zip((tensor, array), others, strict=True))
        view = some_view(draw, array.shape)
        tensor, array = view(tensor), np.asarray(view(np.asarray(array)))
    return tensor, array


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_expressions_are_computed_wide_and_rounded_once(stored, dtype, tiny_chunks):
    arrays = [numbers(500, dtype, seed) for seed in range(3)]
    tensors = [*stored(*arrays[:2]), ts.asarray(arrays[2])]
    working = "float64" if dtype == "float64" else "float32"
    pool = [(tensor, array.astype(working)) for tensor, array in zip(tensors, arrays, strict=True)]

    @settings(max_examples=40)
    @given(st.data())
    def check(data):
        tensor, array = some_expression(data.draw, pool, BINARY, st.sampled_from([0, 3, True, -0.1, 1e-3]))
        assert (tensor.dtype.name, tensor.memory) == (dtype, None)
        assert_equal(tensor.astype(working), array)
        assert_equal(tensor.astype(dtype, overflow="ieee"), array.astype(dtype))

    check()


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_random_expressions_of_integers_wrap_as_in_numpy(stored, dtype, tiny_chunks):
    limits = np.iinfo(dtype)
    arrays = np.random.default_rng(0).integers(limits.min, limits.max, (2, 500), dtype)
    pool = list(zip([stored(arrays[0]), ts.asarray(arrays[1])], arrays, strict=True))

    @settings(max_examples=40)
    @given(st.data())
    def check(data):
        assert_equal(*some_expression(data.draw, pool, BINARY[:3], st.sampled_from([0, 3, int(limits.max)])))

    check()


@pytest.mark.parametrize("operation", [*BINARY, operator.matmul])
def test_dtypes_meet_as_in_numpy(operation):
    arrays = [numbers((3, 3), dtype, seed) for seed, dtype in enumerate([*OTHERS, "float16", "float32", "float64"])]
    scalars = [] if operation is operator.matmul else [True, 3, 0.5, 2j]
    for pair in itertools.product([*arrays, *scalars], repeat=2):
        if not any(isinstance(each, np.ndarray) for each in pair):
            continue
        tensors = [ts.asarray(each) if isinstance(each, np.ndarray) else each for each in pair]
        try:
            expected = operation(*pair)
        except TypeError:
            with pytest.raises(ts.TensorsmithError, match="can't compute this with bool"):
                operation(*tensors)
            continue
        result = operation(*tensors)
        if operation is operator.matmul and expected.dtype.kind in "fc":  # NumPy sums in another order
            assert result.dtype.name == expected.dtype.name
            np.testing.assert_allclose(result.numpy(), expected, rtol=1e-3, atol=1e-4)
        else:
            assert_equal(result, expected)


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("bfloat16", "float64", "float64"),
        ("bfloat16", "bool", "bfloat16"),
        ("float8_e4m3fn", "bfloat16", "bfloat16"),
        ("float8_e4m3fn", "float8_e5m2", "float32"),
        ("float4_e2m1fn", "float4_e2m1fn", "float32"),
        ("q8_0", "float16", "float32"),
    ],
)
def test_narrow_and_packed_dtypes(left, right, dtype):
    a = ts.asarray(numbers((2, 32))).astype(left, overflow="saturate")
    b = ts.asarray(numbers((2, 32), seed=1)).astype(right, overflow="saturate")
    assert_equal(a * b, (a.astype("float64").numpy() * b.astype("float64").numpy()).astype(dtype))


def test_a_chain_that_changes_its_dtype(stored):
    whole, narrow = np.array([100, 120, -7], np.int8), numbers(3, "bfloat16")
    a, b = stored(whole, narrow)
    assert_equal((a + a) / 3 * b, (whole + whole) / 3 * narrow.astype("float64"))  # the sum wraps first
    assert_equal(b * 1.1 * 1j, narrow.astype("float32") * 1.1 * 1j)


def test_in_memory_each_operation_is_done_at_once():
    values = numbers(50, "bfloat16")
    expected = (values.astype("float32") * 1.1).astype("bfloat16") + values
    tensor = ts.asarray(values)
    result = tensor * 1.1 + tensor
    values[:] = 0
    assert_equal(result, expected)


def test_the_rounding_stays_last_through_joins_and_picked_rows(stored):
    values = numbers((4, 5), "bfloat16")
    third, wide = stored(values) / 3, values.astype("float32") / 3
    assert_equal(third.copy_rows([(2, 4), (0, 1)]).astype("float32"), wide[[2, 3, 0]])
    assert_equal(ts.stack([third, third], 1).astype("float32"), np.stack([wide, wide], 1))
    assert_equal(ts.concatenate([third, third]) * 3, (np.concatenate([wide, wide]) * 3).astype("bfloat16"))
    assert_equal(third.astype("bfloat16") * 1.5, (wide.astype("bfloat16").astype("float32") * 1.5).astype("bfloat16"))


def test_only_the_result_can_overflow(stored, tmp_path):
    tensor = stored(np.array([1, 60000], np.float16))
    assert ((tensor + tensor) / 2).tolist() == [1, 60000]
    assert (tensor * 2)[:1].tolist() == [2]
    with pytest.raises(ts.TensorsmithError, match="'w0' holds 120000, which overflows float16"):
        ts.save({"w": tensor * 2}, tmp_path / "a.safetensors")
    for options, largest in [({"overflow": "saturate"}, 65504), ({"dtype": "float32"}, 120000)]:
        ts.save({"w": tensor * 2}, tmp_path / "a.safetensors", force=True, **options)
        assert ts.open(tmp_path / "a.safetensors")["w"].tolist() == [2, largest]


@pytest.mark.parametrize("dtype", ["float32", "int64", "complex64"])
@pytest.mark.parametrize("step", [lambda x, a: x + a, lambda x, a: a - x, lambda x, a: x + x - x + a])
def test_a_chain_of_any_length_reads_its_operand_once(stored, bytes_read, dtype, step):
    array = expected = numbers(7, dtype)
    tensor = result = stored(array)
    bytes_read.clear()
    for _ in range(1200):
        result, expected = step(result, tensor), step(expected, array)
    assert bytes_read == []
    assert_equal(result, expected)
    assert bytes_read == [array.nbytes]


def test_the_mean_of_many(stored):
    arrays = numbers((300, 9), "bfloat16")
    assert_equal(sum(stored(*arrays)) / 300, (sum(arrays.astype("float32")) / 300).astype("bfloat16"))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x[::-1, ::-1].T + 1,
        lambda x: (x + x.T) / 2,
        lambda x: (x[0] @ x)[None].broadcast_to((2, 2)),
        lambda x: (x + 1).astype("bfloat16"),
    ],
)
def test_what_nests_too_deeply_is_refused_as_it_is_built(stored, tmp_path, step):
    results, expected = [stored(np.eye(2, dtype="float32"))], ts.asarray(np.eye(2, dtype="float32"))
    with pytest.raises(ts.TensorsmithError, match=r"too many products, views and casts.*copy\(\)"):
        results.extend(step(results[-1]) for _ in range(1000))
    for _ in results[1:]:
        expected = step(expected)
    ts.save({"w": results[-1]}, tmp_path / "a.safetensors")
    assert ts.open(tmp_path / "a.safetensors")["w"].equals(expected)


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda t: t + t.T, ValueError, r"\(2, 3\) and \(3, 2\) can't be broadcast"),
        (lambda t: t @ t, ValueError, r"can't multiply the shapes \(2, 3\) and \(2, 3\)"),
        (lambda t: t[None] @ t.T, ValueError, "takes matrices and vectors"),
        (lambda t: t[0, 0] @ t, ValueError, "takes matrices and vectors"),
        (lambda t: t * 10**400, ValueError, "smaller number"),
        (lambda t: t.astype("uint8") + 300, ValueError, "300 out of bounds for uint8"),
        (lambda t: -t.astype("bool"), TypeError, "bool"),
        (lambda t: ts.stack([]), ValueError, "nothing to stack"),
        (lambda t: ts.stack([t, t.T]), ValueError, r"can't stack the shapes \(2, 3\) and \(3, 2\)"),
        (lambda t: ts.stack([t, t.astype("float16")]), ValueError, "float32 with float16"),
        (lambda t: ts.stack([t, t], 3), IndexError, "axis 3"),
    ],
)
def test_mistakes_are_explained_before_any_read(stored, action, kind, message):
    with pytest.raises(kind, match=message) as caught:
        action(stored(numbers((2, 3))))
    assert isinstance(caught.value, ts.TensorsmithError)


def test_codes_are_not_taken_for_values(tmp_path):
    config = {"model_type": "llama"}
    ts.save({"model.layers.0.mlp.up_proj.weight": numbers((4, 32))}, f"{tmp_path}/m/", config=config, quantize="w8a8")
    with pytest.raises(ts.TensorsmithError, match="dequantize=True"):
        ts.open(tmp_path / "m")["model.layers.0.mlp.up_proj.weight"] * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int32", "bool", "complex64"])
def test_random_products(stored, dtype, tiny_chunks):
    arrays = [numbers(900, dtype, seed) for seed in range(2)]
    tensors = stored(*arrays)
    wide = [array.astype("float32" if dtype == "bfloat16" else dtype) for array in arrays]

    @settings(max_examples=25)
    @given(st.lists(st.integers(0, 13), min_size=4, max_size=4), st.data())
    def check(sizes, data):
        def factors(a, b):
            rows, depth, columns, last = sizes
            left = a[: rows * depth].reshape(depth, rows).T
            middle = b[::-2][: depth * columns].reshape(depth, columns)
            return left, middle, a[: columns * last].reshape(columns, last)

        (a, b, c), (x, y, z) = factors(*tensors), factors(*wide)
        choices = [
            (a @ b, in_order(x, y)),
            (a @ b @ c, in_order(in_order(x, y), z)),
            (a @ (b @ c), in_order(x, in_order(y, z))),
            ((a + a) @ b * (a @ b), in_order(x + x, y) * in_order(x, y)),
        ]
        tensor, expected = data.draw(st.sampled_from(choices))
        view = some_view(data.draw, expected.shape)
        assert_equal(view(tensor), view(expected).astype(dtype))

    check()


def test_products_with_vectors(stored):
    matrix, vector = np.arange(12.0).reshape(3, 4), np.arange(4.0)
    m, v = stored(matrix, vector)
    assert_equal(m @ v, matrix @ vector)
    assert_equal(v @ m.T, vector @ matrix.T)
    assert_equal(v @ v, vector @ vector)


@pytest.mark.parametrize(
    ("expression", "passes"),
    [(lambda w: w @ w[0], 1), (lambda w: w @ (w.T @ w[:, :2]), 2), (lambda w: w - w[:, :1] * (w[:, 0] @ w), 2)],
)
def test_a_tall_matrix_is_not_read_again_for_each_chunk(stored, bytes_read, expression, passes):
    array = np.random.default_rng(0).integers(-1, 2, (40_000, 64)).astype("float32")
    result = expression(stored(array))
    bytes_read.clear()
    assert_equal(result, expression(array))
    assert sum(bytes_read) < (passes + 2.1) * array.nbytes  # a column is read through its gaps


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (3, 4, 2)])
def test_stack_on_every_axis(stored, shape, dtype, tiny_chunks):
    arrays = [numbers(shape, dtype, seed) for seed in range(3)]
    for axis in range(-len(shape) - 1, len(shape) + 1):
        deferred = ts.stack([stored(arrays[0]), ts.asarray(arrays[1]), arrays[2]], axis)
        at_once = ts.stack(iter(arrays), axis)
        assert (deferred.memory is None, at_once.memory is None) == (True, False)
        assert_equal(deferred, np.stack(arrays, axis))
        assert_equal(at_once, np.stack(arrays, axis))


def test_a_slice_of_a_result_reads_only_its_part(stored, bytes_read):
    a, b = stored(numbers((100, 2000)), numbers((100, 2000), seed=1))
    bytes_read.clear()
    result, product = ts.stack([(a + b) / 2, -a]), a @ b.T
    assert bytes_read == []
    result[0, 7, :10].tolist()
    assert sum(bytes_read) == 2 * 10 * 4
    product[3, 5].item()
    assert sum(bytes_read) == 2 * 10 * 4 + 2 * 2000 * 4


def test_the_same_bytes_on_any_threads_and_in_any_chunks(stored, tmp_path, instruction_set, request):
    arrays = [numbers((21, 70), "bfloat16", seed) for seed in range(2)]
    a, b = stored(*arrays)
    x, y = (array.astype("float32") for array in arrays)
    results = {"mean": (a + b * 0.3) / a[0], "product": a @ b.T * 2}
    expected = {"mean": (x + y * 0.3) / x[0], "product": in_order(x, y.T) * 2}
    for threads in (1, 5):
        ts.save(results, tmp_path / "a.safetensors", threads=threads, force=True)
        for name, tensor in ts.open(tmp_path / "a.safetensors").items():
            assert tensor.tobytes() == expected[name].astype("bfloat16").tobytes()
        request.getfixturevalue("tiny_chunks")  # from the second round on


@pytest.mark.parametrize(
    "expression",
    [lambda t: (t + 1) / 2, lambda t: t.astype("int8") * 3, lambda t: t @ t.T, lambda t: ts.stack([t, -t]) * 2],
)
def test_tied_tensors_stay_tied(stored, tmp_path, expression):
    tensor, other = stored(numbers((3, 4)), numbers((3, 4), seed=1))
    results = {"a": expression(tensor), "b": expression(tensor[:]), "c": expression(other), "d": expression(-tensor)}
    assert ts.save(results, tmp_path / "a.safetensors", dedupe=True).tensors == ("a", "c", "d")


def test_equality_is_identity(stored):
    tensor = stored(numbers(3))
    assert (tensor + 0 == tensor) is False
    assert len({tensor, tensor, tensor * 1}) == 2


def test_augmented_assignment_makes_a_new_tensor(stored):
    first = tensor = ts.asarray([1.0, 2.0])
    tensor += 1
    assert (first.tolist(), tensor.tolist()) == ([1, 2], [2, 3])
    first[:] += first[::-1] * stored(np.array([10.0, 100.0]))
    assert first.tolist() == [21, 102]


@pytest.mark.parametrize("operation", [operator.mul, operator.matmul])
def test_a_deferred_result_keeps_no_values(tmp_path, operation):
    ts.save({"w": np.ones(3)}, tmp_path / "a.safetensors")
    factor = ts.asarray(np.ones(3))
    with ts.open(tmp_path / "a.safetensors") as checkpoint:
        result = operation(checkpoint["w"], factor)
        assert result.numpy().sum() == 3
        factor[:] = 2
        assert result.numpy().sum() == 6
    with pytest.raises(ts.TensorsmithError, match="closed"):
        result.numpy()


def test_a_manager_owns_what_is_computed_from_its_tensors(stored, device):
    with ts.Manager(device=device, limit=200) as manager:
        ones = manager.ones((2, 2))
        results = [ts.asarray(1.0).to(device) + ones, ones @ ones, ts.stack([ones, ones])]
        assert [(each.memory.owner, each.device) for each in results] == [(manager, device)] * 3
        assert [each.tolist()[0] for each in results] == [[2, 2], [2, 2], [[1, 1], [1, 1]]]
        deferred = ones + stored(numbers(2))
        assert manager.live_bytes == 5 * 32
        with pytest.raises(ts.TensorsmithError, match="limit"):
            results[2] * 2
    for tensor in (*results, deferred):
        with pytest.raises(ts.TensorsmithError, match="freed"):
            tensor.tolist()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_with_numpy_on_either_side_the_result_is_numpys(stored, dtype):
    array = numbers((3, 3), dtype)
    others = [numbers((3, 3), seed=1), numbers(3, "int8"), np.array(2.0)]
    scalars = [np.float64(0.1), np.float32(3), np.int64(2), np.complex128(1j), np.True_, ml_dtypes.bfloat16(2)]
    for tensor in (stored(array), ts.asarray(array)):
        cases = [*itertools.product(BINARY, others + scalars), (operator.matmul, others[0])]
        for (operation, other), order in itertools.product(cases, (1, -1)):
            result, expected = operation(*(tensor, other)[::order]), operation(*(array, other)[::order])
            assert isinstance(result, np.ndarray)
            np.testing.assert_array_equal(result, expected, strict=True)
        target = same = np.ones((3, 3))
        target += tensor
        np.multiply(target, tensor, out=target)
        assert target is same
        np.testing.assert_array_equal(target, (np.ones((3, 3)) + array) * array)
        tensor -= target
        np.testing.assert_array_equal(tensor, array - target, strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_constant(tmp_path):
    ts.save({"w": ts.asarray(numbers(8192, "bfloat16")).broadcast_to((6000, 8192))}, tmp_path / "a.safetensors")
    script = """if True:
        import tensorsmith as ts
        w = ts.open("a.safetensors")["w"]
        results = {
            "mean": (w + w[::-1]) / 2,
            "experts": ts.stack([w[:40, n : n + 256] @ w[n : n + 256] for n in range(20)]),
            "sum": sum(w[:40, n : n + 900] @ w[n : n + 900] for n in range(6)),
            "large lefts": sum(w[n : n + 64].reshape(4096, 128) @ w[n : n + 2].reshape(128, 128) for n in range(90)),
        }
        ts.save(results, "b.safetensors", threads=2)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert int(done.stdout) < 150 * 1024


@pytest.mark.consumer
@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"quantize": "w8a8"}], ids=str)
def test_the_mean_of_two_models_is_a_model(tmp_path, options):
    models = pytest.importorskip("library_models")
    model = models.causal_model(tie_word_embeddings=True).bfloat16()
    model.save_pretrained(tmp_path / "a")
    for parameter in model.parameters():
        parameter.data = parameter.data.flip(-1)
    model.save_pretrained(tmp_path / "b")
    a, b = ts.open(tmp_path / "a"), ts.open(tmp_path / "b")
    dtype = options.get("dtype", "bfloat16")
    means = {k: ((a[k].numpy().astype("float32") + b[k].numpy().astype("float32")) / 2).astype(dtype) for k in a}
    ts.save({k: (a[k] + b[k]) / 2 for k in a}, f"{tmp_path}/ours/", like=a, **options)
    ts.save(means, f"{tmp_path}/numpy/", like=a, **options)
    for path in (tmp_path / "numpy").iterdir():
        assert path.read_bytes() == (tmp_path / "ours" / path.name).read_bytes()
    with warnings.catch_warnings(action="ignore"):
        assert models.logits(models.load_causal_model(tmp_path / "ours")).isfinite().all()
