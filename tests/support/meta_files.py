"""A Llama as Meta releases it: `params.json`, and a file for each rank of tensor parallelism."""

import json

import torch

SIZES = {"dim": 32, "n_layers": 2, "n_heads": 4, "multiple_of": 16, "vocab_size": 24}
_ROW_PARALLEL = ("wo.weight", "w2.weight")  # cut along their inputs


def _hidden(sizes):
    hidden = int(2 * (4 * sizes["dim"]) / 3)
    hidden = int(sizes.get("ffn_dim_multiplier", 1) * hidden)
    return next(size for size in range(hidden, hidden + sizes["multiple_of"]) if size % sizes["multiple_of"] == 0)


def _whole_model(sizes):
    dim, hidden = sizes["dim"], _hidden(sizes)
    keys = dim // sizes["n_heads"] * sizes.get("n_kv_heads", sizes["n_heads"])
    layer = {
        "attention.wq": (dim, dim),
        "attention.wk": (keys, dim),
        "attention.wv": (keys, dim),
        "attention.wo": (dim, dim),
        "feed_forward.w1": (hidden, dim),
        "feed_forward.w2": (dim, hidden),
        "feed_forward.w3": (hidden, dim),
        "attention_norm": (dim,),
        "ffn_norm": (dim,),
    }
    shapes = {"tok_embeddings": (sizes["vocab_size"], dim), "norm": (dim,), "output": (sizes["vocab_size"], dim)}
    shapes |= {f"layers.{number}.{name}": shape for number in range(sizes["n_layers"]) for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(0)
    return {f"{name}.weight": torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def _piece(name, tensor, rank, world, sizes, generation):
    if tensor.ndim == 1:
        return tensor
    if name.endswith(_ROW_PARALLEL) or (name == "tok_embeddings.weight" and generation < 3):
        return tensor.chunk(world, 1)[rank].clone(memory_format=torch.contiguous_format)
    count = min(world, sizes.get("n_kv_heads", world)) if name.endswith(("wk.weight", "wv.weight")) else world
    return tensor.chunk(count)[rank * count // world].clone()


def write_meta(folder, world=2, generation=3, **sizes):
    """Gives the whole tensors, which are random bfloat16. `sizes` are entries of params.json.

    Before generation 3 the embedding is cut by columns, params.json has no vocabulary, and there is `rope.freqs`.
    """
    sizes = SIZES | sizes
    whole = _whole_model(sizes)
    if generation < 3:
        whole["rope.freqs"] = torch.linspace(1, 0, sizes["dim"] // sizes["n_heads"] // 2).bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(world):
        pieces = {name: _piece(name, tensor, rank, world, sizes, generation) for name, tensor in whole.items()}
        torch.save(pieces, folder / f"consolidated.{rank:02}.pth")
    params = sizes | {"norm_eps": 1e-5} | ({"vocab_size": -1} if generation < 3 else {})
    (folder / "params.json").write_text(json.dumps(params))
    return whole
