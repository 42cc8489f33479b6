"""Phi-3, and Phi-3.5 and Phi-4, which have its class. Its matrices stay fused."""

from tensorsmith.models.architectures.attention import Heads, NoWindow
from tensorsmith.models.architectures.base import Architecture, Module, in_each_layer
from tensorsmith.models.architectures.llama import DECODER, ENDS, NORMS, SILU
from tensorsmith.models.architectures.rope import Rope

PHI3 = Architecture(
    "phi3",
    "phi3",
    "Phi3ForCausalLM",
    "model.",
    modules=[
        *ENDS,
        *NORMS,
        *in_each_layer(
            "layers",
            Module("self_attn.qkv_proj", "attn_qkv"),
            Module("self_attn.o_proj", "attn_output"),
            Module("mlp.gate_up_proj", "ffn_up", axes="twice_inner width"),
            Module("mlp.down_proj", "ffn_down"),
        ),
    ],
    settings=[
        *DECODER,
        SILU,
        Heads(has_any_size=False),
        Rope(("longrope",), may_be_partial=True, old_names_of_longrope=("su", "yarn")),
        NoWindow(),
    ],
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
)
