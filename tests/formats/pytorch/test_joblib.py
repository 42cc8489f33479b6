"""What `joblib.dump` writes is read as `joblib.load` reads it."""

import io
import itertools
import pickle

import joblib
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from joblib import numpy_pickle, numpy_pickle_compat
from oracles import assert_holds, assert_same, random_array
from pickled_files import boxed, write_joblib

import tensorsmith as ts
from tensorsmith.errors import UnknownFormatError
from tensorsmith.formats.pytorch.unpickle import SharedBudget, unpickle
from tensorsmith.storage.base import InMemory

ARRAYS = {
    "small": random_array((2, 3)),
    "large": random_array((300, 400)),
    "fortran": np.asfortranarray(random_array((3, 4, 5), "float64")),
    "strided": random_array((6, 8), "int16")[::2, ::-3],
    "big-endian": random_array(5, ">i4"),
    "bool": np.array([True, False, True]),
    "bfloat16": random_array(4).astype(ml_dtypes.bfloat16),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3)),
}
FIELDS = [("flag", "u1"), ("value", ">f8"), ("box", "<i2", (2, 3)), ("inner", [("x", "f4")]), ("text", "U2")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.joblib"


class Pipe(io.BytesIO):
    """Where it can't tell its position, joblib doesn't pad, as it didn't before 1.2."""

    def tell(self):
        raise io.UnsupportedOperation


@pytest.mark.parametrize("stream", [io.BytesIO, Pipe])
@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
def test_arrays(path, protocol, stream):
    objects = {"objects": np.array([ARRAYS["small"], "text"], object), "boxed": boxed({"w": ARRAYS["large"]})}
    joblib.dump({**objects, **ARRAYS, "epoch": 3}, file := stream(), protocol=protocol)
    path.write_bytes(file.getvalue())
    assert_holds(path, {**ARRAYS, "objects.0": ARRAYS["small"], "boxed.w": ARRAYS["large"]})
    outline = ts.inspect(path)
    assert outline["metadata"] == {"objects.1": "text", "epoch": "3"}
    assert not outline["left_out"]


def test_a_bare_array_and_another_dump_after_it(path):
    with path.open("wb") as file:
        joblib.dump(ARRAYS["small"], file)
        joblib.dump({"w": ARRAYS["large"]}, file)
    assert_holds(path, {"tensor": ARRAYS["small"], "object_1.w": ARRAYS["large"]})


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_matrices_and_maps(path, tmp_path):
    dense = ARRAYS["small"]
    np.save(tmp_path / "mapped.npy", dense)
    sparse = scipy.sparse.csr_matrix(dense)
    joblib.dump({"matrix": np.matrix(dense), "map": np.load(tmp_path / "mapped.npy", "r"), "csr": sparse}, path)
    parts = {f"csr.{name}": getattr(sparse, name) for name in ("data", "indices", "indptr")}
    assert_holds(path, {"matrix": dense, "map": dense, **parts})


def test_what_is_not_numbers_is_stepped_over(path):
    others = {"text": np.array(["ab", "c"]), "bytes": np.array([b"abc"]), "dates": np.zeros(3, "M8[ns]")}
    joblib.dump({**others, "any length": np.array(["ab"], np.dtypes.StringDType()), "w": ARRAYS["small"]}, path)
    assert_holds(path, {"w": ARRAYS["small"]}, exclude=list(others))
    assert "ab" in ts.open(path).metadata.values()


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("shape", [(), (0,), (50,), (4, 5)])
@pytest.mark.parametrize("align", [True, False])
@pytest.mark.parametrize("dump", [joblib.dump, pickle.dump])
def test_a_structured_array_is_a_tensor_for_each_field(path, tmp_path, dump, align, shape):
    array = np.zeros(shape, np.dtype(FIELDS, align=align), order="F")
    fields = {"flag": array["flag"], "value": array["value"], "box": array["box"], "inner.x": array["inner"]["x"]}
    for seed, field in enumerate(fields.values()):
        field[...] = random_array(field.shape, field.dtype, seed)
    with path.open("wb") as file:
        dump(array, file)
    assert "not a type of number" in ts.open(path)["text"].source.problem
    ts.convert(path, tmp_path / "out.safetensors", exclude="text", verify=True)
    assert_holds(tmp_path / "out.safetensors", fields)


def test_scikit_learn(path):
    ensemble = pytest.importorskip("sklearn.ensemble")
    features, labels = random_array((60, 3)), np.arange(60) % 2
    boosted = ensemble.GradientBoostingClassifier(n_estimators=2, random_state=0).fit(features, labels)
    binned = ensemble.HistGradientBoostingClassifier(max_iter=2, random_state=0).fit(features, labels)
    joblib.dump([boosted, binned], path)
    tree = boosted.estimators_[1, 0].tree_
    with ts.open(path) as checkpoint:
        assert_same(checkpoint["0.estimators_.1.0.tree_.nodes.threshold"], tree.threshold)
        assert_same(checkpoint["0.estimators_.1.0.tree_.values"], tree.value)
        assert_same(checkpoint["1._predictors.1.0.nodes.value"], binned._predictors[1][0].nodes["value"])
        assert not any(each.source.problem for each in checkpoint.values())


def test_a_cut_file_is_called_truncated(tmp_path):
    path = write_joblib(tmp_path, ARRAYS)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(ts.TensorsmithError, match="truncated"):
        ts.open(path)


@pytest.mark.parametrize("dump", [joblib.dump, pickle.dump])
def test_arrays_are_passed_over_in_order_and_are_no_part_of_the_header(monkeypatch, dump):
    class Watched(InMemory):
        def read_runs(self, offsets, sizes, out):
            reads.extend(zip(offsets, sizes, strict=True))
            super().read_runs(offsets, sizes, out)

    monkeypatch.setenv("TENSORSMITH_MAX_HEADER_BYTES", "500000")
    dump([np.zeros(size, "u1") for size in [1 << 20] * 20 + [2000] * 500] + list(range(50_000)), file := io.BytesIO())
    reads = []
    assert unpickle(Watched("test", file.getvalue()), 0, SharedBudget("test")).end == file.tell()
    assert all(start + size <= later for (start, size), (later, _) in itertools.pairwise(reads))
    assert sum(size for _, size in reads) < 2 << 20


def test_the_formats_before_0_10_are_refused_with_advice_that_works(path, tmp_path):
    np.save(tmp_path / "model.joblib_01.npy", ARRAYS["small"])
    old = pickle.dumps({"w": numpy_pickle.NDArrayWrapper("model.joblib_01.npy", np.ndarray)}, 2)
    path.write_bytes(old)
    with pytest.raises(ts.TensorsmithError, match=r"'w'.*before 0\.10.*'model.joblib_01.npy'.*joblib\.dump"):
        ts.convert(path, tmp_path / "out.safetensors")
    with path.open("wb") as file:
        numpy_pickle_compat.write_zfile(file, old)
    with pytest.raises(UnknownFormatError, match=r"before 0\.10.*joblib\.dump"):
        ts.open(path)
    with pytest.warns(DeprecationWarning, match="0.10"):
        joblib.dump(joblib.load(path), tmp_path / "new.joblib")
    assert_holds(tmp_path / "new.joblib", {"w": ARRAYS["small"]})
