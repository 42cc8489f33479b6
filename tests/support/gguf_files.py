"""Writing and reading GGUF files with the gguf package, and tiny random models that llama.cpp can run."""

import struct

import gguf
import numpy as np

WIDTH, HIDDEN, HEADS, LAYERS, EXPERTS, CONTEXT = 64, 96, 2, 2, 4, 64
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def fields(path):
    """Each entry as its types, such as "ARRAY INT32", and its value."""
    return {
        key: (" ".join(kind.name for kind in field.types), field.contents())
        for key, field in gguf.GGUFReader(path).fields.items()
        if not key.startswith("GGUF.")
    }


def tensor_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _with_biases(shapes):
    return shapes | {name.replace(".weight", ".bias"): shape[:1] for name, shape in shapes.items()}


def _attention():
    return _weights(**dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH)))


def _llama(writer):
    layer = _weights(attn_norm=(WIDTH,), ffn_norm=(WIDTH,)) | _attention()
    layer |= _weights(ffn_gate=(HIDDEN, WIDTH), ffn_up=(HIDDEN, WIDTH), ffn_down=(WIDTH, HIDDEN))
    return _weights(output_norm=(WIDTH,), output=(len(TOKENS), WIDTH)), layer


def _experts(writer):
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(EXPERTS)  # all of them, so that rounding can't change which are chosen
    up, down = (EXPERTS, HIDDEN, WIDTH), (EXPERTS, WIDTH, HIDDEN)
    layer = _weights(attn_norm=(WIDTH,), ffn_norm=(WIDTH,), ffn_gate_inp=(EXPERTS, WIDTH)) | _attention()
    return _weights(output_norm=(WIDTH,)), layer | _weights(ffn_gate_exps=up, ffn_up_exps=up, ffn_down_exps=down)


def _gpt2(writer):
    layer = _weights(attn_norm=(WIDTH,), attn_qkv=(3 * WIDTH, WIDTH), attn_output=(WIDTH, WIDTH))
    layer |= _weights(ffn_norm=(WIDTH,), ffn_up=(HIDDEN, WIDTH), ffn_down=(WIDTH, HIDDEN))
    return _weights(position_embd=(CONTEXT, WIDTH)) | _with_biases(_weights(output_norm=(WIDTH,))), _with_biases(layer)


def _bert(writer):
    writer.add_causal_attention(False)
    writer.add_token_type_count(2)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    layer = _attention() | _weights(attn_output_norm=(WIDTH,), layer_output_norm=(WIDTH,))
    layer |= _weights(ffn_up=(HIDDEN, WIDTH), ffn_down=(WIDTH, HIDDEN))
    embeddings = _weights(position_embd=(CONTEXT, WIDTH), token_types=(2, WIDTH))
    return embeddings | _with_biases(_weights(token_embd_norm=(WIDTH,))), _with_biases(layer)


def _mamba(writer):
    inner, state, rank, kernel = 2 * WIDTH, 32, 32, 4
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    layer = _weights(attn_norm=(WIDTH,), ssm_in=(2 * inner, WIDTH), ssm_x=(rank + 2 * state, inner))
    layer |= _with_biases(_weights(ssm_conv1d=(inner, kernel), ssm_dt=(inner, rank)))
    layer |= _weights(ssm_out=(WIDTH, inner)) | {"ssm_a": (inner, state), "ssm_d": (inner,)}
    return _weights(output_norm=(WIDTH,)), layer


# Each gives its architecture, and a function that adds its own keys and gives the shapes outside and inside a layer.
MODELS = {
    "llama": ("llama", _llama),
    "experts": ("llama", _experts),
    "gpt2": ("gpt2", _gpt2),
    "bert": ("bert", _bert),
    "mamba": ("mamba", _mamba),
}


def _values(name, shape, random):
    values = random.standard_normal(shape, dtype=np.float32)
    if name.endswith("ssm_a"):
        return -np.exp(values)
    if name.endswith("norm.weight"):
        return 1 + values / 10
    return values / np.float32(shape[-1] ** 0.5)


def write_model(path, model, customize=lambda writer: None):
    """In float32, with a vocabulary of bytes."""
    architecture, describe = MODELS[model]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(LAYERS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(0 if model == "mamba" else HEADS)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256])
    outside, layer = describe(writer)
    customize(writer)
    shapes = _weights(token_embd=(len(TOKENS), WIDTH)) | outside
    shapes |= {f"blk.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, _values(name, shape, random))
    finish(writer)
    return path


def tensor_contents(path):
    """Each tensor's type and bytes."""
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


DENSE = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"), (2, 256))


def write_outline(path, architecture="llama", layers=17, layer=DENSE, outside=None, heads=(8, 8), experts=0):
    """A model that llama-quantize accepts, though it can't run: its matrices have few rows, and are in any order."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_head_count(heads[0])
    writer.add_head_count_kv(heads[1])
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    shapes = _weights(**outside or {"token_embd": (3, 256), "output": (3, 256), "output_norm": (256,)})
    shapes |= {f"blk.{number}.{name}.weight": shape for number in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name in map(str, random.permutation(list(shapes))):
        values = _values(name, shapes[name], random)
        writer.add_tensor(name, values.astype(np.float16) if values.ndim > 1 else values)
    finish(writer)
    return path


def write_imatrix(path, entries, dataset="text.txt"):
    """`entries` has the sums, as [experts, columns], and the counts of each weight."""
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", [dataset])
    writer.add_uint32("imatrix.chunk_count", 3)
    writer.add_uint32("imatrix.chunk_size", CONTEXT)
    for name, (sums, counts) in entries.items():
        writer.add_tensor(f"{name}.in_sum2", np.asarray(sums, np.float32))
        writer.add_tensor(f"{name}.counts", np.asarray(counts, np.float32).reshape(-1, 1))
    finish(writer)
    return path


def older_imatrix(entries):
    """Without the optional ending."""
    parts = [struct.pack("<i", len(entries))]
    for name, (sums, counts) in entries.items():
        parts += [struct.pack("<i", len(name)), name.encode(), struct.pack("<ii", counts[0], sums.size)]
        parts.append(sums.astype("<f4").tobytes())
    return b"".join(parts)


def random_importances(model):
    """For the matrices of a file's layers. The second expert was never chosen."""
    random, entries = np.random.default_rng(1), {}
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.name.startswith("blk.") and tensor.data.ndim > 1:
            counts = random.integers(1, 500, tensor.data.shape[:-2] or 1)
            counts[1:2] = 0
            entries[tensor.name] = random.lognormal(size=(len(counts), tensor.data.shape[-1])) * counts[:, None], counts
    return entries
