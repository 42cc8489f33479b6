"""Each merge method against its formula, and the promises of reproducibility and memory."""

import merges
import numpy as np
import pytest
from merges import assert_near, merge, tuned
from safetensors.numpy import load_file, save_file

import tensorsmith as ts
from tensorsmith import _native

# The first is too large for its threshold to be found by selection.
SHAPES = {"large": (90, 100), "matrix": (7, 9), "cube": (2, 3, 5), "vector": (33,)}
FILES = ["1.safetensors", "2.safetensors", "3.safetensors"]
BASE = "0.safetensors"
WEIGHTS, DENSITIES = [0.5, 0.3, -0.1], [0.2, 0.55, 0.9]
THINNED = {"base": BASE, "weights": WEIGHTS, "density": DENSITIES}

# By method: how many models, the keywords, and the formula.
FLAGS = {
    "linear": (3, {"weights": WEIGHTS}, lambda b, x: merges.linear(x, WEIGHTS)),
    "slerp": (1, {"base": BASE, "weights": 0.3}, lambda b, x: merges.slerp(b, x[0], 0.3)),
    "nuslerp": (2, {"base": BASE, "weights": "1,3"}, lambda b, x: merges.nuslerp(b, x, [1, 3])),
    "task_arithmetic": (3, {"base": BASE}, lambda b, x: merges.task_vectors(b, x, [1, 1, 1])),
    "ties": (3, THINNED, lambda b, x: merges.ties(b, x, WEIGHTS, DENSITIES)),
    "breadcrumbs": (3, THINNED, lambda b, x: merges.ties(b, x, WEIGHTS, DENSITIES, 0.01, votes=False, normalize=False)),
    "breadcrumbs_ties": (3, THINNED, lambda b, x: merges.ties(b, x, WEIGHTS, DENSITIES, 0.01, normalize=False)),
    "model_stock": (3, {"base": BASE}, merges.model_stock),
    "passthrough": (1, {}, lambda b, x: x[0]),
}
# The method, how many models, the parameters, and the formula.
RECIPES = [
    ("linear", 2, {"weight": 0.7, "normalize": False}, lambda b, x: merges.linear([*x, b], [0.7] * 3, False)),
    ("slerp", 1, {"t": 1.5}, lambda b, x: merges.slerp(b, x[0], 1.5)),
    ("nuslerp", 2, {"weight": 2}, lambda b, x: merges.nuslerp(b, x, [2, 2])),
    (
        "task_arithmetic",
        3,
        {"weight": 2, "normalize": True, "lambda": 0.5},
        lambda b, x: merges.task_vectors(b, x, [2] * 3, normalize=True, scale=0.5),
    ),
    (
        "ties",
        3,
        {"weight": 0.5, "density": 0.4, "normalize": False, "rescale": True, "int8_mask": True},
        lambda b, x: merges.ties(b, x, [0.5] * 3, [0.4] * 3, normalize=False, rescale=True),
    ),
    ("ties", 2, {"weight": 1, "density": 0}, lambda b, x: b),
    (
        "breadcrumbs",
        2,
        {"weight": 1, "density": 0.9, "gamma": 0.2},
        lambda b, x: merges.ties(b, x, [1, 1], [0.9] * 2, 0.2, votes=False, normalize=False),
    ),
    ("dare_ties", 3, {"weight": 0.4}, lambda b, x: merges.task_vectors(b, x, [0.4] * 3, votes=True)),
    ("model_stock", 3, {"filter_wise": True}, lambda b, x: merges.model_stock(b, x, by_row=True)),
    ("passthrough", 1, {"scale": -2}, lambda b, x: -2 * x[0]),
]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write([tuned(SHAPES, seed) for seed in range(4)])


def write(models):
    for number, tensors in enumerate(models):
        save_file(tensors, f"{number}.safetensors")
    return models


def merged(*sources, **options):
    assert not merge(*sources, destination="out.safetensors", force=True, **options).warnings
    return load_file("out.safetensors")


def by_formula(formula, models, count):
    return {name: formula(base, [model[name] for model in models[1:][:count]]) for name, base in models[0].items()}


@pytest.mark.parametrize("is_in_chunks", [False, True])
@pytest.mark.parametrize("method", FLAGS)
def test_a_method_follows_its_formula(models, method, is_in_chunks, request):
    if is_in_chunks:
        request.getfixturevalue("tiny_chunks")
    count, options, formula = FLAGS[method]
    assert_near(merged(FILES[:count], method=method, threads=1, **options), by_formula(formula, models, count))


@pytest.mark.parametrize(("method", "count", "parameters", "formula"), RECIPES, ids=[each[0] for each in RECIPES])
def test_a_recipe_s_parameters_reach_the_formula(models, method, count, parameters, formula):
    listed = [{"model": file} for file in FILES[:count]]
    recipe = {"merge_method": method, "base_model": BASE, "models": listed, "parameters": parameters}
    assert_near(merged(recipe=recipe), by_formula(formula, models, count))


@pytest.mark.parametrize(("weights", "t"), [(None, 0.5), (0.2, 0.2), ("3,1", 0.25), (0, 0), (1, 1)])
def test_slerp_starts_from_the_first_model_if_there_is_no_base(models, weights, t):
    expected = by_formula(lambda b, x: merges.slerp(*x, t), models, 2)
    assert_near(merged(FILES[:2], method="slerp", weights=weights), expected)


