"""What every Source promises, against NumPy. A new subclass needs a case here."""

import importlib
import itertools
import pkgutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from inspect import isabstract
from typing import NamedTuple

import gguf
import h5py
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from jax_files import save_tree

import tensorsmith as ts
from tensorsmith.arrays import fills
from tensorsmith.base.layout import Layout
from tensorsmith.commands.generate import _Generated
from tensorsmith.core.tensor import as_tensor
from tensorsmith.dtype import DTYPES, as_dtype
from tensorsmith.engines import kernels
from tensorsmith.engines.cpu import CPU
from tensorsmith.engines.scratch import Scratch
from tensorsmith.quantization import steps
from tensorsmith.quantization.encoding import ENCODINGS, encoded
from tensorsmith.sources import array_source, computed, gather
from tensorsmith.sources.deferred import deferred_cast, deferred_reshape, rounded, widened
from tensorsmith.sources.expression import evaluated, term
from tensorsmith.sources.masks import Threshold, Uniform
from tensorsmith.sources.mosaic import Mosaic, Piece, joined
from tensorsmith.sources.prerequisite import Prerequisite, prerequisite
from tensorsmith.sources.product import product
from tensorsmith.sources.rearranged import Rearranged
from tensorsmith.sources.reinterpreted import reinterpreted
from tensorsmith.sources.scaled import divided, scaled, shifted
from tensorsmith.sources.source import Absent, Source, Tagged
from tensorsmith.sources.stored import ByteSwapped, SignFlipped, Stored
from tensorsmith.sources.view import View, tie_key
from tensorsmith.sources.weighted import weighted_cast
from tensorsmith.storage.archive import Archive
from tensorsmith.storage.local import LocalFile

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Sparse")
SHAPE = ROWS, COLUMNS = 96, 128
SIZE = ROWS * COLUMNS
STAGING_BYTES = 512
VIEWS = {
    "whole": lambda x: x,
    "rows": lambda x: x[5:70],
    "box": lambda x: x[3:90, 8:104],
    "transposed": lambda x: x.T,
    "transposed box": lambda x: x[3:90, 8:104].T,
    "stepped": lambda x: x[1::3, ::2],
    "reversed": lambda x: x[::-1, ::-5],
    "column": lambda x: x[:, 7],
    "element": lambda x: x[4:5, 9],
    "empty": lambda x: x[:0],
}


class Stock:
    """Seeded arrays, and files that hold them. Asking twice gives the same file, so that identities can meet."""

    def __init__(self, folder, seed):
        self.folder, self.seed, self._opened = folder, seed, {}

    def normal(self, shape=SHAPE, dtype=np.float32):
        return np.random.default_rng([self.seed, *shape]).normal(size=shape).astype(dtype)

    def opened(self, key, write, open=ts.open):
        if key not in self._opened:
            write(path := self.folder / str(len(self._opened)))
            self._opened[key] = open(path)
        return self._opened[key]

    def file(self, array):
        return self.opened(array.tobytes(), lambda path: path.write_bytes(array.tobytes()), LocalFile)

    def stored(self, array, **options):
        return View(Stored(self.file(array), as_dtype(array.dtype), **options), Layout.row_major(array.shape))

    def member(self, array, method):
        def write(path):
            with zipfile.ZipFile(path, "w", method) as archive:
                archive.writestr("data", array.tobytes())

        storage = self.opened((array.tobytes(), method), write, lambda path: Archive(LocalFile(path)).open("data"))
        return dense(Stored(storage, as_dtype(array.dtype)))


class Case(NamedTuple):
    make: Callable  # from a Stock, a view of SHAPE over the whole source, and the array that it must equal
    kind: str  # the name of the source's class
    reads: float  # the most bytes from files for each byte asked, when it is read from start to end in chunks
    has_identity: bool  # whether making it twice gives an equal identity


CASES = {}
UNREADABLE = {"Absent", "Broken", "_FlatParameter", "RankPiece", "Undecodable", "Closed"}
PACKED = {"Weighted"}  # whose cases are wrapped in a cast, since the views here split blocks


