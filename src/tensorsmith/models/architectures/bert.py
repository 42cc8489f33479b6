"""BERT, as an embedder. llama.cpp approximates its GELU with tanh, which is within 5e-4."""

from tensorsmith.models.architectures import keys
from tensorsmith.models.architectures.attention import Heads
from tensorsmith.models.architectures.base import Architecture, Module, in_each_layer
from tensorsmith.models.architectures.llama import SIZES
from tensorsmith.models.architectures.settings import Causal, Fixed, Number

BERT = Architecture(
    "bert",
    "bert",
    "BertModel",
    "",
    modules=[
        Module("embeddings.word_embeddings", "token_embd"),
        Module("embeddings.position_embeddings", "position_embd"),
        Module("embeddings.token_type_embeddings", "token_types"),
        Module("embeddings.LayerNorm", "token_embd_norm", bias=True),
        *in_each_layer(
            "encoder.layer",
            Module("attention.self.query", "attn_q", bias=True),
            Module("attention.self.key", "attn_k", bias=True),
            Module("attention.self.value", "attn_v", bias=True),
            Module("attention.output.dense", "attn_output", bias=True),
            Module("attention.output.LayerNorm", "attn_output_norm", bias=True),
            Module("intermediate.dense", "ffn_up", bias=True),
            Module("output.dense", "ffn_down", bias=True),
            Module("output.LayerNorm", "layer_output_norm", bias=True),
        ),
    ],
    settings=[
        *SIZES,
        Number("layer_norm_eps", keys.EPSILON, float),
        Number("type_vocab_size", keys.TOKEN_TYPES),
        Heads(has_any_size=False, has_groups=False),
        Causal(False),
        Fixed("hidden_act", ("gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")),
        Fixed("position_embedding_type", ("absolute", None)),
        Fixed("is_decoder", (False,)),
    ],
    defaults={"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12},
    spellings={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
    unused=r"(pooler|cls)\..*",
    lost="BERT's pooler and its heads",
)
