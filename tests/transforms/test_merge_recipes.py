"""Recipes as people write and save them."""

import json
import textwrap
from pathlib import Path

import merges
import numpy as np
import pytest
from merges import LAYERS, assert_near, llama_like, merge, read_folder, stacking, write_folder
from safetensors.numpy import save_file
from web_server import serving_as_hub

import tensorsmith as ts

MEAN = """\
models:
  - model: a
    parameters:
      weight: 1
  - model: b
    parameters:
      weight: 3
merge_method: linear
"""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {name: write_folder(tmp_path / name, llama_like(seed)) for seed, name in enumerate(["base", "a", "b"])}


@pytest.fixture
def mean(models):
    return {name: merges.linear([values, models["b"][name]], [1, 3]) for name, values in models["a"].items()}


def run(text, **options):
    Path("merge.yml").write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
    return merge("out/", recipe="merge.yml", force=True, **options)


def merged(text, **options):
    assert not run(text, **options).warnings
    return read_folder(Path("out"))


def config():
    return json.loads(Path("out/config.json").read_text())


def along(gradient, name):
    """At the depth of a tensor's layer."""
    depth = int(name.split(".")[2]) / (LAYERS - 1) if ".layers." in name else 0
    return np.interp(depth, np.linspace(0, 1, len(gradient)), gradient)


def test_the_command_takes_a_recipe_with_or_without_its_flag(cli, mean):
    Path("merge.yaml").write_text(MEAN)
    assert cli("merge", "--recipe", "merge.yaml", "one/").status == cli("merge", "merge.yaml", "two/").status == 0
    assert_near(read_folder(Path("one")), mean)
    assert_near(read_folder(Path("two")), mean)


def test_slerp_with_filters_and_gradients(models):
    result = merged("""
        slices:
          - sources:
              - {model: a, layer_range: [0, 5]}
              - {model: b, layer_range: [0, 5]}
        merge_method: slerp
        base_model: b
        parameters:
          t:
            - filter: self_attn
              value: [0, 0.5, 0.3, 1]
            - filter: mlp
              value: [1, 0.2]
            - value: [0.4, 0.9]  # for the rest
    """)

    def t(name):
        return along([0, 0.5, 0.3, 1] if "self_attn" in name else [1, 0.2] if "mlp" in name else [0.4, 0.9], name)

    assert_near(result, {name: merges.slerp(models["b"][name], end, t(name)) for name, end in models["a"].items()})


def test_a_parameter_is_sought_from_the_model_outwards(models):
    result = merged("""
        models:
          - model: base
          - model: a
            parameters:
              density: [1, 0.25]
              weight: [{filter: mlp, value: 0.9}]
          - model: b
        merge_method: ties
        base_model: ./base/
        parameters: {weight: 0.4, density: 0.5, normalize: true, int8_mask: true}
    """)

    def expected(name):
        weights, densities = [0.9 if "mlp" in name else 0.4, 0.4], [along([1, 0.25], name), 0.5]
        return merges.ties(models["base"][name], [models["a"][name], models["b"][name]], weights, densities)

    assert_near(result, {name: expected(name) for name in models["a"]})


def test_slices_are_renumbered_and_each_has_its_own_gradient(models):
    result = merged("""
        merge_method: passthrough
        slices:
          - sources: [{model: a, layer_range: [0, 3]}]
            parameters: {scale: [1, 3]}
          - sources: [{model: b, layer_range: [1, 2], parameters: {scale: [5, 7]}}]
          - sources: [{model: b, layer_range: [3, 5], parameters: {scale: [{filter: layers.3., value: 0}]}}]
    """)
    layers = [("a", 0, 1), ("a", 1, 2), ("a", 2, 3), ("b", 1, 7), ("b", 3, 0), ("b", 4, 1)]
    expected = {
        f"model.layers.{place}.{part}.weight": scale * models[model][f"model.layers.{number}.{part}.weight"]
        for place, (model, number, scale) in enumerate(layers)
        for part in ("self_attn", "mlp")
    }
    ends = {"model.embed_tokens.weight": "a", "model.norm.weight": "b", "lm_head.weight": "b"}
    assert_near(result, expected | {name: models[model][name] for name, model in ends.items()})
    assert config()["num_hidden_layers"] == 6


