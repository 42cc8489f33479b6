"""--imatrix, against llama-imatrix and llama-quantize."""

import numpy as np
import pytest
from gguf_files import (
    fields,
    older_imatrix,
    random_importances,
    tensor_contents,
    write_imatrix,
    write_model,
    write_outline,
)
from llama_cpp_programs import run
from web_server import serving

import tensorsmith as ts
from tensorsmith.errors import FormatError
from tensorsmith.transforms.blocks.mixes import MIXES

NAME = "blk.1.attn_q.weight"


@pytest.fixture
def model(tmp_path):
    return write_outline(tmp_path / "model.gguf", layers=2)


@pytest.fixture
def entries(model):
    return random_importances(model)


def assert_as_llama_quantize(tmp_path, source, mix, imatrix):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    result = ts.convert(source, ours, quantize=mix, target="llama.cpp", imatrix=imatrix, force=True)
    run("llama-quantize", "--imatrix", imatrix, source, theirs, mix, 1)
    assert tensor_contents(ours) == tensor_contents(theirs), mix
    return result


@pytest.mark.consumer
@pytest.mark.parametrize("form", ["gguf", "dat"])
@pytest.mark.parametrize("name", ["llama", "experts"])
def test_llama_imatrix_s_files_give_llama_quantize_s_model(tmp_path, name, form):
    source, imatrix, text = write_model(tmp_path / "a.gguf", name), tmp_path / f"imatrix.{form}", tmp_path / "text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 4)
    options = ["--output-format", form, "--process-output", "--ctx-size", 32, "--threads", 1, "--no-ppl"]
    run("llama-imatrix", "--model", source, "--file", text, "--output", imatrix, *options)
    assert assert_as_llama_quantize(tmp_path, source, "q4_k_m", imatrix).warnings == ()
    names = {"quantize.imatrix.file": ("STRING", imatrix.name), "quantize.imatrix.dataset": ("STRING", text.name)}
    assert fields(tmp_path / "ours.gguf") == fields(tmp_path / "theirs.gguf") | names


@pytest.mark.consumer
@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.filterwarnings("ignore:--imatrix changes nothing")
def test_each_mix_weighs_each_expert_by_itself(tmp_path):
    layer = {"attn_v": (5, 512), "ffn_down_exps": (3, 5, 512), "ffn_up_exps": (3, 2, 96)}
    source = write_outline(tmp_path / "a.gguf", layers=1, layer=layer, experts=3)
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", random_importances(source))
    for mix in MIXES:
        assert_as_llama_quantize(tmp_path, source, mix, imatrix)


@pytest.mark.consumer
def test_a_matrix_that_it_lacks_is_named(tmp_path, model, entries):
    del entries[NAME]
    (tmp_path / "old.dat").write_bytes(older_imatrix(entries | {"token_embd.weight": (np.ones(3), [0])}))
    with pytest.warns(UserWarning, match=f"old.dat has nothing for '{NAME}', so"):
        assert_as_llama_quantize(tmp_path, model, "q3_k_m", tmp_path / "old.dat")
    with pytest.raises(ValueError, match=f"q2_k_s needs importances for '{NAME}'"):
        ts.convert(model, tmp_path / "b.gguf", quantize="q2_k_s", imatrix=tmp_path / "old.dat")


def test_it_guides_types_without_a_mix(tmp_path, model, entries):
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", entries)
    ts.convert(model, tmp_path / "a.gguf", quantize="q4_k_s", imatrix=imatrix)
    ts.convert(model, tmp_path / "b.gguf", tensor_type={NAME: "q4_k"}, imatrix=imatrix)
    ts.convert(model, tmp_path / "c.gguf", tensor_type={NAME: "q4_k"})
    mixed, weighted, plain = (tensor_contents(tmp_path / f"{name}.gguf")[NAME] for name in "abc")
    assert mixed == weighted != plain


@pytest.mark.usefixtures("tiny_chunks")
def test_it_is_read_from_a_url_and_not_for_every_chunk(tmp_path):
    source = write_outline(tmp_path / "a.gguf", layers=1, layer={"attn_v": (400, 256)})
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", random_importances(source))
    ts.convert(source, tmp_path / "local.gguf", quantize="q4_k_m", imatrix=imatrix)
    with serving(tmp_path) as server:
        ts.convert(source, tmp_path / "remote.gguf", quantize="q4_k_m", imatrix=f"{server.url}/imatrix.gguf?key=secret")
    assert (tmp_path / "remote.gguf").read_bytes() == (tmp_path / "local.gguf").read_bytes()
    assert len(server.requests) < 20


def test_a_changed_imatrix_is_another_job(tmp_path, model, entries):
    def interrupt(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    imatrix = write_imatrix(tmp_path / "imatrix.gguf", entries)
    options = {"quantize": "q4_k_m", "imatrix": imatrix, "max_shard_size": 1000, "resume": True, "threads": 1}
    with pytest.raises(KeyboardInterrupt):
        ts.convert(model, tmp_path / "a.gguf", progress=interrupt, **options)
    write_imatrix(imatrix, {name: (sums[:, ::-1], counts) for name, (sums, counts) in entries.items()})
    resumed, fresh = (ts.convert(model, tmp_path / name, **options).files for name in ("a.gguf", "b.gguf"))
    assert [path.read_bytes() for path in resumed] == [path.read_bytes() for path in fresh]


@pytest.mark.parametrize(
    ("sums", "kind", "message"),
    [
        (np.full((1, 256), np.nan), FormatError, "not all finite"),
        (np.full((1, 256), np.inf), FormatError, "not all finite"),
        (np.full((1, 256), -1), FormatError, "non-negative"),
        (np.ones((1, 512)), ValueError, "512 values .* needs 256"),
        (np.ones((2, 256)), FormatError, "a count for each"),
    ],
)
def test_an_unfit_entry_is_refused_by_a_dry_run(tmp_path, model, entries, sums, kind, message):
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", entries | {NAME: (sums, [1])})
    with pytest.raises(kind, match=message) as caught:
        ts.convert(model, tmp_path / "a.gguf", quantize="q4_k_m", imatrix=imatrix, dry_run=True)
    assert NAME in str(caught.value)


def test_other_files_and_damaged_ones_are_refused(tmp_path, model, entries):
    whole = [write_imatrix(tmp_path / "imatrix.gguf", entries).read_bytes(), older_imatrix(entries)]
    cut = [content[:size] for content in whole for size in (0, 3, 9, 30, 200, len(content) - 100)]
    for content in (*cut, whole[1] + b"xy", model.read_bytes(), b"Some calibration text.", bytes(64), b"\xff" * 64):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(FormatError, match="bad"):
            ts.convert(model, tmp_path / "a.gguf", quantize="q4_k_m", imatrix=tmp_path / "bad")


@pytest.mark.parametrize(
    ("destination", "options", "message"),
    [
        ("a.gguf", {"quantize": "q4_k_m"}, "is for 'other.weight', and the output has"),
        ("a.gguf", {}, "none was asked for"),
        ("a.gguf", {"tensor_type": "*=f16"}, "none was asked for"),
        ("out/", {"quantize": "fp8"}, "for GGUF's block types"),
    ],
)
def test_an_imatrix_that_would_do_nothing_is_refused(tmp_path, model, destination, options, message):
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", {"other.weight": (np.ones((1, 256)), [1])})
    with pytest.raises(ValueError, match=message):
        ts.convert(model, f"{tmp_path}/{destination}", imatrix=imatrix, **options)
