"""Metadata that is given, typed or dropped, against the gguf and safetensors packages."""

import inspect
import json
from pathlib import PurePosixPath

import gguf
import numpy as np
import pytest
import torch
from gguf_files import fields, finish, write_model
from oracles import safetensors_metadata

import tensorsmith as ts

STATE = {"w": np.ones(2, np.float32)}
LLAMA = {"general.architecture": "llama"}


@pytest.fixture
def written(tmp_path):
    """The types and the value that one entry gets in a GGUF file."""

    def write(key, value):
        ts.save(STATE, tmp_path / "a.gguf", metadata={key: value} | LLAMA, force=True)
        return fields(tmp_path / "a.gguf")[key.partition(":")[0]]

    return write


def write_every_key(path):
    """Calls each method of the gguf package's writer that sets one key, with a value of the annotated type."""
    samples = {
        "int": 64, "float": 2.0, "bool": True, "str": "12", "Sequence[int]": [1, 2], "Sequence[float]": [1.0, 0.5],
        "Sequence[bool]": [True, False], "Sequence[str]": ["1", "a, b"],
    }  # fmt: skip
    writer = gguf.GGUFWriter(path, "llama")
    for name, method in inspect.getmembers(writer, inspect.ismethod):
        parameters = list(inspect.signature(method).parameters.values())
        annotation = str(parameters[0].annotation).split(" | ")[0] if len(parameters) == 1 else None
        if name.startswith("add_") and annotation in samples:
            method(samples[annotation])
    writer.add_tensor("w", STATE["w"])
    finish(writer)
    return path


def test_known_keys_regain_their_types_from_text(tmp_path):
    expected = fields(write_every_key(tmp_path / "a.gguf"))
    assert len(expected) > 150
    ts.convert(tmp_path / "a.gguf", tmp_path / "b.safetensors")
    ts.convert(tmp_path / "b.safetensors", tmp_path / "c.gguf")
    assert fields(tmp_path / "c.gguf") == expected | {"general.file_type": ("UINT32", gguf.LlamaFileType.ALL_F32)}


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("llama.context_length", "4096", ("UINT32", 4096)),
        ("llama.context_length", " 1e3", ("UINT32", 1000)),
        ("llama.context_length", np.int64(7), ("UINT32", 7)),
        ("llama.context_length:int", "32_768", ("UINT32", 32768)),
        ("llama.context_length:uint64", "8", ("UINT64", 8)),
        ("llama.rope.freq_base", 500000, ("FLOAT32", 500000)),
        ("llama.rope.scaling.factor", ".5", ("FLOAT32", 0.5)),
        ("llama.attention.head_count", "[4, 8]", ("ARRAY INT32", [4, 8])),
        ("llama.attention.sliding_window_pattern", [True, False], ("ARRAY BOOL", [True, False])),
        ("tokenizer.ggml.add_bos_token", "TRUE", ("BOOL", True)),
        ("tokenizer.ggml.fim_pre_token_id", "3", ("UINT32", 3)),
        ("tokenizer.ggml.scores", [0, -1], ("ARRAY FLOAT32", [0, -1])),
        ("general.tags", "chat, tiny", ("ARRAY STRING", ["chat", "tiny"])),
        ("general.tags", "['chat', 'tiny']", ("ARRAY STRING", ["chat", "tiny"])),
        ("general.languages", "en", ("ARRAY STRING", ["en"])),
        ("general.version", 2, ("STRING", "2")),
        ("other.context_length", "long", ("STRING", "long")),
        ("x", "7", ("STRING", "7")),
        ("x", 7, ("UINT32", 7)),
        ("x", -7, ("INT32", -7)),
        ("x", 2**63, ("UINT64", 2**63)),
        ("x", 0.1, ("FLOAT32", float(np.float32(0.1)))),
        ("x", 1735153512.25, ("FLOAT64", 1735153512.25)),
        ("x", False, ("BOOL", False)),
        ("x", (1, 2.5), ("ARRAY FLOAT32", [1, 2.5])),
        ("x", ["é", "b"], ("ARRAY STRING", ["é", "b"])),
        ("x", np.uint16(7), ("UINT16", 7)),
        ("x", np.arange(100, dtype=np.int8), ("ARRAY INT8", list(range(100)))),
        ("x", torch.tensor([0.5]), ("ARRAY FLOAT32", [0.5])),
        ("x", [[1], [2]], ("STRING", "[[1], [2]]")),
        ("x", {"a": None}, ("STRING", '{"a": null}')),
        ("x", {"run": object()}, ("STRING", '{"run": "<object object>"}')),
        ("x", b"\xff", ("STRING", r"b'\xff'")),
        ("x:I16", "-0x10", ("INT16", -16)),
        ("x:uint8", "[1, 2]", ("ARRAY UINT8", [1, 2])),
        ("x:float64[]", "0.1,2", ("ARRAY FLOAT64", [0.1, 2])),
        ("x:string", "[1]", ("STRING", "[1]")),
        ("x:string[]", '["a,b"]', ("ARRAY STRING", ["a,b"])),
    ],
)
@pytest.mark.filterwarnings("ignore:llama.cpp reads")
def test_the_type_of_a_new_entry(written, key, value, expected):
    assert written(key, value) == expected


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("llama.context_length", "8k", "'8k' doesn't fit uint32"),
        ("llama.context_length", -1, "uint32"),
        ("llama.context_length", 1.5, "uint32"),
        ("llama.context_length", True, "uint32"),
        ("llama.context_length", [1], "uint32"),
        ("llama.context_length", "nan", "uint32"),
        ("llama.feed_forward_length", "11,008", "uint32"),
        ("llama.rope.freq_base", "1e39", "float32"),
        ("llama.rope.freq_base", "1e-60", "float32"),
        ("tokenizer.ggml.add_bos_token", "2", "bool"),
        ("general.tags", '["a", ', "string"),
        ("x:uint8[]", "1,256", "uint8"),
        ("x:unit32", "1", "'unit32' is not a type"),
        ("x", 2**64, "int64"),
    ],
)
def test_a_value_that_doesnt_fit_is_refused(written, key, value, cause):
    with pytest.raises(ts.TensorsmithError, match=f"metadata '{key.partition(':')[0]}.*{cause}"):
        written(key, value)