def test_nuslerp_needs_no_base(models):
    assert_near(merged(FILES[:2], method="nuslerp"), by_formula(lambda b, x: merges.nuslerp(0, x, [1, 1]), models, 2))


@pytest.mark.parametrize("method", [*FLAGS, "dare_linear", "dare_ties"])
def test_what_no_model_has_changed_stays_as_it_is(method):
    frozen = {"zeros": np.zeros((3, 4), np.float32), "scalar": np.array(1.5, np.float32)}
    frozen |= {"empty": np.zeros((0, 2), np.float32), **tuned({"weight": (100, 90)}, 0)}
    write([frozen] * 4)
    count, options, _ = FLAGS.get(method, FLAGS["ties"])
    assert_near(merged(FILES[:count], method=method, **options), frozen)


def test_of_equal_magnitudes_exactly_the_density_is_kept(tiny_chunks):
    delta = np.random.default_rng(0).integers(-3, 4, (90, 100)).astype(np.float32)
    write([{"w": np.zeros_like(delta)}, {"w": delta}])
    result = merged(FILES[:1], method="ties", base=BASE, density=0.4)
    np.testing.assert_array_equal(result["w"], delta * merges.largest(delta, 0.4))


@pytest.mark.parametrize("method", ["slerp", "ties", "dare_ties", "model_stock"])
@pytest.mark.parametrize("name", ["large", "vector"])
def test_a_nan_that_would_spread_is_an_error(models, method, name, tmp_path):
    models[1][name].flat[5] = np.nan
    write(models)
    count, options, _ = FLAGS.get(method, FLAGS["ties"])
    with pytest.raises(ts.TensorsmithError, match=f"'{name}' holds NaN"):
        merged(FILES[:count], method=method, **options)
    assert not (tmp_path / "out.safetensors").exists()


# DARE


def masks(count=1, names=("w",), size=20_000, density=0.3, **options):
    """Those of each model, by name. Model n differs from the base by 2**n everywhere, so the sum tells them apart."""
    write([dict.fromkeys(names, np.full(size, value, np.float32)) for value in (0, 1, 2, 4)])
    listed = [{"model": file} for file in FILES[:count]]
    parameters = {"weight": 1, "density": density, "rescale": False}
    recipe = {"merge_method": "dare_linear", "base_model": BASE, "models": listed, "parameters": parameters}
    sums = merged(recipe=recipe | options.pop("keys", {}), **options)
    return {name: [(total.astype(int) >> n & 1) == 1 for n in range(count)] for name, total in sums.items()}


def test_dare_s_masks_have_the_density_and_are_independent():
    found = masks(2, ("w", "v"))
    everyone = [*found["w"], *found["v"], *masks(seed=1)["w"]]
    overlaps = np.array(everyone, float) @ np.array(everyone, float).T / 20_000
    np.testing.assert_allclose(overlaps, np.where(np.eye(5), 0.3, 0.09), atol=0.015)


def test_a_mask_depends_on_the_seed_name_and_position_alone(request):
    (mask,) = masks(seed=7)["w"]
    assert (masks(3, ("other", "w"), seed=7, threads=3)["w"][0] == mask).all()
    assert (masks(keys={"random_seed": 7})["w"][0] == mask).all()
    request.getfixturevalue("tiny_chunks")
    assert (masks(size=(30, 50), seed=7)["w"][0].ravel() == mask[:1500]).all()


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties"])
def test_dare_follows_its_formula_for_its_masks(method):
    drawn = masks(3, size=9000)["w"]
    base, *others = (each["w"] for each in write([tuned({"w": (9000,)}, seed) for seed in range(4)]))
    expected = merges.task_vectors(base, others, WEIGHTS, drawn, votes=method == "dare_ties", rescale=True)
    assert_near(merged(FILES, method=method, base=BASE, weights=WEIGHTS, density=0.3), {"w": expected})


# Promises


@pytest.mark.parametrize("method", ["linear", "slerp", "breadcrumbs_ties", "dare_ties", "model_stock"])
def test_the_bytes_are_the_same_for_any_threads_and_instruction_set(method, instruction_set):
    write([tuned({"several chunks": (701, 1001), "vector": (33,)}, seed) for seed in range(4)])
    count, options, _ = FLAGS.get(method, FLAGS["ties"])
    ours = merged(FILES[:count], method=method, threads=5, **options)
    _native.use_instruction_set(_native.instruction_sets()[0])
    for name, values in merged(FILES[:count], method=method, threads=1, **options).items():
        assert values.tobytes() == ours[name].tobytes()


def test_ties_of_eight_models_takes_little_memory(peak_mebibytes):
    values = np.random.default_rng(0).standard_normal(2**24 + 9, np.float32).astype(np.float16)
    write([{"w": values[number:][: 2**24].reshape(4096, 4096)} for number in range(9)])
    sources = [f"{number}.safetensors" for number in range(1, 9)]
    command = ["merge", *sources, "out/", "--method", "ties", "--base", BASE, "--density", "0.5", "--force"]
    assert peak_mebibytes(*command) < 150
    assert peak_mebibytes(*command, "--threads", "16") < 150
