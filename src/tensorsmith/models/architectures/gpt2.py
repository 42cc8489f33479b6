"""GPT-2."""

from tensorsmith.models.architectures import keys
from tensorsmith.models.architectures.attention import Heads
from tensorsmith.models.architectures.base import HEAD, Architecture, Module, in_each_layer
from tensorsmith.models.architectures.layouts import TRANSPOSED
from tensorsmith.models.architectures.settings import Causal, Fixed, Number, Translation


class _Inner:
    def to_gguf(self, model: Translation) -> None:
        model.entries[keys.INNER] = model.stated_or("n_inner", 4 * model.stated("n_embd"))

    def from_gguf(self, model: Translation) -> None:
        model.config["n_inner"] = model.entry(keys.INNER)


GPT2 = Architecture(
    "gpt2",
    "gpt2",
    "GPT2LMHeadModel",
    "transformer.",
    modules=[
        Module("wte", "token_embd"),
        Module("wpe", "position_embd"),
        Module("ln_f", "output_norm", bias=True),
        Module(HEAD, "output"),
        *in_each_layer(
            "h",
            Module("ln_1", "attn_norm", bias=True),
            Module("attn.c_attn", "attn_qkv", TRANSPOSED, bias=True),
            Module("attn.c_proj", "attn_output", TRANSPOSED, bias=True),
            Module("ln_2", "ffn_norm", bias=True),
            Module("mlp.c_fc", "ffn_up", TRANSPOSED, bias=True),
            Module("mlp.c_proj", "ffn_down", TRANSPOSED, bias=True),
        ),
    ],
    settings=[
        Number("vocab_size", keys.VOCABULARY),
        Number("n_layer", keys.LAYERS),
        Number("n_positions", keys.CONTEXT),
        Number("n_embd", keys.WIDTH),
        Number("n_head", keys.HEADS),
        Number("layer_norm_epsilon", keys.EPSILON, float),
        _Inner(),
        Heads(has_any_size=False, has_groups=False),
        Causal(True),
        Fixed("activation_function", ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu")),
        Fixed("scale_attn_weights", (True,)),
        Fixed("scale_attn_by_inverse_layer_idx", (False,)),
    ],
    defaults={"vocab_size": 50257, "n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
)
