"""--max-shard-size for GGUF, against llama-gguf-split."""

import os

import gguf
import numpy as np
import pytest
from gguf_files import fields, tensor_contents, write_model
from llama_cpp_programs import evaluated, run

import tensorsmith as ts


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source.gguf", "llama")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def listing(folder):
    return {name: (folder / name).read_bytes() for name in sorted(os.listdir(folder))}


@pytest.mark.consumer
def test_the_parts_are_llama_gguf_split_s(tmp_path, folder):
    source, theirs = tmp_path / "a.gguf", tmp_path / "theirs"
    weights = {f"blk.{number}.w.weight": np.full((100 + 30 * number, 999), number, np.float32) for number in range(7)}
    ts.save(weights, source, metadata={"general.architecture": "llama"})
    theirs.mkdir()
    run("llama-gguf-split", "--split-max-size", "2M", source, theirs / "model")
    result = ts.convert(source, folder / "model.gguf", max_shard_size="2MB", verify=True)
    assert len(result.files) > 2
    assert [path.name for path in result.files] == list(listing(theirs))
    assert listing(folder) == listing(theirs)


@pytest.mark.consumer
def test_llama_cpp_runs_the_part_that_the_summary_names(tmp_path, source, cli):
    summary = cli("convert", source, "model.gguf", "--max-shard-size", "150kB").out
    assert "to model-00001-of-00003.gguf (" in summary
    assert "the one to load" in summary
    np.testing.assert_array_equal(
        evaluated(tmp_path / "model-00001-of-00003.gguf", "Hi")[1], evaluated(source, "Hi")[1]
    )


@pytest.mark.parametrize("alignment", [32, 256])
def test_joining_the_parts_gives_the_whole(tmp_path, source, folder, alignment):
    options = {"quantize": "q8_0", "metadata": {"general.alignment": alignment}}
    ts.convert(source, tmp_path / "whole.gguf", **options)
    first, *others = ts.convert(source, folder / "model.gguf", max_shard_size=1, verify=True, **options).files
    assert [len(tensor_contents(path)) for path in (first, *others)] == [1] * len(tensor_contents(source))
    ts.convert(first, folder / "model.gguf")
    assert (folder / "model.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_what_fits_is_one_plain_file(source, folder):
    ts.convert(source, folder / "model.gguf", max_shard_size="1GB")
    assert listing(folder) == {"model.gguf": source.read_bytes()}


@pytest.mark.parametrize(("earlier", "later"), [("50kB", "150kB"), ("1GB", "150kB"), ("150kB", "1GB")])
def test_an_earlier_output_goes_whole_and_only_by_force(source, folder, earlier, later):
    (folder / "model-q4-00001-of-00002.gguf").write_bytes(b"another model")
    old = ts.convert(source, folder / "model.gguf", max_shard_size=earlier).files
    before = listing(folder)
    with pytest.raises(FileExistsError, match="--force"):
        ts.convert(source, folder / "model.gguf", max_shard_size=later)
    planned = ts.convert(source, folder / "model.gguf", max_shard_size=later, force=True, dry_run=True)
    assert listing(folder) == before
    result = ts.convert(source, folder / "model.gguf", max_shard_size=later, force=True)
    assert result.replaced == tuple(path.name for path in old)
    assert planned.files == result.files == {path: path.stat().st_size for path in result.files}
    assert set(listing(folder)) == {"model-q4-00001-of-00002.gguf", *(path.name for path in result.files)}


def test_parts_can_be_split_anew_in_place(source, folder):
    first, *_ = ts.convert(source, folder / "model.gguf", max_shard_size="50kB").files
    ts.convert(first, first, max_shard_size="150kB", force=True)
    assert list(listing(folder)) == [f"model-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert ts.diff(source, folder / "model-00001-of-00003.gguf").equal


@pytest.mark.parametrize("resume", [False, True])
def test_an_interrupted_run_publishes_nothing(tmp_path, source, folder, resume):
    def interrupt(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    options = {"max_shard_size": "50kB", "resume": resume, "threads": 1}
    with pytest.raises(KeyboardInterrupt):
        ts.convert(source, folder / "model.gguf", progress=interrupt, **options)
    assert not list(folder.glob("*.gguf"))
    finished = {path.name: path.stat().st_mtime_ns for path in folder.rglob("*.gguf")}
    assert bool(finished) == resume
    ts.convert(source, folder / "model.gguf", **options)
    assert finished == {name: (folder / name).stat().st_mtime_ns for name in finished}
    ts.convert(source, tmp_path / "fresh" / "model.gguf", **options)
    assert listing(folder) == listing(tmp_path / "fresh")


@pytest.mark.parametrize("metadata", [{"general.type": "adapter"}, {"general.architecture": "flux"}], ids=str)
def test_what_is_loaded_from_one_file_only_isnt_split(folder, metadata):
    tensors = {"a": np.ones(64, np.float32), "b": np.ones(64, np.float32)}
    result = ts.save(tensors, folder / "a.gguf", metadata=metadata, max_shard_size=1)
    assert "a single file only" in result.left_out[0]
    assert len(gguf.GGUFReader(folder / "a.gguf").tensors) == 2
    assert "split.count" not in fields(folder / "a.gguf")
