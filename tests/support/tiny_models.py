"""Small random models of many architectures, and what transformers makes of a folder."""

import copy

import pytest
import torch

# Of the logits. A layer that is wrong gives an error near 1.
TOLERANCES = {"fp8": 0.13, "fp8_block": 0.13, "w8a8": 0.06, "w8a16": 0.04, "w4a16": 0.35, "nvfp4": 0.3, "mxfp4": 0.35}
SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TEXT = {**SIZES, "num_key_value_heads": 2, "head_dim": 64}
# Every expert is used, so that a small error can't change the route.
MIXTURE = {**TEXT, "num_experts_per_tok": 2}
QWEN_MIXTURE = {**MIXTURE, "num_experts": 2, "moe_intermediate_size": 128}
LLAMA4 = {**MIXTURE, "num_local_experts": 2, "intermediate_size": 128, "intermediate_size_mlp": 256}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}
DEEPSEEK = {**SIZES, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 2, "n_group": 1}
DEEPSEEK |= {"topk_group": 1, "first_k_dense_replace": 0, "moe_intermediate_size": 128}
DEEPSEEK |= {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 16, "qk_nope_head_dim": 48, "v_head_dim": 64}
WHISPER = {"vocab_size": 96, "d_model": 128, "num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1}
WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 256}
MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 12, 12]}

ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "llama-tied": ("LlamaForCausalLM", {**TEXT, "tie_word_embeddings": True}),
    "llama-classifier": ("LlamaForSequenceClassification", TEXT),
    "qwen2": ("Qwen2ForCausalLM", TEXT),
    "qwen3": ("Qwen3ForCausalLM", TEXT),
    "gemma2": ("Gemma2ForCausalLM", TEXT),
    "gemma3": ("Gemma3ForCausalLM", TEXT),
    "phi3": ("Phi3ForCausalLM", TEXT),
    "mixtral": ("MixtralForCausalLM", {**MIXTURE, "num_local_experts": 2}),
    "qwen2-moe": ("Qwen2MoeForCausalLM", {**QWEN_MIXTURE, "shared_expert_intermediate_size": 128}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", QWEN_MIXTURE),
    "deepseek-v3": ("DeepseekV3ForCausalLM", DEEPSEEK),
    "llama4-text": ("Llama4ForCausalLM", LLAMA4),
    "llama4": (
        "Llama4ForConditionalGeneration",
        {
            "text_config": LLAMA4,
            "vision_config": {**VISION, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
        },
    ),
    "gpt-oss": ("GptOssForCausalLM", {**MIXTURE, "num_local_experts": 2, "intermediate_size": 128}),
    "llava": ("LlavaForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}),
    "qwen2.5-vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": {**TEXT, "rope_parameters": MROPE},
            "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2},
        },
    ),
    "gemma3-vision": (
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "bert": ("BertForMaskedLM", SIZES),
    "albert": ("AlbertForMaskedLM", SIZES),
    "electra": ("ElectraForMaskedLM", SIZES),
    "nomic_bert": ("NomicBertForMaskedLM", SIZES),
    "phimoe": ("PhimoeForCausalLM", {**MIXTURE, "num_local_experts": 2}),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": 96, "d_model": 128, "d_ff": 256, "num_layers": 1}),
    "whisper": ("WhisperForConditionalGeneration", WHISPER),
    "mamba": ("MambaForCausalLM", {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1}),
    "gpt2": ("GPT2LMHeadModel", SIZES),
    "gpt-neox": ("GPTNeoXForCausalLM", SIZES),
    "opt": ("OPTForCausalLM", {**SIZES, "ffn_dim": 256}),
    "falcon": ("FalconForCausalLM", SIZES),
}


def built(name, dtype=torch.bfloat16, **changes):
    class_name, settings = ARCHITECTURES[name]
    pytest.importorskip("compressed_tensors")
    model_class = getattr(pytest.importorskip("transformers"), class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(settings) | changes))
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight.ndim > 1 and "A_log" not in key:  # large enough for every layer to show in the logits
                weight.normal_(std=0.05)
    return model.to(dtype).eval()


def saved(name, folder, *, is_fused=False, **changes):
    """Experts are fused, and names are as they are in memory, only on request."""
    model = built(name, **changes)
    model.save_pretrained(folder, save_original_format=not is_fused)
    return model


def logits(model):
    tokens = torch.arange(3, 27)[None]
    inputs = {"input_ids": tokens}
    if model.config.model_type == "whisper":
        inputs = {"input_features": torch.linspace(-1, 1, 128).reshape(1, 8, 16).to(model.dtype)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad():
        return model(**inputs).logits.float()


def error_of(folder, original, **options):
    """How far the logits of the folder, which must load cleanly, are from the original's, relative to those."""
    model, report = type(original).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    expected = logits(original)
    return ((logits(model) - expected).norm() / expected.norm()).item()
