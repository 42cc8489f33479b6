"""Whole jobs, for the files that only a job reads: recipes, configs, tokenizers and importance matrices."""

import json
import sys
from pathlib import Path

import numpy as np
from target import Job

import tensorsmith as ts

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
import gguf_files
import quantized_files
import tiny_tokenizers
from packed_files import files_under

WIDTH = 8
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "dtype": "float32",
    "bos_token_id": 0,
    "eos_token_id": [1, 2],
}
RECIPES = [
    """{merge_method: ties, base_model: a, dtype: bfloat16, out_dtype: float16, tokenizer_source: base,
    models: [{model: b, parameters: {density: [1, 0.5], weight: [{filter: mlp, value: 0.5}, {value: 1}]}}],
    parameters: {normalize: true, lambda: 1, rescale: false}}""",
    """{merge_method: slerp, base_model: a, parameters: {t: [{filter: self_attn, value: [0, 1]}, {value: 0.5}]},
    slices: [{sources: [{model: a, layer_range: [0, 1]}, {model: b+adapter, layer_range: [0, 1]}]}]}""",
    """{merge_method: passthrough, tokenizer: {source: b}, slices: [{sources: [{model: &b b, layer_range: [0, 1]}]},
    {sources: [{model: {model: *b, lora: {path: adapter}}, layer_range: [0, 1]}], parameters: {scale: 0.5}}]}""",
    """{merge_method: dare_ties, base_model: a, random_seed: 1, parameters: {weight: 1, density: 0.5},
    models: [{model: a}, {model: b}, {model: b+adapter}]}""",
    """{merge_method: breadcrumbs, base_model: a, models: [{model: b}],
    parameters: {weight: 1, density: 0.5, gamma: 0.1}}""",
]


def _noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _folder(name, files):
    """What isn't bytes already becomes JSON."""
    encoded = {file: each if isinstance(each, bytes) else json.dumps(each).encode() for file, each in files.items()}
    return {f"{name}/{file}": data for file, data in encoded.items()}