def test_a_replaced_entry_keeps_its_type_unless_one_is_stated(tmp_path):
    source = tmp_path / "a.gguf"
    ts.save(STATE, source, metadata={"a:int8[]": [1], "b:int8": 1})
    ts.convert(source, tmp_path / "b.gguf", metadata={"a": "2,3", "b:string": "x"})
    assert list(fields(tmp_path / "b.gguf").values())[1:] == [("ARRAY INT8", [2, 3]), ("STRING", "x")]


def test_a_key_with_a_colon(tmp_path, cli):
    ts.save(STATE, tmp_path / "a.safetensors", metadata={"dc:title": "a", "step:int32": "5"})
    assert safetensors_metadata(tmp_path / "a.safetensors") == {"dc:title": "a", "step": "5"}
    assert cli("convert", "a.safetensors", "b.gguf", "--metadata", "iso:utf8=b").is_error("'iso:utf8:string'")
    cli("convert", "a.safetensors", "b.gguf", "--metadata", "iso:utf8:string=b:c=d", "--metadata", "dc:date=e")
    assert fields(tmp_path / "b.gguf").items() >= {("iso:utf8", ("STRING", "b:c=d")), ("dc:date", ("STRING", "e"))}


def test_a_source_s_text_that_doesnt_fit_its_key_can_be_dropped(tmp_path, cli):
    ts.save(STATE, tmp_path / "a.safetensors", metadata=LLAMA | {"llama.block_count": "many"})
    assert cli("convert", "a.safetensors", "b.gguf").is_error("'llama.block_count'", "--drop-metadata")
    assert cli("convert", "a.safetensors", "b.gguf", "--drop-metadata", "llama.block_count").status == 0


def test_another_program_s_keys_stay_text_in_a_file_without_an_architecture(tmp_path):
    torch.save({"w": torch.ones(2), "clip": {"image_size": None}}, tmp_path / "a.pt")
    ts.convert(tmp_path / "a.pt", tmp_path / "b.gguf")
    assert fields(tmp_path / "b.gguf")["clip.image_size"] == ("STRING", "None")


def test_a_stated_type_that_llama_cpp_would_refuse_gets_a_warning(tmp_path, cli):
    ts.save(STATE, tmp_path / "a.gguf", metadata=LLAMA)
    assert cli("convert", "a.gguf", "b.gguf", "--metadata", "llama.rope.freq_base:int=100").err == ""
    assert fields(tmp_path / "b.gguf")["llama.rope.freq_base"] == ("FLOAT32", 100)
    outcome = cli("convert", "a.gguf", "c.gguf", "--metadata", "llama.rope.freq_base:int32=100")
    assert (outcome.status, outcome.err.startswith("warning: llama.cpp reads")) == (0, True)


def test_python_s_values_in_a_format_of_text(tmp_path):
    scalars = {"int": 3, "float": np.float32(0.1), "bool": True, "none": None, "path": PurePosixPath("a/b")}
    containers = {
        "list": (["a", True], ["a", True]),
        "dict": ({"betas": (np.float64(0.9), None), 1: {"b", "a"}}, {"betas": [0.9, None], "1": ["a", "b"]}),
        "array": (np.arange(2000), list(range(2000))),
    }
    ts.save(STATE, tmp_path / "a.safetensors", metadata=scalars | {key: each[0] for key, each in containers.items()})
    found = safetensors_metadata(tmp_path / "a.safetensors")
    assert [found[key] for key in scalars] == ["3", "0.1", "True", "None", "a/b"]
    assert [json.loads(found[key]) for key in containers] == [expected for _, expected in containers.values()]


def test_dropping(tmp_path, cli):
    source = write_model(tmp_path / "a.gguf", "llama")
    options = ["--drop-metadata", "tokenizer.*", "--drop-metadata", "lama.*", "--metadata", "tokenizer.ggml.model=none"]
    summary = cli("convert", source, "b.gguf", *options).out
    assert "3 metadata values by pattern; nothing for --drop-metadata 'lama.*'" in summary
    kept = {key: field for key, field in fields(source).items() if not key.startswith("tokenizer.")}
    assert fields(tmp_path / "b.gguf") == kept | {"tokenizer.ggml.model": ("STRING", "none")}


def test_dropping_spares_the_names_that_dedupe_records(tmp_path):
    weight = torch.ones(2)
    torch.save({"a": weight, "b": weight, "epoch": 1}, tmp_path / "a.pt")
    ts.convert(tmp_path / "a.pt", tmp_path / "b.safetensors", dedupe=True, drop_metadata="*")
    assert safetensors_metadata(tmp_path / "b.safetensors") == {"format": "pt", "b": "a"}
