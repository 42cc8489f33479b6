"""The merge methods in plain NumPy, from their formulas, and small models to merge."""

import json
import warnings
from itertools import combinations

import numpy as np
from safetensors.numpy import load_file, save_file

import tensorsmith as ts

LAYERS = 5


def llama_like(seed, layers=LAYERS, vocabulary=6):
    """Seed 0 is the base, and the others are near it, as fine-tuned models are."""
    shapes = {"model.embed_tokens.weight": (vocabulary, 8)}
    for number in range(layers):
        shapes |= {f"model.layers.{number}.self_attn.weight": (8, 8), f"model.layers.{number}.mlp.weight": (12, 8)}
    shapes |= {"model.norm.weight": (8,), "lm_head.weight": (vocabulary, 8)}
    return tuned(shapes, seed)


def tuned(shapes, seed):
    base, shared, own = (np.random.default_rng(each) for each in (0, 1000, seed))

    def values(shape):
        change = 0.1 * shared.standard_normal(shape) + 0.2 * own.standard_normal(shape)
        return np.asarray(base.standard_normal(shape) + (change if seed else 0), np.float32)

    return {name: values(shape) for name, shape in shapes.items()}


def write_folder(folder, tensors, tokens=None, added=(), **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": LAYERS, "dtype": "float32"} | config))
    if tokens is not None:
        vocabulary = {token: id for id, token in enumerate(tokens)}
        entries = [{"id": id, "content": token} for id, token in enumerate(added, len(tokens))]
        content = {"added_tokens": entries, "model": {"vocab": vocabulary, "merges": [["a", "]"]]}}
        (folder / "tokenizer.json").write_text(json.dumps(content))
    return tensors


def read_folder(folder):
    return {name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()}


def merge(*arguments, **options):
    """Also checks that the result lists just the warnings that were given."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = ts.merge(*arguments, **options)
    assert result.warnings == tuple(str(each.message) for each in caught if each.category is UserWarning)
    return result


def stacking(*slices, **keys):
    """A passthrough recipe. Each slice is a model, its first layer, and the one after its last."""
    sources = [{"sources": [{"model": model, "layer_range": [start, stop]}]} for model, start, stop in slices]
    return {"merge_method": "passthrough", "slices": sources} | keys


def assert_near(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, values in expected.items():
        assert actual[name].shape == np.shape(values), name
        np.testing.assert_allclose(actual[name], values, rtol=2e-5, atol=2e-6, err_msg=name)


# The formulas, for one tensor


def linear(models, weights, normalize=True):
    total = sum(weight * model.astype(np.float64) for model, weight in zip(models, weights, strict=True))
    return total / sum(weights) if normalize else total


def cosine(first, second, axis=None):
    first, second = first.astype(np.float64), second.astype(np.float64)
    product, *squares = (
        (x * y).sum(axis, keepdims=True) for x, y in [(first, second), (first, first), (second, second)]
    )
    return product / np.sqrt(squares[0] * squares[1])


def slerp(start, end, t, straight_above=0.9995):
    cos = cosine(start, end).item()
    if abs(cos) > straight_above:
        return linear([start, end], [1 - t, t])
    angle = np.arccos(cos)
    return linear([start, end], np.sin([(1 - t) * angle, t * angle]) / np.sin(angle), normalize=False)


def nuslerp(base, models, weights):
    return base + slerp(models[0] - base, models[1] - base, weights[1] / sum(weights), straight_above=1 - 1e-7)


def model_stock(base, models, by_row=False):
    deltas = [model - base for model in models]
    cos = np.mean([cosine(*pair, axis=-1 if by_row else None) for pair in combinations(deltas, 2)], axis=0)
    return base + len(models) * cos / (1 + (len(models) - 1) * cos) * np.mean(deltas, axis=0)


def largest(delta, density, gamma=0):
    """A mask. Of equal magnitudes, the earlier are chosen."""
    kept = int(density * delta.size)
    skipped = min(int(gamma * delta.size), delta.size - kept)
    mask = np.zeros(delta.size, bool)
    mask[np.argsort(-abs(delta), axis=None, kind="stable")[skipped : skipped + kept]] = True
    return mask.reshape(delta.shape)


def task_vectors(base, models, weights, masks=None, *, votes=False, normalize=False, rescale=False, scale=1):
    """`scale` is lambda."""
    deltas = [(model - base).astype(np.float64) for model in models]
    thinned = [delta * mask for delta, mask in zip(deltas, masks, strict=True)] if masks else deltas
    if rescale:
        pairs = zip(deltas, thinned, strict=True)
        thinned = [kept * abs(delta).sum() / (abs(kept).sum() or 1) for delta, kept in pairs]
    weights = np.reshape(weights, (-1,) + (1,) * np.ndim(base))
    terms = weights * np.array(thinned)
    counts = np.sign(terms) == np.where(terms.sum(0) < 0, -1, 1) if votes else np.ones_like(terms)
    divisor = (weights * counts).sum(0) if normalize else np.ones(())
    return base + scale * (terms * counts).sum(0) / np.where(divisor == 0, 1, divisor)


def ties(base, models, weights, densities, gamma=0, **options):
    masks = [largest(model - base, density, gamma) for model, density in zip(models, densities, strict=True)]
    return task_vectors(base, models, weights, masks, **{"votes": True, "normalize": True} | options)