def _llama(name, tokens=4, files=None, **config):
    matrices = [f"self_attn.{letter}_proj" for letter in "qkvo"] + [f"mlp.{way}_proj" for way in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{module}": (WIDTH, WIDTH) for module in matrices}
    shapes |= {f"model.layers.0.{module}_layernorm": (WIDTH,) for module in ("input", "post_attention")}
    shapes |= {"model.norm": (WIDTH,), "model.embed_tokens": (tokens, WIDTH), "lm_head": (tokens, WIDTH)}
    weights = ts.encode({f"{module}.weight": _noise(*shape) for module, shape in shapes.items()}, "safetensors")
    usual = {"model.safetensors": weights, "config.json": LLAMA | {"vocab_size": tokens} | config}
    return _folder(name, usual | (files or {}))


def _adapter(others=None, **settings):
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{module}.lora_A.weight": _noise(2, WIDTH), f"{module}.lora_B.weight": _noise(WIDTH, 2)}
    tensors |= {f"base_model.model.{name}": each for name, each in (others or {}).items()}
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": "a", "task_type": "CAUSAL_LM"}
    config |= {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.0.*": 3}, "use_rslora": True}
    config |= {"init_lora_weights": True, "fan_in_fan_out": False, "target_modules": ["q_proj"], "bias": "none"}
    files = {"adapter_model.safetensors": ts.encode(tensors, "safetensors"), "adapter_config.json": config | settings}
    return _folder("adapter", files)


def _each(files, endings, *arguments, **options):
    """A job for each file whose name has one of these endings."""
    return [Job(files, name, "convert", arguments, options) for name in files if name.endswith(endings)]


def recipes(_):
    files = _llama("a") | _llama("b", layer_types=["full_attention"]) | _adapter()
    for text in RECIPES:
        yield Job(files | {"r.yml": text.encode()}, "r.yml", "merge", ((), "out/"), {"recipe": "r.yml"})


def adapters(_):
    rich = _adapter(
        {
            "model.layers.0.self_attn.q_proj.lora_magnitude_vector": _noise(WIDTH),
            "model.embed_tokens.token_adapter.trainable_tokens_delta": _noise(2, WIDTH),
            "score.weight": _noise(3, WIDTH),
        },
        use_dora=True,
        trainable_token_indices={"embed_tokens": [1, 3]},
        modules_to_save=["score"],
        target_parameters=["mlp.experts.down_proj"],
        task_type=None,
        auto_mapping={"base_model_class": "LlamaForSequenceClassification"},
    )
    for adapter in (_adapter(), rich):
        endings = ("adapter_config.json", "adapter_model.safetensors", "a/config.json")
        yield from _each(_llama("a") | adapter, endings, "a", "out/", lora="adapter")
    yield from _each(_llama("a") | _adapter(), "config.json", "adapter", "out.gguf", target="llama.cpp")


def quantization_configs(scratch):
    for scheme, packed in quantized_files.SCHEMES.items():
        files = _folder("a", files_under(packed().write(scratch / scheme)))
        has_own_settings = scheme in ("bnb-nf4", "torchao", "comfy")
        yield from _each(files, ".safetensors" if has_own_settings else "config.json", "a", "out/", dequantize=True)


def _tokenizers():
    """The files of each kind."""
    added = {"id": 0, "content": "<s>", "special": True, "lstrip": False, "rstrip": False, "normalized": False}
    chats = [{"name": name, "template": tiny_tokenizers.CHAT} for name in ("default", "tool_use")]
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "add_bos_token": True, "chat_template": chats}
    settings |= {"added_tokens_decoder": {"0": added}, "legacy": True, "add_prefix_space": False}
    common = {"tokenizer_config.json": settings, "special_tokens_map.json": {"additional_special_tokens": ["</s>"]}}
    common |= {"generation_config.json": {"eos_token_id": [1, 2]}}

    def fast(tokens, merges, **steps):
        model = {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges}
        model |= {"byte_fallback": "<unk>" in tokens, "unk_token": "<unk>" if "<unk>" in tokens else None}
        content = {"version": "1.0", "added_tokens": [added | {"single_word": False}], "model": model, **steps}
        return tiny_tokenizers.framed(content, "<s> $A")

    alphabet = sorted(tiny_tokenizers.tokenizers.pre_tokenizers.ByteLevel.alphabet())
    split = {"type": "Digits", "individual_digits": True}
    splitter = {"type": "Sequence", "pretokenizers": [split, tiny_tokenizers.byte_level_step(True)]}
    byte_level = fast(["<s>", "</s>", *alphabet, "th"], [["t", "h"]], pre_tokenizer=splitter)
    pieces = ["<s>", "</s>", "<unk>", *tiny_tokenizers.BYTES, "▁", "t", "h", "th"]
    yield common | {"tokenizer.json": byte_level}
    yield {"tokenizer.json": fast(pieces, [["t", "h"]], normalizer=tiny_tokenizers.LEGACY)}
    yield {"tokenizer.json": tiny_tokenizers.wordpiece()}
    yield {"tokenizer.model": tiny_tokenizers.sentencepiece_model(vocab_size=400), "added_tokens.json": {"<a>": 400}}
    gpt2, bert = ({"tokenizer_config.json": {"tokenizer_class": f"{name}Tokenizer"}} for name in ("GPT2", "Bert"))
    yield gpt2 | {"vocab.json": byte_level["model"]["vocab"], "merges.txt": b"#version: 0.2\nt h\n"}
    yield bert | {"vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n##a\n"}


def tokenizers(_):
    for files in _tokenizers():
        yield from _each(_llama("a", 512, files), tuple(files), "a", "out.gguf", target="llama.cpp")


def architectures(scratch):
    """A config on its way to llama.cpp, and a GGUF file's metadata on the way back."""
    tokenizer = next(_tokenizers())
    common = {"factor": 4.0, "original_max_position_embeddings": 1024, "rope_theta": 500.0}
    for rope in (
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "attention_factor": 1.3},
        {"rope_type": "longrope", "short_factor": [1, 2], "long_factor": [3, 4]},
    ):
        files = _llama("a", 260, tokenizer, rope_parameters=common | rope, head_dim=4, sliding_window=None)
        (job,) = _each(files, "a/config.json", "a", "out.gguf", target="llama.cpp")
        yield job
        job.set_up(folder := scratch / rope["rope_type"])
        ts.convert(folder / "a", folder / "a.gguf", target="llama.cpp", dtype="float16")
        yield from _each({"a.gguf": (folder / "a.gguf").read_bytes()}, ".gguf", "a.gguf", "out/", target="transformers")


def importance_matrices(scratch):
    layer = {"attn_v": (2, 32), "ffn_up_exps": (2, 2, 32)}
    model = gguf_files.write_outline(scratch / "model.gguf", layers=1, layer=layer, experts=2)
    entries = gguf_files.random_importances(model)
    newer = gguf_files.write_imatrix(scratch / "imatrix.gguf", entries).read_bytes()
    for imatrix in (newer, gguf_files.older_imatrix(entries)):
        files = {"a.gguf": model.read_bytes(), "imatrix": imatrix}
        yield from _each(files, "imatrix", "a.gguf", "out.gguf", quantize="q4_k_m", imatrix="imatrix")


JOBS = {
    "recipes": recipes,
    "adapters": adapters,
    "quantization": quantization_configs,
    "tokenizers": tokenizers,
    "architectures": architectures,
    "imatrix": importance_matrices,
}
