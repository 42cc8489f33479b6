"""The types in which llama.cpp reads its keys. It refuses a file that has one of them in another type.

The facts are those of its loader and of the gguf package's writer.
"""

from __future__ import annotations

import fnmatch
import re
from functools import cache

ARCHITECTURE, FILE_TYPE, TYPE = "general.architecture", "general.file_type", "general.type"
QUANTIZATION_VERSION = "general.quantization_version"
NO_ARCHITECTURE = "unknown"

# Globs by type, and the first match wins. A key that starts with a dot follows the architecture, or `clip`.
# Where there are two types, the array has a value for each layer.
_KEYS = {
    "uint32 or int32[]": ".feed_forward_length .attention.head_count .attention.head_count_kv",
    "uint32 or bool[]": ".attention.sliding_window_pattern",
    "float32 or float32[]": ".swiglu_clamp_*exp xielu.*",
    "string[]": """
        general.tags general.languages tokenizer.ggml.tokens tokenizer.ggml.merges tokenizer.chat_templates
        .classifier.output_labels imatrix.datasets""",
    "float32[]": "tokenizer.ggml.scores .activation_sparsity_scale clip.vision.image_mean clip.vision.image_std",
    "int32[]": """
        tokenizer.ggml.token_type .rope.dimension_sections clip.vision.wa_layer_indexes clip.vision.feature_layer
        clip.vision.image_grid_pinpoints comfy.gguf.orig_shape.*""",
    "uint32[]": "adapter.alora.invocation_tokens",
    "uint8[]": "tokenizer.ggml.precompiled_charsmap",
    "bool[]": "clip.vision.is_deepstack_layers",
    "string": """
        general.architecture general.type general.*name general.*author general.version
        general.*organization general.*description general.*url general.*doi general.*uuid general.license*
        general.finetune general.quantized_by general.size_label general.sampling.sequence
        general.base_model.*.version general.dataset.*.version tokenizer.ggml.model tokenizer.ggml.pre
        tokenizer.chat_template* tokenizer.huggingface.json adapter.type clip.*projector_type
        .rope.scaling.type .tensor_data_layout""",
    "bool": """
        tokenizer.ggml.add_* tokenizer.ggml.remove_extra_whitespaces clip.has_* clip.use_* diffusion.shift_logits
        .use_parallel_residual .expert_weights_norm .swin_norm .attention.causal .rope.scaling.finetuned
        .ssm.dt_b_c_rms""",
    "int32": "general.sampling.top_k general.sampling.penalty_last_n general.sampling.mirostat",
    "uint32": """
        general.alignment general.file_type general.quantization_version general.*.count
        tokenizer.ggml.*_token_id tokenizer.ggml.token_type_count imatrix.chunk_*
        .*_count .*_count_swa .*_length .*_length_* .*_size .*_rank .*_dim .*_layers .*_feat_in .*_feat_out
        .pooling_type .decoder_start_token_id .expert_gating_func .experts_per_group .full_attention_interval
        .interleave_moe_layer_step .altup.* .shortconv.l_cache .ssm.conv_kernel .attention.sliding_window
        .attention.group_norm_groups .attention.indexer.top_k
        clip.*_pixels clip.*_tiles clip.*.projector.* clip.vision.n_wa_pattern clip.audio.num_mel_bins
        clip.audio.max_pos_emb""",
    "float32": """
        general.sampling.* adapter.lora.alpha .*_epsilon .*_scale .*_softcapping .attention.scale
        .attention.max_alibi_bias .attention.clamp_kqv .rope.freq_base* .rope.scale_linear .rope.scaling.*""",
}


@cache
def _expression(globs: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs.split())))


def known_type(key: str, architecture: str) -> str | None:
    spellings = [key]
    for prefix in (architecture, "clip"):
        if key.startswith(f"{prefix}."):
            spellings.append(key.removeprefix(prefix))
    for type_name, globs in _KEYS.items():
        if any(map(_expression(globs).match, spellings)):
            return type_name
    return None