SPELLINGS = {
    "windows": b"\xef\xbb\xbf" + MEAN.replace("\n", "\r\n").encode(),
    "utf-16": MEAN.encode("utf-16"),
    "exponents": MEAN.replace(": 1", ": 1e-2").replace(": 3", ": '3e-2'"),
    "empty values": f"---\n{MEAN}base_model:\nparameters:\ntokenizer_source: null\nchat_template:\nslices: ~\n",
    "a key said twice alike": f"{MEAN}merge_method: linear\n",
    "anchors": """
        merge_method: linear
        models:
          - &first {model: a, parameters: {weight: 1}}
          - {<<: *first, model: b}
          - {<<: *first, model: b, parameters: {weight: 2}}
    """,
    "json": json.dumps(
        {"merge_method": "linear", "models": ["a", "b", "b", {"model": "b"}], "parameters": {"weight": 1}}
    ),
    "as mergekit writes it": """
        merge_method: linear
        modules:
          default:
            slices:
            - sources:
              - {layer_range: [0, 5], model: {model: {path: a}}, parameters: {weight: 1.0}}
              - {layer_range: [0, 5], model: {model: {path: b}}, parameters: {weight: 3.0}}
        parameters: {int8_mask: 1.0, normalize: 1.0}
    """,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_recipe_means_the_same_however_it_is_spelled(spelling, mean):
    assert_near(merged(SPELLINGS[spelling]), mean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected keys with values, and found nothing"),
        ("models: [a\nmerge_method: linear", "line 2"),
        (b"\x80\x81", "no YAML"),
        ("!!python/object/apply:os.getcwd []", "could not determine a constructor"),
        (MEAN + "merge_method: ties", "line 9: the key 'merge_method' is given twice"),
        (MEAN.replace("linear", "sce"), "'sce' is not supported"),
        (MEAN + "tokenizer_source: union", "union of tokenizers is not supported"),
        (MEAN + "tokenizer: {}", "union of tokenizers is not supported"),
        (MEAN + "tokenizer: {source: base, pad_to_multiple_of: 8}", "'pad_to_multiple_of' is not supported"),
        (MEAN + "tokenizer_source: base/", "one of the models that are merged"),
        (MEAN + "tokenizer_source: b", "tokenizer, and it has none"),
        (MEAN + "chat_template: auto", "'chat_template' is not supported"),
        (MEAN + "dtpye: float16", "Did you mean 'dtype'"),
        (MEAN + "dtype: int8", "at dtype, expected a floating-point dtype"),
        (MEAN + "normalize: false", "indent it under the key parameters"),
        (MEAN + "parameters: {normalise: false}", "Did you mean 'normalize'"),
        (MEAN + "parameters: {nuslerp_row_wise: true}", "supported only as false"),
        (MEAN.replace("model: b", r'model: "b\0"'), "a character that no path can have"),
        (MEAN.replace("model: b", r'model: "b+\ud800"'), "a character that no path can have"),
        (MEAN + "slices: []", "exactly one of models, slices, modules"),
        (MEAN.replace(": 3", ": 0,3"), r"models\[1\].parameters.weight, expected a number, and found '0,3'"),
        (MEAN.replace(": 3", ": .nan"), "expected a number"),
        (MEAN.replace(": 3", ":"), "needs the parameter weight"),
        (MEAN.replace(": 3", ": [{filter: mlp, value: 1}]"), "End its filters with a value"),
        (MEAN.replace("model: b", "model: b\n    layer_range: [0, 6]"), "only 5 layers"),
        (MEAN.replace("model: b", "model: b\n    layer_range: [3, 3]"), "the one after the last"),
        (MEAN.replace("model: b", "model: b\n    layer_range: [1, 5]"), r"these have \[0, 5\] and \[1, 5\]"),
    ],
)
def test_what_is_wrong_or_unsupported_is_refused(text, message):
    with pytest.raises(ts.TensorsmithError, match=message):
        run(text)
    assert not Path("out").exists()


def test_parameters_that_change_nothing_get_a_warning(mean):
    assert "no use of 'density'" in run(MEAN + "parameters: {density: 0.5}").warnings[0]
    assert_near(read_folder(Path("out")), mean)
    assert "'MLP' matches no tensor" in run(MEAN + "parameters: {normalize: [{filter: MLP, value: 0}]}").warnings[0]
    assert "no parameters for the base" in run(MEAN.replace("linear", "ties") + "base_model: a").warnings[0]


def test_inputs_are_cast_to_dtype_and_the_result_to_out_dtype(models):
    halves = {name: [models[model][name].astype(np.float16) for model in "ab"] for name in models["a"]}
    expected = {name: merges.linear(pair, [1, 3]) for name, pair in halves.items()}
    assert_near(merged(MEAN + "dtype: float16\nout_dtype: float32"), expected)
    assert_near(merged(MEAN + "dtype: float16", dtype="fp32"), expected)
    assert {each.dtype.name for each in merged(MEAN + "dtype: torch.float16").values()} == {config()["dtype"]}
    assert config()["dtype"] == "float16"


@pytest.mark.parametrize("key", ["tokenizer_source: b", "tokenizer_source: model:b", "tokenizer: {source: b}"])
def test_the_tokenizer_may_come_from_another_model_than_the_config(models, key):
    write_folder(Path("a"), models["a"], "wxyz", origin="a")
    write_folder(Path("b"), models["b"], "wxyz", ["<user>"], origin="b")
    Path("a/chat_template.jinja").write_text("of a")
    merged(MEAN + key)
    assert Path("out/tokenizer.json").read_text() == Path("b/tokenizer.json").read_text()
    assert (config()["origin"], Path("out/chat_template.jinja").exists()) == ("a", False)


def test_a_tokenizer_with_another_end_of_text_gets_a_warning(models):
    write_folder(Path("a"), models["a"], "wxyz", eos_token_id=0)
    write_folder(Path("b"), models["b"], "wxyz", eos_token_id=2)
    assert "generation may not stop" in run(MEAN + "tokenizer_source: b").warnings[0]


