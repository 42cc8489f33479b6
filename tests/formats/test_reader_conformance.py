"""What every kind of checkpoint that is only read must do."""

import os
import subprocess
import sys

import numpy as np
import pytest
from oracles import assert_same, random_array
from packed_files import files_under, tar_of
from read_only_files import WRITERS

import tensorsmith as ts
from tensorsmith import formats

STATE = {"up": random_array((6, 40)), "down": random_array((40, 6), "f8"), "steps": np.arange(5)}
DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "f2", "f4", "f8", "c8"]
# Their own files have tests that need more than arrays.
TESTED_APART = {"dcp", "deepspeed", "dcp-safetensors", "meta", "burn", "onnx"}
# Where the whole file is decoded once to open it.
SURVEYED = {"gzip", "zstd", "tar.gz"}

each_kind = pytest.mark.parametrize("kind", WRITERS)


@pytest.fixture
def write(tmp_path, kind):
    (tmp_path / "source").mkdir()
    return lambda arrays: WRITERS[kind](tmp_path / "source", arrays)


def assert_has(source, arrays):
    with ts.open(source) as checkpoint:
        assert set(checkpoint) == set(arrays)
        for name, array in arrays.items():
            assert_same(checkpoint[name], array)


def test_every_format_without_a_writer_is_here(tmp_path):
    found = set()
    for kind, writer in WRITERS.items():
        (tmp_path / kind).mkdir()
        found.add(ts.open(writer(tmp_path / kind, STATE)).format)
    assert {each.name for each in formats.BUILT_IN if not each.writer} - found == TESTED_APART


@each_kind
def test_dtypes_and_shapes(write):
    arrays = {f"as_{np.dtype(dtype).name}": (random_array((4, 3)) * 9).astype(dtype) for dtype in DTYPES}
    arrays |= {"scalar": np.array(3, "f4"), "empty": np.ones((4, 0), "f4"), "deep": random_array((4, 3, 1, 2, 2))}
    assert_has(write(arrays), arrays)


@each_kind
@pytest.mark.usefixtures("tiny_chunks")
def test_views_in_any_order(write):
    with ts.open(write(STATE)) as checkpoint:
        for view in (lambda x: x[4:], lambda x: x.T, lambda x: x[::-2, 1::3], lambda x: x[0], lambda x: x):
            assert_same(view(checkpoint["up"]), view(STATE["up"]))


@each_kind
def test_every_job_takes_it(write, tmp_path):
    source = write(STATE)
    outputs = set()
    for threads in (1, 3):
        ts.convert(source, tmp_path / "out.safetensors", threads=threads, force=True, verify=True)
        outputs.add((tmp_path / "out.safetensors").read_bytes())
    assert len(outputs) == 1
    assert_has(tmp_path / "out.safetensors", STATE)
    assert ts.diff(source, STATE).equal
    np.testing.assert_equal(dict(ts.load(source)), STATE)
    for given in (source, tmp_path / "source", [source, source]):
        report = ts.verify(given)
        assert (report.faults, report.tensors) == ((), len(STATE))


@each_kind
def test_it_is_read_inside_an_archive(write, tmp_path):
    source = write(STATE)
    (tmp_path / "all.tar").write_bytes(tar_of(files_under(tmp_path / "source", "source/")))
    assert_has(tmp_path / "all.tar", STATE)
    assert_has(tmp_path / "all.tar" / source.relative_to(tmp_path), STATE)
    assert ts.verify(tmp_path / "all.tar").tensors == len(STATE)


@each_kind
def test_its_folder_stands_for_it(write):
    source = write(STATE)
    assert_has(source if source.is_dir() else source.parent, STATE)


@pytest.mark.parametrize("kind", sorted(WRITERS.keys() - SURVEYED))
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a process's reads")
def test_opening_reads_no_values(write):
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    source = write({"w": random_array((2000, 1000))})
    ts.open(source).close()  # for its imports
    before = bytes_read()
    ts.open(source).close()
    assert bytes_read() - before < 1_000_000


@each_kind
def test_reading_imports_no_framework(write):
    code = "import sys, tensorsmith as ts; ts.load(sys.argv[1]); print(*{name.split('.')[0] for name in sys.modules})"
    imported = subprocess.run([sys.executable, "-c", code, write(STATE)], capture_output=True, text=True, check=True)
    assert not {"torch", "joblib", "tensorstore"} & set(imported.stdout.split())


@each_kind
def test_a_truncated_file_is_refused_or_still_whole(write, tmp_path):
    source, refusals = write(STATE), 0
    for name, whole in files_under(tmp_path / "source").items():
        for length in range(len(whole) - 1, -1, -max(1, len(whole) // 12)):
            os.truncate(tmp_path / "source" / name, length)
            try:
                assert_has(source, STATE)
            except ts.TensorsmithError:
                refusals += 1
        (tmp_path / "source" / name).write_bytes(whole)
    assert refusals


@each_kind
def test_memory_is_bounded(write, peak_mebibytes):
    assert peak_mebibytes("convert", write({"w": np.ones((5000, 8192), "f4")}), "out.safetensors") < 150
