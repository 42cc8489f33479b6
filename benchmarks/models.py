"""The files that the benchmarks read. Each is made once, and kept in the data folder."""

import numpy as np
import torch


def language_model_shapes(layers=10, width=2048, hidden=4864):
    """Like a Llama's. The defaults make 2 GB of float32."""
    shapes = {"model.embed_tokens.weight": (16000, width)}
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        shapes |= {f"{prefix}.self_attn.{name}_proj.weight": (width, width) for name in "qkvo"}
        shapes |= {f"{prefix}.mlp.{name}_proj.weight": (hidden, width) for name in ("gate", "up")}
        shapes[f"{prefix}.mlp.down_proj.weight"] = (width, hidden)
        shapes |= {f"{prefix}.{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    return shapes


def language_model(*size):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) * 0.02 for name, shape in language_model_shapes(*size).items()
    }


def made(path, make):
    if not path.exists():
        draft = path.with_name(f"draft-{path.name}")
        make(draft)
        draft.rename(path)
    return path


def model_pt(folder):
    return made(folder / "model.pt", lambda path: torch.save(language_model(), path))


def column_major_pt(folder):
    return made(folder / "column-major.pt", lambda path: torch.save({"w": torch.randn(16384, 16384).T}, path))


def row_major_pt(folder):
    return made(folder / "row-major.pt", lambda path: torch.save({"w": torch.randn(16384, 16384)}, path))


def compressed_npz(folder):
    def make(path):
        np.savez_compressed(path, w=np.random.default_rng(0).standard_normal(67_000_000, np.float32))

    return made(folder / "compressed.npz", make)


def many_tensors_pt(folder, count):
    def make(path):
        torch.save({f"experts.{n}.weight": torch.randn(16, 64) for n in range(count)}, path)

    return made(folder / f"many-{count}.pt", make)