def case(kind, reads, *, has_identity=False):
    def register(make):
        CASES[make.__name__] = Case(make, kind, reads, has_identity)

    return register


def dense(source):
    return View(source, Layout.row_major(SHAPE))


def spread(factors, blocks):
    """One factor for each element."""
    return factors.astype(np.float64).repeat(blocks[0], 0).repeat(blocks[1], 1)[:ROWS, :COLUMNS]


@case("Stored", 1, has_identity=True)
def stored(stock):
    return stock.stored(stock.normal()), stock.normal()


@case("Stored", 1, has_identity=True)
def stored_integers(stock):
    return stock.stored(values := stock.normal().view(np.int32)), values


@case("Stored", 1, has_identity=True)
def big_endian(stock):
    return stock.stored(values := stock.normal().view(np.int32), big_endian=True), values.byteswap()


@case("Stored", 1, has_identity=True)
def in_a_window(stock):
    values = stock.normal((ROWS + 3, COLUMNS))
    window = stock.opened("window", lambda _: None, lambda _: stock.file(values).window(8 * COLUMNS, 4 * SIZE))
    return dense(Stored(window, DTYPES["float32"])), values[2:-1]


@case("Stored", 1.01, has_identity=True)
def zip_member(stock):
    return stock.member(stock.normal(), zipfile.ZIP_STORED), stock.normal()


@case("Stored", 1.2, has_identity=True)
def deflated(stock):
    return stock.member(stock.normal(), zipfile.ZIP_DEFLATED), stock.normal()


@case("Memory", 0, has_identity=True)
def memory(stock):
    return stock.opened("memory", lambda _: None, lambda _: ts.asarray(stock.normal())), stock.normal()


@case("Cast", 2, has_identity=True)
def narrowed(stock):
    return deferred_cast(stock.stored(stock.normal()), DTYPES["bfloat16"]), stock.normal().astype(ml_dtypes.bfloat16)


@case("Cast", 2, has_identity=True)
def narrowed_otherwise(stock):
    return deferred_cast(stock.stored(stock.normal()), DTYPES["float16"]), stock.normal().astype(np.float16)


@case("Cast", 0, has_identity=True)
def cast_in_memory(stock):
    view, values = CASES["memory"].make(stock)
    return deferred_cast(view, DTYPES["float64"]), values.astype(np.float64)


@case("Cast", 34 / 128, has_identity=True)
def decoded_blocks(stock):
    blocks = gguf.quantize(stock.normal(), gguf.GGMLQuantizationType.Q8_0)
    view = deferred_cast(dense(Stored(stock.file(blocks), DTYPES["q8_0"])), DTYPES["float32"])
    return view, gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)


@case("Weighted", 1.1, has_identity=True)  # each chunk reads the importance
def weighted(stock):
    """Its blocks are seen through a cast. Their bytes are checked against ggml's with the other encoders'."""
    values, importance = stock.normal(), stock.normal((COLUMNS,)) ** 2
    blocks = np.empty(DTYPES["q5_0"].nbytes(SIZE), np.uint8)
    kernels.weighted_cast(values.data, importance.data, blocks.data, DTYPES["q5_0"])
    view = weighted_cast(stock.stored(values), DTYPES["q5_0"], stock.stored(importance))
    return widened(view), gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q5_0).reshape(SHAPE)


@case("ByteSwapped", 1)
def byte_swapped(stock):
    return dense(ByteSwapped(stock.stored(stock.normal()).source, DTYPES["float32"])), stock.normal().byteswap()


@case("ByteSwapped", 2)
def byte_swapped_cast(stock):
    view, values = CASES["narrowed_otherwise"].make(stock)
    return dense(ByteSwapped(view.source, view.dtype)), values.byteswap()


@case("SignFlipped", 1, has_identity=True)
def negated(stock):
    values = stock.normal((ROWS, 2 * COLUMNS)).view(np.complex64)
    return dense(SignFlipped(stock.stored(values).source, conjugate=False, negate=True)), -values


