"""--target, in both directions, judged by llama.cpp and transformers."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from exported_models import MODELS, PROMPT, built, output_of, saved
from gguf_files import fields, tensor_types, write_model
from library_models import edit
from llama_cpp_programs import error, evaluated
from web_server import serving

import tensorsmith as ts

pytestmark = pytest.mark.consumer
transformers = pytest.importorskip("transformers")
PER_TOKEN = ("--embedding", "--pooling", "none", "--embd-normalize", "-1")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(source="model", destination="out.gguf", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ts.convert(source, destination, target="llama.cpp", force=True, **options)


def error_in_llama_cpp(model, *options, path="out.gguf"):
    ids, values = evaluated(path, PROMPT, *(PER_TOKEN if model.config.model_type == "bert" else ()), *options)
    assert len(ids) > 32
    return error(values, output_of(model, ids))


def loaded(folder):
    class_name = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    model_class = getattr(transformers, class_name)
    model, report = model_class.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    assert not [key for keys in report.values() for key in keys if "pooler" not in key], report
    return model


def tolerance_of(name):
    """llama.cpp looks GELU up in a table of float16."""
    return 3e-3 if name.startswith(("gemma", "gpt2", "bert")) else 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_what_transformers_does_and_so_does_the_way_back(name):
    model = saved(name, "model")
    export()
    assert error_in_llama_cpp(model) < tolerance_of(name)
    ts.convert("out.gguf", "back/", target="transformers")
    ids = transformers.AutoTokenizer.from_pretrained("model")(PROMPT).input_ids
    assert error(output_of(loaded("back"), ids), output_of(model, ids)) < 1e-5
    report = ts.diff("model", "out.gguf", dequantize=True, atol=1e-6)
    assert not report.only_in_b
    assert not [each.name for each in report.tensors if each.differs]
    assert not [
        name
        for name in report.only_in_a
        if not any(word in name for word in ("pooler", "cls.", "vision", "multi_modal"))
    ]


@pytest.mark.parametrize("name", ["llama-3", "qwen2-yarn", "phi3-long", "gemma3"])
def test_a_config_of_transformers_4_gives_the_same_file(name):
    saved(name, "model")
    export(destination="new.gguf")
    rope = json.loads(Path("model/config.json").read_text())["rope_parameters"]
    if name == "gemma3":
        local, rope = rope["sliding_attention"], rope["full_attention"]
        edit("model/config.json", without=["layer_types"], rope_local_base_freq=local["rope_theta"])
    moved = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.pop("rope_type")
    edit("model/config.json", without=["rope_parameters"], rope_scaling=rope, **moved)
    export()
    assert Path("out.gguf").read_bytes() == Path("new.gguf").read_bytes()


@pytest.mark.parametrize("name", MODELS)
def test_a_key_that_is_left_out_has_the_default_of_transformers(name):
    saved(name, "model")
    export(destination="whole.gguf")
    config = json.loads(Path("model/config.json").read_text())
    defaults = transformers.AutoConfig.for_model(config["model_type"]).to_dict()
    usual = [key for key in config if key != "model_type" and config[key] == defaults.get(key, "none")]
    edit("model/config.json", without=usual)
    export()
    assert Path("out.gguf").read_bytes() == Path("whole.gguf").read_bytes()


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "gemma3-vision"])
def test_names_as_they_are_in_memory_give_the_same_file(name):
    saved(name, "model")
    export(destination="usual.gguf")
    saved(name, "model", is_fused=True)
    export()
    assert Path("out.gguf").read_bytes() == Path("usual.gguf").read_bytes()
    assert ts.diff("out.gguf", "model", dequantize=True, atol=1e-6).only_in_a == ()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_matrices_keep_a_dtype_that_llama_cpp_has(dtype):
    model = saved("gemma2", "model").to(dtype)
    model.save_pretrained("model")
    export()
    types = tensor_types(Path("out.gguf"))
    assert types["blk.0.attn_norm.weight"] == "F32"
    assert types["blk.0.attn_q.weight"] == {torch.bfloat16: "BF16", torch.float16: "F16"}.get(dtype, "F32")
    assert error_in_llama_cpp(model.float()) < 0.03


# Sources


def test_from_a_merge():
    mean, other = saved("qwen2", "model"), saved("qwen2", "other", seed=1)
    mean.load_state_dict({key: (value + other.state_dict()[key]) / 2 for key, value in mean.state_dict().items()})
    ts.merge(["model", "other"], "out.gguf", target="llama.cpp")
    assert error_in_llama_cpp(mean) < 1e-4


def test_from_a_quantised_model():
    saved("llama", "plain", hidden_size=128, intermediate_size=128)
    ts.convert("plain", "model/", quantize="w4a16")
    ts.convert("model", "decoded/", dequantize=True)
    export()
    assert error_in_llama_cpp(loaded("decoded")) < 1e-4


def test_from_training_shards_beside_a_config():
    import torch.distributed.checkpoint as dcp

    model = saved("llama", "model")
    Path("model/model.safetensors").unlink()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"model": model.state_dict(), "optimizer": {"step": torch.ones(1)}}, checkpoint_id="model")
    with pytest.raises(ts.TensorsmithError, match=r"no place for the model's 'optimizer\.step'"):
        export()
    export(root="model")
    assert error_in_llama_cpp(model) < 1e-4


def test_from_tensors_in_memory():
    saved("llama-tied", "model")
    model = built("llama-tied", seed=1)
    ts.save(model.state_dict(), "out.gguf", like="model", target="llama.cpp")
    assert "output.weight" not in tensor_types(Path("out.gguf"))
    assert error_in_llama_cpp(model) < 1e-4


@pytest.mark.parametrize("without", [None, "model.embed_tokens.weight"])
def test_a_stored_tied_head_is_paired_with_the_embedding(without):
    state = saved("llama-tied", "model").state_dict()
    Path("model/model.safetensors").unlink()
    torch.save({name: state[name] for name in state if name != without}, "model/pytorch_model.bin")
    export()
    assert ts.diff("model", "out.gguf", dequantize=True).equal


def test_a_gguf_as_the_template_for_tensors_in_memory():
    state = saved("llama", "model").state_dict()
    export()
    with pytest.warns(UserWarning, match="like= has llama.cpp's names"):
        ts.save(state, "new.gguf", like="out.gguf")
    with ts.open("out.gguf", target="transformers") as template:
        assert not ts.save(state, "back/", like=template).warnings
    loaded("back")


def test_a_merge_of_a_folder_and_a_gguf_is_led_to_the_target():
    saved("llama", "model")
    export()
    with pytest.raises(ts.TensorsmithError, match="Add --target transformers"):
        ts.merge(["model", "out.gguf"], "mean/")
    ts.merge(["model", "out.gguf"], "mean/", target="transformers")
    assert ts.diff("model", "mean").equal


def test_with_fewer_layers():
    model = saved("llama", "model")
    with pytest.warns(UserWarning, match="the selection lacks .* won't load"):
        ts.convert("model", "out.gguf", target="llama.cpp", exclude="*.layers.1.*")
    export(exclude="*.layers.1.*", config={"num_hidden_layers": 1})
    export(destination="whole.gguf")
    with pytest.warns(UserWarning, match="add --config num_hidden_layers=1"):
        ts.convert("whole.gguf", "back/", target="transformers", exclude="*.layers.1.*")
    del model.model.layers[1]
    assert error_in_llama_cpp(model) < 1e-4


def test_a_target_does_nothing_to_a_model_that_has_it():
    saved("llama", "model")
    export()
    export("out.gguf", "again.gguf")
    assert Path("again.gguf").read_bytes() == Path("out.gguf").read_bytes()
    ts.convert("model", "same/", target="transformers")
    assert all(path.read_bytes() == Path("same", path.name).read_bytes() for path in Path("model").glob("*.json"))
    assert ts.diff("model", "same").equal


def test_the_reading_commands_take_a_target(cli):
    model = saved("gpt2", "model")
    assert "blk.{0..1}.attn_qkv.weight" in cli("inspect", "model", "--target", "Llama-CPP").out
    with ts.open("model", target="llama.cpp") as opened:
        np.testing.assert_array_equal(opened["blk.0.ffn_up.weight"], model.transformer.h[0].mlp.c_fc.weight.T.detach())
        ts.save(opened, "out.gguf")
    with ts.open("out.gguf", target="transformers", include="*.h.0.*") as opened:
        assert set(opened) == {name for name in model.state_dict() if ".h.0." in name}
    assert "add --target transformers" in cli("diff", "model", "out.gguf").out
    for target in ("transformers", "llama.cpp"):
        assert cli("diff", "model", "out.gguf", "--target", target).status == 0


# Embedders


def with_pooling(folder, *further, **settings):
    kinds = enumerate(["Transformer", "Pooling", *further])
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"} for n, kind in kinds
    ]
    Path(folder, "modules.json").write_text(json.dumps(modules))
    Path(folder, "1_Pooling").mkdir()
    Path(folder, "1_Pooling/config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("mode", ["mean_tokens", "cls_token"])
def test_an_embedder_pools_as_sentence_transformers_does(mode):
    from sentence_transformers import SentenceTransformer

    model = saved("bert", "model")
    with_pooling("model", **{f"pooling_mode_{mode}": True})
    export()
    ids, embedding = evaluated("out.gguf", PROMPT, "--embedding", "--embd-normalize", "-1")
    states = output_of(model, ids).reshape(len(ids), -1)
    expected = states.mean(0) if mode == "mean_tokens" else states[0]
    assert error(embedding, expected) < 3e-3
    ts.convert("out.gguf", "back/", target="transformers")
    assert error(SentenceTransformer("back").encode(PROMPT), expected) < 1e-5


@pytest.mark.parametrize(
    ("further", "settings", "message"),
    [(["Dense"], {"pooling_mode": "mean"}, "a Dense module"), ([], {"pooling_mode_max_tokens": True}, "max_tokens")],
)
def test_what_llama_cpp_would_not_pool_alike_is_refused(further, settings, message):
    saved("bert", "model")
    with_pooling("model", *further, **settings)
    with pytest.raises(ts.TensorsmithError, match=message):
        export()


# Refusals


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "falcon"}, "'falcon' is not mapped"),
        ("llama", {"model_type": None}, "has no model_type"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, '"dynamic"'),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast=8"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_hidden_layers": 1}, "no place for the model's 'model.layers.1."),
        ("llama", {"num_hidden_layers": 3}, "lacks 'layers.2."),
        ("llama", {"num_hidden_layers": 10**9}, "limit"),
        ("llama", {"hidden_size": "64"}, "hidden_size must be a positive integer"),
        ("llama", {"intermediate_size": 128}, "call for floats of [128, 64]"),
        ("llama-tied", {"tie_word_embeddings": False}, "lacks 'lm_head.weight'"),
        ("mistral", {"sliding_window": 16}, "sliding_window=16"),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 2}, "sliding_window=16"),
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob=false"),
        ("gemma2", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar"),
        ("gemma3-pattern", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma3-pattern", {"layer_types": None}, "all sliding_attention"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "all full_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused_by_name(cli, name, changes, message):
    saved(name, "model")
    edit("model/config.json", **changes)
    result = cli("convert", "model", "out.gguf", "--target", "llama.cpp")
    assert result.status == 2
    assert message in result.err
    assert not Path("out.gguf").exists()


def test_a_classifier_is_refused():
    config = saved("llama", "model").config
    transformers.LlamaForSequenceClassification(config).save_pretrained("model")
    with pytest.raises(ts.TensorsmithError, match="head of a classifier"):
        export()


def test_a_setting_that_transformers_ignores_too_is_accepted():
    model = saved("qwen2", "model", dual_chunk_attention_config={"chunk_size": 16, "local_size": 4})
    export()
    assert error_in_llama_cpp(model) < 1e-4


def test_gemma_3_caps_its_logits_only_if_it_sees_no_images():
    model = saved("gemma3-pattern", "text", final_logit_softcapping=1.0)
    assert not export("text").warnings
    assert error_in_llama_cpp(model) < 3e-3
    text_config = MODELS["gemma3-vision"][1]["text_config"] | {"final_logit_softcapping": 1.0}
    model = saved("gemma3-vision", "model", text_config=text_config)
    assert "add --config text_config.final_logit_softcapping=null" in " ".join(export().warnings)
    assert error_in_llama_cpp(model) > 0.1
    assert "softcapping" not in " ".join(export(config={"text_config.final_logit_softcapping": None}).warnings)
    assert error_in_llama_cpp(model) < 3e-3


def test_a_long_window_cuts_the_context():
    saved("mistral", "model", max_position_embeddings=32768)
    with pytest.warns(UserWarning, match="context is cut from 32,768 tokens to the window's 4,096"):
        ts.convert("model", "out.gguf", target="llama.cpp")
    assert fields(Path("out.gguf"))["llama.context_length"][1] == 4096
    assert not export(config={"sliding_window": None}).warnings
    assert fields(Path("out.gguf"))["llama.context_length"][1] == 32768


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model", "out/", "--target", "llama.cpp"], "the extension .gguf"),
        (["model", "new.gguf", "--target", "transformers"], "End the destination with '/'"),
        (["model", "new.gguf", "--target", "vllm"], "llama.cpp or transformers"),
        (["alone.safetensors", "new.gguf", "--target", "llama.cpp"], "no config.json beside"),
        (["other.gguf", "back/", "--target", "transformers"], "'olmo' is not mapped"),
        (["gaps.gguf", "back/", "--target", "transformers"], "lacks 'blk.1.ffn_up.weight'"),
    ],
)
def test_a_target_that_cannot_be_met_is_explained(cli, arguments, message):
    saved("llama", "model")
    export()
    ts.convert("model", "alone.safetensors")
    ts.convert("out.gguf", "other.gguf", metadata={"general.architecture": "olmo"})
    ts.convert("out.gguf", "gaps.gguf", exclude="blk.1.ffn_up.weight")
    result = cli("convert", *arguments)
    assert result.status == 2
    assert message in result.err


def test_the_way_back_says_what_was_lost(cli):
    saved("llama", "model")
    export(quantize="q8_0")
    result = cli("convert", "out.gguf", "back/", "--target", "transformers", "--dtype", "bf16", "--verify")
    assert "decoding doesn't undo that rounding" in result.err
    assert "whether this Llama was a Mistral" in result.out + result.err
    assert loaded("back").dtype == torch.bfloat16
    assert "no config or tokenizer" in cli("convert", "out.gguf", "one.safetensors", "--target", "transformers").err


def test_longrope_comes_back_with_the_only_keys_that_transformers_4_takes():
    saved("phi3-short", "model")
    export()
    ts.convert("out.gguf", "back/", target="transformers")
    assert set(json.loads(Path("back/config.json").read_text())["rope_scaling"]) == {
        "type",
        "long_factor",
        "short_factor",
    }


def test_the_way_back_leaves_no_settings_of_an_earlier_tokenizer():
    saved("llama", "model")
    export()
    Path("model/chat_template.jinja").write_text("{{ messages }}")
    Path("model/special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    ts.convert("out.gguf", "model/", target="transformers", force=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    assert (tokenizer.chat_template, tokenizer.eos_token) == (None, "</s>")


def test_the_way_back_leaves_no_vocabulary_or_end_token_of_an_earlier_model():
    saved("llama", "model")
    export()
    edit("model/generation_config.json", eos_token_id=77)
    Path("model/tokenizer.model").write_bytes(b"another vocabulary")
    Path("model/README.md").write_text("mine")
    result = ts.convert("out.gguf", "model/", target="transformers", force=True)
    assert loaded("model").generation_config.eos_token_id == 1
    assert {"generation_config.json", "tokenizer.model"} <= set(result.replaced)
    assert not Path("model/tokenizer.model").exists()
    assert Path("model/README.md").exists()


def test_the_way_back_keeps_a_vocabulary_that_it_has_none_for():
    saved("llama", "model")
    export(drop_metadata="tokenizer.*")
    Path("model/tokenizer.model").write_bytes(b"the only vocabulary")
    with pytest.warns(UserWarning, match="there is no tokenizer in the output"):
        ts.convert("out.gguf", "model/", target="transformers", force=True)
    assert Path("model/tokenizer.model").exists()


@pytest.mark.parametrize("options", [{}, {"drop_metadata": "general.*"}], ids=str)
def test_a_folder_without_the_target_gets_a_warning(options):
    saved("llama", "model")
    export()
    with pytest.warns(UserWarning, match="Add --target transformers"):
        ts.convert("out.gguf", "back/", **options)
    assert ts.convert("out.gguf", "back/", target="transformers", force=True).warnings == ()
    assert loaded("back").config.model_type == "llama"


def test_the_target_is_not_advised_where_it_would_be_refused():
    write_model("mamba.gguf", "mamba")
    adapted("llama")
    with pytest.raises(ts.TensorsmithError, match="is not mapped"):
        ts.convert("mamba.gguf", "back/", target="transformers")
    with pytest.raises(ts.TensorsmithError, match="has no way back"):
        ts.convert("mamba.gguf", "back/", lora="adapter")
    with pytest.warns(UserWarning, match="has no way back"):
        ts.convert("mamba.gguf", "back/")


def test_the_way_back_warns_of_an_adapter_in_the_folder():
    saved("llama", "model")
    export()
    Path("model/adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="already has an adapter"):
        ts.convert("out.gguf", "model/", target="transformers", force=True)


# Adapters


def adapted(name, **settings):
    peft = pytest.importorskip("peft")
    saved(name, "model")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 3, "target_modules": "all-linear"} | settings)
        model = peft.get_peft_model(loaded("model"), config).eval()
        for key, weight in model.named_parameters():
            if "lora_" in key:
                weight.data.normal_(std=0.15)
        model.save_pretrained("adapter")
    return model


ADAPTERS = [
    ("llama", {}),
    ("llama", {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 9}}),
    ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    ("mixtral", {"target_modules": ["q_proj", "v_proj"]}),
    ("gemma3", {}),
    ("gemma3-vision", {"target_modules": ["q_proj", "v_proj"]}),
    ("phi3", {}),
    ("gpt2", {}),
    ("bert", {"target_modules": ["query", "value", "dense"]}),
]


@pytest.mark.parametrize(("name", "settings"), ADAPTERS)
def test_an_adapter_acts_in_llama_cpp_whether_it_is_merged_or_not(name, settings):
    model = adapted(name, **settings)
    export()
    assert error_in_llama_cpp(model) > 0.05
    export("adapter", "adapter.gguf")
    assert error_in_llama_cpp(model, "--lora", "adapter.gguf") < tolerance_of(name)
    export(lora="adapter")
    assert error_in_llama_cpp(model) < tolerance_of(name)


def test_an_adapter_merges_into_a_gguf_on_its_way_back():
    model = adapted("llama")
    export()
    with pytest.raises(ts.TensorsmithError, match="Add --target transformers"):
        ts.convert("out.gguf", "back/", lora="adapter")
    ts.convert("out.gguf", "back/", lora="adapter", target="transformers")
    assert error(output_of(loaded("back"), range(20)), output_of(model, range(20))) < 1e-5


def test_an_adapter_does_not_depend_on_the_rope_or_window_of_its_base():
    adapted("mistral")
    export("adapter", "before.gguf")
    edit("model/config.json", sliding_window=16, rope_parameters={"rope_type": "dynamic", "factor": 2})
    export("adapter")
    assert Path("out.gguf").read_bytes() == Path("before.gguf").read_bytes()


def test_an_adapter_of_an_image_encoder_alone_is_refused():
    adapted("gemma3-vision", target_modules=["fc1"])
    with pytest.raises(ts.TensorsmithError, match=r"adapts only .*vision_tower"):
        export("adapter")


def test_only_the_user_may_name_a_url_for_the_base(tmp_path):
    adapted("llama")
    with serving(tmp_path) as server:
        edit("adapter/adapter_config.json", base_model_name_or_path=f"{server.url}/model")
        with pytest.raises(ts.TensorsmithError, match="a URL in a file is not followed"):
            export("adapter")
        assert not server.requests
        export("adapter", config={"base_model_name_or_path": f"{server.url}/model"})
    assert fields(Path("out.gguf"))["general.architecture"][1] == "llama"


def test_an_adapter_whose_base_has_moved_is_told_where_it_is():
    adapted("llama")
    export("adapter", "before.gguf")
    Path("model").rename("moved")
    with pytest.raises(ts.TensorsmithError, match="--config base_model_name_or_path=PATH"):
        export("adapter")
    export("adapter", config={"base_model_name_or_path": "moved"})
    assert Path("out.gguf").read_bytes() == Path("before.gguf").read_bytes()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"use_dora": True}, "DoRA"),
        ("llama", {"modules_to_save": ["lm_head"]}, "replaces a tensor"),
        ("llama-biases", {"bias": "all"}, "replaces a tensor"),
        ("llama-tied", {"target_modules": ["embed_tokens"]}, "tied embeddings"),
        ("mixtral", {}, "experts"),
    ],
)
def test_an_adapter_that_llama_cpp_cannot_apply_must_be_merged(name, settings, message):
    model = adapted(name, **settings)
    with pytest.raises(ts.TensorsmithError, match=f"{message}.*the adapter as --lora"):
        export("adapter")
    export(lora="adapter")
    assert error_in_llama_cpp(model) < 1e-4
