"""Gemma 2, and the text model of Gemma 3."""

from tensorsmith.models.architectures.attention import AlternatingWindow, Heads, QueryScale
from tensorsmith.models.architectures.base import HEAD, Architecture, Module, in_each_layer
from tensorsmith.models.architectures.layouts import PLUS_ONE
from tensorsmith.models.architectures.llama import ATTENTION, DECODER, MLP
from tensorsmith.models.architectures.qwen import HEAD_NORMS
from tensorsmith.models.architectures.rope import LocalRope, Rope
from tensorsmith.models.architectures.settings import Fixed, IfSet, Number, Setting, Translation

_MODULES = [
    Module("embed_tokens", "token_embd"),
    Module("norm", "output_norm", PLUS_ONE),
    *in_each_layer(
        "layers",
        Module("input_layernorm", "attn_norm", PLUS_ONE),
        Module("post_attention_layernorm", "post_attention_norm", PLUS_ONE),
        Module("pre_feedforward_layernorm", "ffn_norm", PLUS_ONE),
        Module("post_feedforward_layernorm", "post_ffw_norm", PLUS_ONE),
    ),
    *ATTENTION,
    *MLP,
]
_SETTINGS: list[Setting] = [
    *DECODER,
    Heads(),
    Rope(("linear",)),
    Fixed("hidden_activation", ("gelu_pytorch_tanh", "gelu_new")),
    Fixed("attention_bias", (False,)),
    Fixed("use_bidirectional_attention", (False, None)),
]
_FINAL_CAP = Number("final_logit_softcapping", "final_logit_softcapping", float, 30)
_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class _FinalCapWithImages:
    """Of Gemma 3's classes in transformers, only the one for text alone caps its logits."""

    def to_gguf(self, model: Translation) -> None:
        if model.section and _FINAL_CAP.entry in model.entries:
            model.warnings.append(
                f"llama.cpp applies the config's {_FINAL_CAP.key}, which transformers ignores in a Gemma 3 that sees "
                f"images. For the logits that transformers gives, add --config {model.section}{_FINAL_CAP.key}=null."
            )

    def from_gguf(self, model: Translation) -> None:
        """The way back gives the class for text alone."""


GEMMA2 = Architecture(
    "gemma2",
    "gemma2",
    "Gemma2ForCausalLM",
    "model.",
    modules=_MODULES,
    settings=[
        *_SETTINGS,
        QueryScale(layers_of_27b=46),
        AlternatingWindow(period=2, window=4096),
        Number("attn_logit_softcapping", "attn_logit_softcapping", float, 50),
        _FINAL_CAP,
        Fixed("tie_word_embeddings", (True,)),
    ],
    defaults=_DEFAULTS | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
)
GEMMA3 = Architecture(
    "gemma3_text",
    "gemma3",
    "Gemma3ForCausalLM",
    "model.",
    modules=[*_MODULES, *(each._replace(relayout=PLUS_ONE) for each in HEAD_NORMS), Module(HEAD, "output")],
    settings=[
        *_SETTINGS,
        LocalRope(),
        QueryScale(layers_of_27b=62),
        AlternatingWindow(period=6),
        Fixed("attn_logit_softcapping", (None,)),
        IfSet(_FINAL_CAP),
        _FinalCapWithImages(),
    ],
    defaults=_DEFAULTS
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    other_modalities=r"(vision_tower|multi_modal_projector)\..*",
    lost="any image encoder",
)