@case("SignFlipped", 1, has_identity=True)
def conjugated(stock):
    values = stock.normal((ROWS, 2 * COLUMNS)).view(np.complex64)
    return dense(SignFlipped(stock.stored(values).source, conjugate=True, negate=False)), values.conj()


@case("Rearranged", 1)
def picked_rows(stock):
    view, rows = stock.stored(stock.normal()), np.random.default_rng(0).permutation(ROWS)
    source = Rearranged(view.source, view.layout, (rows * COLUMNS).tolist(), [COLUMNS] * ROWS)
    return dense(source), stock.normal()[rows]


@case("Rearranged", 8)  # each chunk has a short run in every row, and short gaps are read through
def reshaped_transpose(stock):
    return deferred_reshape(stock.stored(stock.normal()).T, SHAPE), stock.normal().T.reshape(SHAPE)


@case("Mosaic", 1, has_identity=True)
def tiled(stock):
    values = stock.normal()
    boxes = itertools.product(itertools.pairwise([0, 30, 31, ROWS]), itertools.pairwise([0, 100, COLUMNS]))
    pieces = [
        Piece((top, left), stock.stored(values[top:bottom, left:right])) for (top, bottom), (left, right) in boxes
    ]
    return Mosaic(DTYPES["float32"], SHAPE, pieces[::-1]).view(), values


@case("Mosaic", 2)
def joined_casts(stock):
    values = stock.normal()
    halves = [deferred_cast(stock.stored(half), DTYPES["float16"]) for half in np.split(values, [120], axis=1)]
    return joined(halves, 1), values.astype(np.float16)


@case("_Scaled", 0.3, has_identity=True)
def scaled_blocks(stock):
    values, scales = stock.normal(dtype=ml_dtypes.float8_e4m3fn), stock.normal((10, 6))
    expected = values.astype(np.float64) * spread(scales, (10, 24))
    return scaled(stock.stored(values), (10, 24), stock.stored(scales)), expected.astype(np.float32)


@case("_Scaled", 0.3, has_identity=True)
def scaled_in_other_blocks(stock):
    values, scales = stock.normal(dtype=ml_dtypes.float8_e4m3fn), stock.normal((10, 6))
    expected = values.astype(np.float64) * spread(scales, (10, 22))
    return scaled(stock.stored(values), (10, 22), stock.stored(scales)), expected.astype(np.float32)