def test_paths_may_be_relative_to_the_recipe(mean, monkeypatch, tmp_path):
    Path("b").rename("c++")
    Path("merge.yml").write_text(MEAN.replace("model: b", "model: c++"))
    monkeypatch.chdir("base")
    merge("../out/", recipe="../merge.yml")
    assert_near(read_folder(tmp_path / "out"), mean)


def test_an_adapter_is_merged_into_its_own_model_first(models):
    factors = merges.tuned({"A": (2, 8), "B": (12, 2)}, 1)
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    named = {f"base_model.model.model.layers.1.mlp.lora_{side}.weight": each for side, each in factors.items()}
    save_file(named, "lora/adapter_model.safetensors")
    name, expected = "model.layers.1.mlp.weight", models["a"]
    expected[name] = expected[name] + 0.75 * 2 * factors["B"] @ factors["A"]
    assert_near(merged(MEAN.replace("model: b", "model: a+lora")), expected)


@pytest.mark.parametrize("name", ["owner/model", "owner/model@main"])
def test_a_name_that_is_no_path_is_sought_on_the_hub(name, mean, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with serving_as_hub(tmp_path / "a") as hub:
        settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        assert_near(merged(MEAN.replace("model: a", f"model: {name}")), mean)
    assert config()["num_hidden_layers"] == LAYERS


# What a config says of each layer


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"widths": [1, 2, 3, 4, 5]}, {"widths": [1, 4, 5, 5]}),
        ({"eos_token_id": [1, 2, 3, 4, 5]}, {"eos_token_id": [1, 2, 3, 4, 5]}),
        ({"moe_layers": [0, 1, 2, 3, 4]}, {"moe_layers": [0, 1, 2, 3]}),
        ({"cross_attention_layers": [1, 4]}, {"cross_attention_layers": [2, 3]}),
        ({"hybrid_override_pattern": "M-M*E"}, {"hybrid_override_pattern": "M*EE"}),
        ({"first_k_dense_replace": 3}, {"first_k_dense_replace": 1}),
        ({"sliding_window_pattern": 5}, {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2}),
        ({"vision_config": {"num_hidden_layers": 5}}, {"vision_config": {"num_hidden_layers": 5}}),
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_what_a_config_says_of_each_layer_follows_the_layers(models, before, after):
    write_folder(Path("a"), models["a"], **before)
    assert not merge("out/", recipe=stacking(("a", 0, 1), ("a", 3, 5), ("a", 4, 5))).warnings
    assert config() == before | after | {"num_hidden_layers": 4, "dtype": "float32"}


def test_an_older_config_without_layer_types_is_taken_to_agree(models):
    write_folder(Path("a"), models["a"], layer_types=list("vwxyz"))
    assert not merge("out/", recipe=stacking(("a", 0, 2), ("b", 1, 5))).warnings
    assert config()["layer_types"] == list("vwwxyz")


def test_a_special_first_layer_is_no_obstacle_to_more_layers(models):
    write_folder(Path("a"), models["a"] | {"model.layers.0.pre_norm.weight": np.ones(8)})
    assert not merge("out/", recipe=stacking(("a", 0, 4), ("a", 2, 5))).warnings


def test_a_text_config_that_left_the_count_to_its_default_gets_one():
    Path("a/config.json").write_text(json.dumps({"text_config": {"model_type": "llama"}}))
    assert not merge("out/", recipe=stacking(("a", 0, 3))).warnings
    assert config()["text_config"]["num_hidden_layers"] == 3


@pytest.mark.parametrize(
    ("tensors", "keys", "warning"),
    [
        ({}, {"first_k_dense_replace": 2}, "'first_k_dense_replace' can't be made to describe"),
        ({}, {"num_hidden_layers": None}, "no config was found that counts them"),
        ({"model.layers.3.experts.weight": np.ones(2)}, {}, "layer 0 of the merge was layer 3"),
        ({"model.embed_tokens_per_layer.weight": np.ones((6, 5))}, {}, "a part for each layer"),
    ],
)
def test_layers_that_a_config_cannot_describe_get_a_warning(models, tensors, keys, warning):
    write_folder(Path("a"), models["a"] | tensors, **keys)
    (given,) = merge("out/", recipe=stacking(("a", 3, 5), ("a", 0, 2))).warnings
    assert warning in given


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"model.layers.3.mlp.bias": np.ones(12)}, "Only b has 'model.layers.3.mlp.bias'"),
        ({"model.norm.bias": np.ones(8)}, "Only b has 'model.norm.bias'"),
        ({"model.layers.4.mlp.weight": np.ones((16, 8))}, "don't match"),
        (llama_like(2, vocabulary=7), "vocabularies have different sizes"),
    ],
)
def test_slices_of_different_architectures_are_refused(models, tensors, message):
    write_folder(Path("b"), models["b"] | tensors)
    with pytest.raises(ts.TensorsmithError, match=message):
        merge("out/", recipe=stacking(("a", 0, 2), ("b", 2, 5)))
