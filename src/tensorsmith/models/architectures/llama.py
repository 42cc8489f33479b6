"""Llama, Mistral and Mixtral, which are one architecture to llama.cpp. Other decoders share parts of these tables."""

from tensorsmith.models.architectures import keys
from tensorsmith.models.architectures.attention import Heads, NoWindow
from tensorsmith.models.architectures.base import HEAD, Architecture, Module, in_each_layer
from tensorsmith.models.architectures.layouts import INTERLEAVED
from tensorsmith.models.architectures.rope import Rope
from tensorsmith.models.architectures.settings import Causal, Fixed, Number, Setting

ENDS = [Module("embed_tokens", "token_embd"), Module("norm", "output_norm"), Module(HEAD, "output")]
NORMS = in_each_layer("layers", Module("input_layernorm", "attn_norm"), Module("post_attention_layernorm", "ffn_norm"))
ATTENTION = in_each_layer(
    "layers",
    Module("self_attn.q_proj", "attn_q"),
    Module("self_attn.k_proj", "attn_k"),
    Module("self_attn.v_proj", "attn_v"),
    Module("self_attn.o_proj", "attn_output"),
)
MLP = in_each_layer(
    "layers",
    Module("mlp.gate_proj", "ffn_gate"),
    Module("mlp.up_proj", "ffn_up"),
    Module("mlp.down_proj", "ffn_down"),
)
SIZES: list[Setting] = [
    Number("vocab_size", keys.VOCABULARY),
    Number("num_hidden_layers", keys.LAYERS),
    Number("max_position_embeddings", keys.CONTEXT),
    Number("hidden_size", keys.WIDTH),
    Number("intermediate_size", keys.INNER),
    Number("num_attention_heads", keys.HEADS),
]
DECODER: list[Setting] = [*SIZES, Number("rms_norm_eps", keys.RMS_EPSILON, float), Causal(True)]
SILU = Fixed("hidden_act", ("silu", "swish"))

_ATTENTION = [each._replace(relayout=INTERLEAVED) if each.gguf in ("attn_q", "attn_k") else each for each in ATTENTION]
_SETTINGS: list[Setting] = [*DECODER, SILU, Heads(), Rope(("linear", "yarn", "llama3", "longrope"))]

LLAMA = Architecture(
    "llama",
    "llama",
    "LlamaForCausalLM",
    "model.",
    modules=[
        *ENDS,
        *NORMS,
        *(each._replace(bias="attention_bias") for each in _ATTENTION),
        *(each._replace(bias="mlp_bias") for each in MLP),
    ],
    settings=_SETTINGS,
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    lost="whether this Llama was a Mistral",
)
MISTRAL = Architecture(
    "mistral",
    "llama",
    "MistralForCausalLM",
    "model.",
    modules=[*ENDS, *NORMS, *_ATTENTION, *MLP],
    settings=[*_SETTINGS, NoWindow()],
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
)
# What transformers 5 calls a Mistral whose layers differ in their window.
MINISTRAL = MISTRAL._replace(
    model_type="ministral", class_name="MinistralForCausalLM", settings=[*_SETTINGS, NoWindow(is_by_layer=True)]
)
MIXTRAL = Architecture(
    "mixtral",
    "llama",
    "MixtralForCausalLM",
    "model.",
    modules=[
        *ENDS,
        *NORMS,
        *_ATTENTION,
        *in_each_layer(
            "layers",
            Module("block_sparse_moe.gate", "ffn_gate_inp"),
            Module("block_sparse_moe.experts.{expert}.w1", "ffn_gate_exps"),
            Module("block_sparse_moe.experts.{expert}.w3", "ffn_up_exps"),
            Module("block_sparse_moe.experts.{expert}.w2", "ffn_down_exps"),
        ),
    ],
    settings=[
        *_SETTINGS,
        NoWindow(),
        Number("num_local_experts", keys.EXPERTS),
        Number("num_experts_per_tok", keys.EXPERTS_USED),
    ],
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    spellings={
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.up_proj\.": ".w3.",
        r"\.down_proj\.": ".w2.",
    },
)