@case("_Scaled", 1.8, has_identity=True)
def scaled_with_zero_points(stock):
    values, scales = (20 * stock.normal()).astype(np.int8), stock.normal((ROWS, COLUMNS // 2))
    zeros = (5 * scales).astype(np.int64)
    expected = (values - spread(zeros, (1, 2))) * spread(scales, (1, 2))
    return scaled(stock.stored(values), (1, 2), stock.stored(scales), stock.stored(zeros)), expected.astype(np.float32)


@case("_Scaled", 1.1, has_identity=True)
def divided_rows(stock):
    values, divisors = stock.normal(), stock.normal((ROWS, 1))
    return divided(stock.stored(values), (1, COLUMNS), stock.stored(divisors)), values / divisors


@case("_Scaled", 1.1, has_identity=True)
def shifted_rows(stock):
    values, offsets = stock.normal(), stock.normal((ROWS, 1))
    return shifted(stock.stored(values), (1, COLUMNS), stock.stored(offsets)), values + offsets


@case("_Reinterpreted", 1)
def reinterpreted_pieces(stock):
    values = stock.normal()
    halves = [stock.stored(half) for half in np.split(values.view(np.int32), [100], axis=1)]
    return reinterpreted(joined(halves, 1), DTYPES["float32"]), values


@case("Tagged", 1, has_identity=True)
def tagged(stock):
    return dense(Tagged(stock.stored(stock.normal()).source, "quantized")), stock.normal()


@case("Computed", 3 / 8, has_identity=True)
def unpacked_triples(stock):
    words = stock.normal((ROWS, COLUMNS * 3 // 32)).view(np.int32)
    bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").reshape(ROWS, COLUMNS, 3)
    return steps.unpacked(stock.stored(words), 3), (bits @ [1, 2, 4]).astype(np.uint8)


@case("Computed", 0.45, has_identity=True)  # each chunk reads the table
def looked_up(stock):
    codes, table = stock.normal((ROWS, COLUMNS // 4)).view(np.uint8), stock.normal((256,))
    return steps.looked_up(stock.stored(codes), stock.stored(table), 8), table[codes]


@case("Computed", 4, has_identity=True)
def one_of_two_outputs(stock):
    values = stock.normal()
    codes = np.rint(values / (abs(values).max(1, keepdims=True) / np.float32(127.5))).clip(-128, 127)
    return encoded(stock.stored(values), ENCODINGS["w8a8"], None)["weight"], codes.astype(np.int8)


def _maximum(tensors, team):
    partials = team.scan(tensors, lambda chunk: np.frombuffer(chunk, np.float32).reshape(-1, COLUMNS).max(0))
    return np.tile(np.max(partials, 0), ROWS).tobytes()


@case("Prerequisite", 1, has_identity=True)
def reduced(stock):
    values = stock.normal()
    view = prerequisite(_maximum, [stock.stored(values)], DTYPES["float32"])
    return dense(view.source), np.tile(values.max(0), (ROWS, 1))


@case("Computed", 2.1, has_identity=True)
def expression(stock):
    values, row = stock.normal(), stock.normal((COLUMNS,))
    return evaluated(term(stock.stored(values)) * stock.stored(row) - 0.5), values * row - np.float32(0.5)


@case("Chain", 1, has_identity=True)
def chain_of_integers(stock):
    values = (stock.normal() * 1000).astype(np.int32)
    tensor = as_tensor(stock.stored(values))
    return tensor * tensor - 7, values * values - 7


@case("Rounded", 2, has_identity=True)
def rounded_result(stock):
    result = evaluated(term(stock.stored(stock.normal())) * 3)
    return rounded(result, DTYPES["float16"]), (stock.normal() * 3).astype(np.float16)


@case("Product", 0.2, has_identity=True)
def matrix_product(stock):
    left, right = stock.normal((ROWS, 2)), stock.normal((2, COLUMNS))
    return product(stock.stored(left), stock.stored(right)), left[:, :1] * right[0] + left[:, 1:] * right[1]


@case("Uniform", 0, has_identity=True)
def uniform(stock):
    bits = np.uint64(stock.seed) + np.arange(1, SIZE + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return dense(Uniform(stock.seed)), ((bits >> np.uint64(40)) / 2**24).astype(np.float32).reshape(SHAPE)


@case("Threshold", 4, has_identity=True)
def threshold(stock):
    magnitudes = abs(stock.normal()).round(stock.seed) + np.float32(1)
    last = np.argsort(-magnitudes.ravel(), stable=True)[SIZE // 3 - 1]
    cut = magnitudes.flat[last]
    expected = np.where(np.arange(SIZE) <= last, np.nextafter(cut, np.float32(0)), cut).reshape(SHAPE)
    return dense(Threshold(stock.stored(magnitudes), SIZE // 3, "w")), expected


@case("Scattered", 8)  # one group has all the entries, with 20 bytes each, and every chunk reads it
def sparse(stock):
    values = np.where(stock.normal() > 1, stock.normal(), 0)
    state = {"w": torch.from_numpy(values).to_sparse()}
    return stock.opened("sparse", lambda path: torch.save(state, path))["w"], values


@case("_Regions", 1.2)
def hdf5_chunks(stock):
    def write(path):
        with h5py.File(path, "w") as file:
            file.create_dataset("w", data=stock.normal(), chunks=(20, 50), compression="gzip")

    return stock.opened("hdf5", write)["w"], stock.normal()


@case("Chunk", 1.2)
def distributed(stock):
    state = {"w": torch.from_numpy(stock.normal())}
    return stock.opened("dcp", lambda path: dcp.save(state, checkpoint_id=path))["w"], stock.normal()


@case("Compressed", 1)
def compressed_chunk(stock):
    return stock.opened("orbax", lambda path: save_tree(path, {"w": stock.normal()}))["w"], stock.normal()


@case("Mosaic", 1)
def compressed_columns(stock):
    def write(path):
        save_tree(path, {"w": stock.normal()}, chunks={"w": (ROWS // 2, COLUMNS // 4)}, zarr3=True)

    return stock.opened("orbax columns", write)["w"], stock.normal()


@case("_Generated", 0)
def generated(stock):
    view = dense(_Generated(fills.ramp(stock.seed, 3), [0], SIZE))
    return view, (stock.seed + 3 * np.arange(SIZE)).reshape(SHAPE)


@pytest.fixture(scope="module")
def stocks(tmp_path_factory):
    return [Stock(tmp_path_factory.mktemp("stock"), seed) for seed in range(3)]


@pytest.fixture(params=CASES)
def name(request):
    return request.param


@pytest.fixture
def made(name, stocks):
    view, expected = CASES[name].make(stocks[0])
    is_decoded = CASES[name].kind in PACKED
    source = view.source.inner if is_decoded else view.source
    assert (type(source).__name__, view.layout) == (CASES[name].kind, Layout.row_major(SHAPE))
    return view, expected


@pytest.fixture
def small_staging(monkeypatch):
    monkeypatch.setattr(gather, "_STAGING_BYTES", STAGING_BYTES)
    monkeypatch.setattr(gather, "_GAP_BYTES", 16)
    monkeypatch.setattr(array_source, "_SLAB_BYTES", STAGING_BYTES)
    monkeypatch.setattr(computed, "_MOST_STAGED", STAGING_BYTES // 4)


def filled(nbytes, read):
    out = memoryview(bytearray(b"\xa5" * nbytes))
    read(out)
    return bytes(out)


def subclasses(kind):
    for subclass in kind.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


@pytest.fixture(scope="module")
def kinds():
    """Every class of Source that the package has, by name."""
    for module in pkgutil.walk_packages(ts.__path__, "tensorsmith."):
        if module.name != "tensorsmith.__main__":
            with suppress(ImportError, ts.TensorsmithError):  # it needs a GPU's library
                importlib.import_module(module.name)
    ours = (kind for kind in subclasses(Source) if kind.__module__.startswith("tensorsmith."))
    return {kind.__name__: kind for kind in ours if not isabstract(kind)}


def test_every_source_has_a_case(kinds):
    assert set(kinds) == {each.kind for each in CASES.values()} | UNREADABLE


@pytest.mark.parametrize("kind", sorted(UNREADABLE))
def test_an_unreadable_source_says_why_on_every_path(kinds, kind):
    arguments = {"Closed": (), "RankPiece": ("it is missing", None)}.get(kind, ("it is missing",))
    source, layout = kinds[kind](DTYPES["uint8"], *arguments), Layout.row_major((2, 3))
    assert bool(source.problem) == isinstance(source, Absent)
    assert source.batch_key is None
    for read in (
        lambda out: source.read_runs([0], [6], out),
        lambda out: source.gather(layout.permuted([1, 0]), out),
        lambda out: source.read_range(layout, 0, 6, out),
        lambda out: source.send(layout, 0, 6, CPU, out),
    ):
        with pytest.raises(ts.TensorsmithError, match=r"can't be read|is closed"):
            filled(6, read)


def test_runs_in_any_order(made):
    view, expected = made
    assert view.source.problem is None
    random = np.random.default_rng(0)
    for number in (1, 1, 2, 9):
        starts = random.integers(SIZE - 300, size=number).tolist()
        counts = random.choice([0, 1, 31, 300], number).tolist()
        wanted = b"".join(expected.flat[at : at + count].tobytes() for at, count in zip(starts, counts, strict=True))
        assert filled(len(wanted), lambda out: view.source.read_runs(starts, counts, out)) == wanted  # noqa: B023


@pytest.mark.parametrize("staging", ["usual", "small"])
def test_views_and_their_ranges(made, staging, request):
    if staging == "small":
        request.getfixturevalue("small_staging")

    def check(source, layout, flat, start, stop):
        assert filled(flat.nbytes, lambda out: source.gather(layout, out)) == flat.tobytes()
        wanted = flat[start:stop].tobytes()
        assert filled(len(wanted), lambda out: source.read_range(layout, start, stop, out)) == wanted
        assert filled(len(wanted), lambda out: source.send(layout, start, stop, CPU, out)) == wanted

    view, expected = made
    random = np.random.default_rng(0)
    for select in VIEWS.values():
        flat = select(expected).ravel()
        check(view.source, select(view).layout, flat, *sorted(random.integers(flat.size + 1, size=2).tolist()))


@pytest.mark.parametrize("is_whole", [True, False])
def test_sources_with_one_batch_key_are_read_together(stocks, is_whole):
    groups = {}
    for stock, each in itertools.product(stocks[:2] * 2, CASES.values()):
        view, expected = each.make(stock)
        groups.setdefault(view.source.batch_key, []).append((view.source, expected.ravel()))
    assert all(source.sequential is None for key in groups if key is not None for source, _ in groups[key])
    del groups[None]
    random = np.random.default_rng(0)
    for group in groups.values():
        sources, arrays = zip(*group, strict=True)
        starts = [0 if is_whole else int(random.integers(SIZE - 99)) for _ in group]
        counts = [SIZE if is_whole else int(random.integers(1, 99)) for _ in group]
        wanted = b"".join(array[at:][:count].tobytes() for array, at, count in zip(arrays, starts, counts, strict=True))
        assert filled(len(wanted), lambda out: sources[-1].read_batch(sources, starts, counts, out)) == wanted  # noqa: B023


def test_an_identity_holds_where_it_is_promised(name, stocks):
    first, second = (CASES[name].make(stocks[0])[0].source for _ in range(2))
    assert first.identity in {first.identity}
    if CASES[name].has_identity:
        assert second.identity in {first.identity}


def test_different_elements_never_share_an_identity(stocks):
    seen = {}
    for stock, (name, each) in itertools.product(stocks, CASES.items()):
        view, expected = each.make(stock)
        first, content = seen.setdefault(tie_key(view), (name, expected.tobytes()))
        is_same = content == expected.tobytes()
        assert is_same, f"{name} is taken for {first}"


@pytest.mark.usefixtures("small_staging")
@pytest.mark.parametrize("select", ["whole", "box", "transposed", "stepped"])
def test_scratch_stays_within_the_footprint(made, select, monkeypatch):
    """Beyond it a read may take only staging buffers, whose size doesn't grow with the read's."""
    lent, enter, leave = [0], Scratch.__enter__, Scratch.__exit__
    monkeypatch.setattr(Scratch, "__enter__", lambda self: lent.append(lent[-1] + self._nbytes) or enter(self))
    monkeypatch.setattr(Scratch, "__exit__", lambda self, *_: lent.append(lent[-1] - self._nbytes) or leave(self))
    view = VIEWS[select](made[0])
    count = view.size - 1
    # Their one pass takes a chunk's buffers, whatever is read of them.
    if isinstance(view.source, Prerequisite | Threshold):
        filled(4, lambda out: view.source.read_runs([0], [1], out))
        lent[1:] = []
    nbytes = view.dtype.nbytes(count)
    filled(nbytes, lambda out: view.source.read_range(view.layout, 1, view.size, out))
    assert nbytes + max(lent) <= count * view.source.footprint + 6 * STAGING_BYTES


def test_bytes_read_for_each_byte_asked(name, tmp_path, monkeypatch):
    view, expected = CASES[name].make(Stock(tmp_path, 0))  # anew, so that nothing is cached
    sizes, read_runs = [], LocalFile.read_runs
    monkeypatch.setattr(LocalFile, "read_runs", lambda *given: sizes.append(len(given[3])) or read_runs(*given))
    for start, stop in itertools.pairwise(range(0, SIZE + 1, SIZE // 8)):
        view.source.read_range(view.layout, start, stop, memoryview(bytearray(expected.nbytes // 8)))
    assert sum(sizes) <= CASES[name].reads * expected.nbytes
