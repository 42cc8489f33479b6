"""Qwen2 and Qwen2.5, Qwen3, and Qwen3's mixtures of experts."""

from tensorsmith.models.architectures import keys
from tensorsmith.models.architectures.attention import Heads, NoWindow
from tensorsmith.models.architectures.base import Architecture, Module, in_each_layer
from tensorsmith.models.architectures.llama import ATTENTION, DECODER, ENDS, MLP, NORMS, SILU
from tensorsmith.models.architectures.rope import Rope
from tensorsmith.models.architectures.settings import Fixed, Number, Setting, Translation

HEAD_NORMS = in_each_layer(
    "layers", Module("self_attn.q_norm", "attn_q_norm"), Module("self_attn.k_norm", "attn_k_norm")
)
_ROPE, _WINDOW = Rope(("linear", "yarn")), NoWindow("use_sliding_window", is_by_layer=True)
_QWEN3: list[Setting] = [*DECODER, SILU, Heads(), _ROPE, Fixed("attention_bias", (False,))]
_DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096}


class _ExpertCount:
    """transformers 5 has renamed it, and reads both names."""

    def to_gguf(self, model: Translation) -> None:
        key = "num_local_experts" if "num_local_experts" in model.config else "num_experts"
        model.entries[keys.EXPERTS] = model.stated(key)

    def from_gguf(self, model: Translation) -> None:
        model.config["num_experts"] = model.entry(keys.EXPERTS)


QWEN2 = Architecture(
    "qwen2",
    "qwen2",
    "Qwen2ForCausalLM",
    "model.",
    modules=[*ENDS, *NORMS, *(each._replace(bias=each.gguf != "attn_output") for each in ATTENTION), *MLP],
    settings=[*DECODER, SILU, Heads(has_any_size=False), _ROPE, _WINDOW],
    defaults=_DEFAULTS | {"num_key_value_heads": 32, "max_window_layers": 28},
)
QWEN3 = Architecture(
    "qwen3",
    "qwen3",
    "Qwen3ForCausalLM",
    "model.",
    modules=[*ENDS, *NORMS, *ATTENTION, *HEAD_NORMS, *MLP],
    settings=[*_QWEN3, _WINDOW],
    defaults={**QWEN2.defaults, "head_dim": 128},
)
QWEN3_MOE = Architecture(
    "qwen3_moe",
    "qwen3moe",
    "Qwen3MoeForCausalLM",
    "model.",
    modules=[
        *ENDS,
        *NORMS,
        *ATTENTION,
        *HEAD_NORMS,
        *in_each_layer(
            "layers",
            Module("mlp.gate", "ffn_gate_inp"),
            Module("mlp.experts.{expert}.gate_proj", "ffn_gate_exps"),
            Module("mlp.experts.{expert}.up_proj", "ffn_up_exps"),
            Module("mlp.experts.{expert}.down_proj", "ffn_down_exps"),
        ),
    ],
    settings=[
        *_QWEN3,
        _WINDOW._replace(is_by_layer=False),
        _ExpertCount(),
        Number("num_experts_per_tok", keys.EXPERTS_USED),
        Number("moe_intermediate_size", keys.EXPERT_INNER),
        Fixed("norm_topk_prob", (True,)),
        Fixed("decoder_sparse_step", (1,)),
        Fixed("mlp_only_layers", ([], None)),
    ],
    defaults=_DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
)
