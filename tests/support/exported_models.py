"""Tiny models of the architectures that are mapped for llama.cpp, with tokenizers, and what transformers computes."""

import copy
import string

import pytest
import torch

PROMPT = "the quick brown fox jumps over a lazy dog, twice."
ROWS = 272  # more than the tokenizers have
SIZES = {
    "vocab_size": ROWS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
SIZES |= {"max_position_embeddings": 256, "pad_token_id": 0}
DECODER = SIZES | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
# Each layer of Gemma's that has a window sees only a part of the prompt.
GEMMA = DECODER | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def longrope(pairs, original):
    divisors = {"short_factor": [1 + n / 4 for n in range(pairs)], "long_factor": [2 + n for n in range(pairs)]}
    return rope("longrope", **divisors) | {"original_max_position_embeddings": original}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "llama-tied": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True, "head_dim": 32}),
    "llama-biases": ("LlamaForCausalLM", DECODER | {"attention_bias": True, "mlp_bias": True}),
    "llama-3": ("LlamaForCausalLM", DECODER | LLAMA3),
    "llama-linear": ("LlamaForCausalLM", DECODER | rope("linear", factor=2.0)),
    "llama-yarn": ("LlamaForCausalLM", DECODER | rope("yarn", **YARN, attention_factor=1.3)),
    "mistral": ("MistralForCausalLM", DECODER),
    "ministral": ("MinistralForCausalLM", DECODER | {"head_dim": 32}),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}),
    "qwen2": ("Qwen2ForCausalLM", DECODER),
    "qwen2-yarn": ("Qwen2ForCausalLM", DECODER | rope("yarn", **YARN)),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"head_dim": 32}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", DECODER | EXPERTS),
    "gemma2": ("Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("Gemma3ForCausalLM", GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA3_ROPE}),
    "gemma3-pattern": ("Gemma3ForCausalLM", GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "gemma3-vision": (
        "Gemma3ForConditionalGeneration",
        {"text_config": GEMMA | {"num_hidden_layers": 6}, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "phi3": ("Phi3ForCausalLM", DECODER),
    "phi3-short": ("Phi3ForCausalLM", DECODER | longrope(8, original=256) | {"max_position_embeddings": 1024}),
    "phi3-long": ("Phi3ForCausalLM", DECODER | longrope(6, original=16) | {"partial_rotary_factor": 0.75}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": ROWS, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 1},
    ),
    "bert": ("BertModel", SIZES),
    "bert-masked": ("BertForMaskedLM", SIZES),
}


def tokenizer_for(model_type):
    """Of single bytes, or for BERT of letters."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    if model_type == "bert":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "."]
        tokens += [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
        return transformers.BertTokenizer({token: id for id, token in enumerate(tokens)})
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [("t", "h")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def built(name, seed=0, **changes):
    """Every parameter is random, so that each one's place shows in the output."""
    class_name, settings = MODELS[name]
    model_class = getattr(pytest.importorskip("transformers"), class_name)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**copy.deepcopy(settings) | changes, attn_implementation="eager"))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    return model.eval()


def saved(name, folder, *, is_fused=False, seed=0, **changes):
    model = built(name, seed, **changes)
    model.save_pretrained(folder, save_original_format=not is_fused)
    tokenizer_for(model.config.model_type).save_pretrained(folder)
    return model


def output_of(model, ids):
    """The last token's logits, or BERT's embedding of each token."""
    ids = torch.tensor(ids, dtype=torch.int64)[None]
    with torch.no_grad():
        if model.config.model_type == "bert":
            return model.base_model(ids).last_hidden_state.numpy().ravel()
        return model(ids).logits[0, -1].numpy()
