"""The command line and Python describe a job by one value, which can be sent and hashed."""

import inspect
import pickle
import pydoc
import shlex

import pytest

import tensorsmith as ts
from tensorsmith.cli import run
from tensorsmith.jobs.destination import Destination
from tensorsmith.jobs.options import Changing, Converting, Encoding, Reading, Saving, declared
from tensorsmith.jobs.spec import JobSpec

# For each option that decides the result: as it is typed, and as Python gives it.
DECIDING = {
    "variant": ("--variant fp16", "fp16"),
    "dequantize": ("--dequantize", True),
    "densify": ("--densify", True),
    "lora": ("--lora a --lora b", ["a", "b"]),
    "lora_scale": ("--lora-scale 0.5", 0.5),
    "root": ("--root model", "model"),
    "include": ("--include 'a*' --include b", ["a*", "b"]),
    "exclude": ("--exclude 'a*'", "a*"),
    "rename": ("--rename ^a=b", {"^a": "b"}),
    "last_wins": ("--last-wins", True),
    "permute": ("--permute w=1,0", {"w": (1, 0)}),
    "target": ("--target Transformers", "transformers"),
    "dtype": ("--dtype bf16", "bfloat16"),
    "quantize": ("--quantize q8_0", "q8_0"),
    "imatrix": ("--imatrix i.gguf", "./i.gguf"),
    "tensor_type": ("--tensor-type 'a*=Q6_K' --tensor-type b=f16", {"a*": "q6_k", "b": "float16"}),
    "keep_dtype": ("--keep-dtype '*norm*'", ("*norm*",)),
    "overflow": ("--overflow saturate", "saturate"),
    "dedupe": ("--dedupe", True),
    "drop_metadata": ("--drop-metadata 'ss_*'", "ss_*"),
    "config": ("--config a.b=2 --config c=text --config 'd=[true, null]'", {"a.b": 2, "c": "text", "d": [True, None]}),
    "metadata": ("--metadata a=b", {"a": "b"}),
    "keep_nesting": ("--keep-nesting", True),
    "format": ("--format npz", "npz"),
    "byte_order": ("--byte-order big", "big"),
    "max_shard_size": ("--max-shard-size 2KB", 2000),
}
NEEDS = {"lora_scale": {"lora": "x"}, "imatrix": {"quantize": "q6_k"}}  # without which an option means nothing
DESTINATIONS = {"format": "out.bin", "byte_order": "out.h5", "keep_nesting": "out.pt"}
DESTINATIONS |= dict.fromkeys(("quantize", "imatrix", "tensor_type"), "out.gguf")


class OpeningError(Exception):
    """Stops a job where it would open its sources, and holds its JobSpec."""


@pytest.fixture
def spec_of(monkeypatch, tmp_path):
    def stop(spec, _):
        raise OpeningError(spec)

    def catch(function, *arguments, **keywords):
        with pytest.raises(OpeningError) as caught:
            function(*arguments, **keywords)
        return caught.value.args[0]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tensorsmith.commands.convert.opened", stop)
    return catch


def test_every_deciding_option_is_tried_here():
    assert set(DECIDING) == set(declared(Reading, Changing, Encoding))


@pytest.mark.parametrize("name", DECIDING)
def test_an_option_gives_one_spec_however_it_is_spelled(spec_of, name):
    (typed, value), destination = DECIDING[name], DESTINATIONS.get(name, "out/")
    needed = NEEDS.get(name, {})
    typed += "".join(f" --{option} {given}" for option, given in needed.items())
    spec = spec_of(ts.convert, "in", destination, **{name: value}, **needed)
    from_command_line = spec_of(run, ["convert", "in", destination, *shlex.split(typed)])
    assert spec == from_command_line == pickle.loads(pickle.dumps(spec))
    assert spec.digest() == from_command_line.digest()
    without = spec_of(ts.convert, "in", "out.gguf" if name == "format" else destination, **needed)
    assert spec.digest() != without.digest()


def test_how_a_job_is_run_is_no_part_of_it(spec_of):
    running = {"verify": True, "force": True, "threads": 1, "resume": True, "dry_run": True, "progress": print}
    assert spec_of(ts.convert, "in", "out/", **running) == spec_of(ts.convert, "in", "out/")


def test_the_digest_follows_the_sources_and_not_their_spelling(spec_of, tmp_path):
    digest = spec_of(ts.convert, ["a", "b"], "out/").digest()
    assert digest == spec_of(ts.convert, (tmp_path / "a", "./b"), "out/", max_shard_size="5GB").digest()
    assert digest != spec_of(ts.convert, ["b", "a"], "out/").digest()


def test_a_mix_implies_its_target(spec_of):
    stated = spec_of(ts.convert, "in", "out.gguf", quantize="q4_k_m", target="llama.cpp")
    assert spec_of(ts.convert, "in", "out.gguf", quantize="Q4_K") == stated
    assert spec_of(ts.convert, "in", "out.gguf", quantize="q4_0").option("target") is None


def test_a_spec_is_frozen():
    patterns, config = ["a"], {"sizes": [1]}
    keywords = {"include": patterns, "config": config}
    spec = JobSpec.of(["in"], keywords, Destination.parse("out/", keywords))
    before = hash(spec), spec.digest()
    patterns.append("b")
    config["sizes"].append(2)
    assert (hash(spec), spec.digest()) == before


@pytest.mark.parametrize(
    ("name", "group"), [("open", Reading), ("inspect", Reading), ("save", Saving), ("convert", Converting)]
)
def test_keywords_are_visible(name, group):
    function = getattr(ts, name)
    parameters, text = inspect.signature(function).parameters, pydoc.render_doc(function)
    assert not any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    for keyword, option in declared(group).items():
        assert parameters[keyword].default == option.kind.default
        assert f"{keyword}: {option.help}" in text
