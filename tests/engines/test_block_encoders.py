"""The encoders of GGUF's quantised types: against ggml's bytes, and against the gguf package's decoders."""

import ctypes
from functools import cache

import gguf
import llama_cpp_programs
import ml_dtypes
import numpy as np
import pytest

import tensorsmith as ts
from tensorsmith import _native
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.sources.deferred import requested_cast
from tensorsmith.sources.view import tie_key
from tensorsmith.sources.weighted import weighted_cast

# The most that each may lose of normal values: the root mean square of the error, over that of the values.
ERRORS = {
    "q8_0": 0.006,
    "q6_k": 0.02,
    "q5_k": 0.04,
    "q5_1": 0.042,
    "q5_0": 0.047,
    "q4_k": 0.08,
    "iq4_nl": 0.085,
    "iq4_xs": 0.085,
    "q4_1": 0.085,
    "q4_0": 0.095,
    "q3_k": 0.165,
    "q2_k": 0.32,
}
every_type = pytest.mark.parametrize("name", ERRORS)
SHAPE = ROWS, COLUMNS = 23, 768  # which leaves the last vector of blocks part empty


def normal(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def importance_of(shape=COLUMNS):
    return np.exp(normal(shape, seed=1))


@cache
def awkward_values():
    random = np.random.default_rng(0)

    def noise():
        return random.normal(size=SHAPE)

    def powers(low, high, run):
        return 10 ** random.uniform(low, high, (ROWS, COLUMNS // run)).repeat(run, 1)

    kinds = {
        "weights": 0.02 * noise(),
        "bfloat16": (0.02 * noise()).astype(ml_dtypes.bfloat16),
        "integers": random.integers(-4, 5, SHAPE),
        "zeros": 0 * noise(),
        "sparse": noise() * (random.random(SHAPE) < 0.05),
        "constant groups": noise()[:, ::32].repeat(32, 1),
        "constant blocks": noise()[:, ::256].repeat(256, 1),
        "nearly constant": noise()[:, ::32].repeat(32, 1) + noise() * powers(-8, 0, 256),
        "positive": abs(noise()),
        "negative": -abs(noise()),
        "tiny and nearly constant": -(1 + 1e-6 * noise()) * powers(-36, 0, 256),
        "tiny": noise() * powers(-20, -3, 256),
        "subnormal": noise() * powers(-46, -34, 256),
        "unlike groups": noise() * powers(-25, 3, 16),
        "unlike values": noise() * powers(-30, 4, 1),
        "outliers": random.standard_cauchy(SHAPE).clip(-6e4, 6e4),
        "large": 3e3 * noise(),
    }
    return {kind: values.astype(np.float32) for kind, values in kinds.items()}


IMPORTANCES = {
    "none": None,
    "usual": importance_of(),
    "mostly zero": importance_of() * (normal(COLUMNS) > 1) * (np.arange(COLUMNS) > 300),
    "extreme": importance_of() ** 6,
}


def kind_of(name):
    return gguf.GGMLQuantizationType[name.upper()]


def quantised(tensor, name, importance=None, overflow="error"):
    tensor = ts.asarray(tensor) if isinstance(tensor, np.ndarray) else tensor
    if importance is None:
        return requested_cast(tensor, DTYPES[name], overflow)
    return weighted_cast(tensor, DTYPES[name], ts.asarray(importance), overflow)


def bytes_of(tensor):
    out = memoryview(bytearray(tensor.nbytes))
    tensor.source.read_range(tensor.layout, 0, tensor.size, out)
    return bytes(out)


def decoded(tensor):
    return gguf.dequantize(np.frombuffer(bytes_of(tensor), np.uint8), kind_of(tensor.dtype.name)).reshape(tensor.shape)


@pytest.fixture(scope="module")
def ggml():
    """A function that gives ggml's bytes for a matrix."""
    prefix = llama_cpp_programs.path_of("llama-quantize").resolve().parent.parent
    libraries = sorted(prefix.glob("*/libggml-base.*"))
    if not libraries:
        pytest.skip("needs llama.cpp's libggml-base")
    quantize_chunk = ctypes.CDLL(str(libraries[0])).ggml_quantize_chunk
    quantize_chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]

    def encode(matrix, name, importance=None):
        matrix = np.ascontiguousarray(matrix, np.float32)
        out = np.zeros(DTYPES[name].nbytes(matrix.size), np.uint8)
        weights = None if importance is None else importance.ctypes.data
        quantize_chunk(kind_of(name), matrix.ctypes.data, out.ctypes.data, 0, *matrix.shape, weights)
        return out.tobytes()

    return encode


@pytest.mark.consumer
@pytest.mark.usefixtures("instruction_set")
@every_type
def test_bytes_are_those_of_ggml(ggml, name):
    differing = [
        (kind, weighting)
        for kind, values in awkward_values().items()
        for weighting, importance in IMPORTANCES.items()
        if bytes_of(quantised(values, name, importance)) != ggml(values, name, importance)
    ]
    assert not differing


@pytest.mark.consumer
@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("name", ["q4_k", "q6_k", "q5_0"])
def test_each_expert_has_its_own_importance(ggml, name, tmp_path):
    experts, importance = normal((3, 5, 512)), importance_of((3, 512))
    ts.save({"w": quantised(experts, name, importance)}, tmp_path / "a.gguf", threads=2)
    expected = b"".join(ggml(matrix, name, row) for matrix, row in zip(experts, importance, strict=True))
    assert gguf.GGUFReader(tmp_path / "a.gguf").tensors[0].data.tobytes() == expected


@pytest.mark.usefixtures("instruction_set")
@every_type
def test_the_gguf_package_decodes_them_to_nearby_values(name):
    error = decoded(quantised(normal(), name)) - normal()
    assert np.sqrt(np.mean(error**2)) < ERRORS[name]


@pytest.mark.parametrize("name", sorted(set(ERRORS) - {"q8_0"}))
def test_importance_lowers_the_error_that_it_weights(name):
    importance = importance_of() ** 2
    plain, weighted = (decoded(quantised(normal(), name, each)) - normal() for each in (None, importance))
    assert np.sum(importance * weighted**2) < 0.8 * np.sum(importance * plain**2)


@every_type
def test_every_instruction_set_gives_the_same_bytes(name, instruction_set):
    values = np.concatenate(list(awkward_values().values()))
    importances = [None, IMPORTANCES["mostly zero"], np.full(COLUMNS, 3e38, np.float32)]
    ours = [bytes_of(quantised(values, name, importance)) for importance in importances]
    _native.use_instruction_set("baseline")
    assert ours == [bytes_of(quantised(values, name, importance)) for importance in importances]


SOURCES = {
    "bfloat16": lambda tensor: tensor.astype("bfloat16"),
    "float64": lambda tensor: tensor.astype("float64"),
    "transposed": lambda tensor: tensor.T,
    "rows reversed": lambda tensor: tensor[::-1, 256:],
    "stacked": lambda tensor: ts.stack([tensor[:3], tensor[7:10]]),
    "computed": lambda tensor: tensor.astype("bfloat16") * 0.3,
    "small blocks": lambda tensor: requested_cast(tensor[:9], DTYPES["q8_0"]),
    "large blocks": lambda tensor: requested_cast(tensor[:9], DTYPES["q6_k"]),
}


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("name", ["q4_k", "q5_1"])
@pytest.mark.parametrize("source", SOURCES)
def test_any_source_in_any_chunks_gives_the_bytes_of_its_values(source, name, is_weighted, tmp_path, request):
    ts.save({"w": normal((256, 512))}, tmp_path / "a.safetensors")
    tensor = SOURCES[source](ts.open(tmp_path / "a.safetensors")["w"])
    tensor = tensor[:9] if tensor.ndim == 2 else tensor
    values = decoded(tensor) if tensor.dtype.block_size > 1 else tensor.numpy().astype(np.float32)
    importance = importance_of(tensor.shape[-1]) if is_weighted else None
    expected = bytes_of(quantised(values, name, importance))
    request.getfixturevalue("tiny_chunks")
    ts.save({"w": quantised(tensor, name, importance)}, tmp_path / "b.gguf", threads=3)
    assert gguf.GGUFReader(tmp_path / "b.gguf").tensors[0].data.tobytes() == expected


def test_a_part_of_a_row_is_weighted_as_in_the_whole():
    tensor = quantised(normal(), "q4_0", importance_of())
    assert (decoded(tensor[2:5, 64:160]) == decoded(tensor)[2:5, 64:160]).all()


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("importance", [None, importance_of()], ids=["plain", "weighted"])
@every_type
def test_overflow_is_reported_or_clamped(name, importance):
    for value in (np.nan, np.inf, -np.inf, 1e9, -3e38):
        values = normal()
        values[20, 300], values[22, 5] = value, np.nan
        with pytest.raises(OverflowError, match=f"holds {np.float32(value):.9g}, ".replace("+", r"\+")):
            bytes_of(quantised(values, name, importance))
        clamped = decoded(quantised(values, name, importance, "saturate"))
        assert np.isfinite(clamped).all()
        assert (clamped[:20] == decoded(quantised(values[:20], name, importance))).all()
        assert abs(clamped[20, 300]) < 2 if np.isnan(value) else clamped[20, 300] * np.sign(value) > 6e4


def test_a_float64_beyond_float32_overflows():
    values = normal().astype(np.float64)
    values[9, 9] = 1e300
    with pytest.raises(OverflowError, match=r"holds 1e\+300"):
        bytes_of(quantised(values, "q4_k"))


@pytest.mark.parametrize("value", [np.nan, np.inf, -1])
def test_importance_must_be_finite_and_not_negative(value):
    importance = importance_of()
    importance[5] = value
    with pytest.raises(FormatError, match="the importance of the tensor holds"):
        bytes_of(quantised(normal(), "q4_k", importance))


@pytest.mark.parametrize(
    ("shape", "importance_shape", "message"),
    [
        ((4, 256), (512,), "its importance has"),
        ((4, 256), (4, 256), "its importance has"),
        ((2, 4, 256), (3, 256), "its importance has"),
        ((4, 128), (128,), "256 to a block"),
    ],
)
def test_shapes_must_fit(shape, importance_shape, message):
    with pytest.raises(ArgumentError, match=message):
        quantised(normal(shape), "q4_k", importance_of(importance_shape))


@pytest.mark.parametrize("name", ["q8_0", "float16"])
def test_some_types_ignore_importance(name):
    tensor = ts.asarray(normal())
    assert tie_key(quantised(tensor, name, importance_of())) == tie_key(quantised(tensor, name))
