"""The run that the manual's page on `track` shows."""

import numpy as np

import tensorsmith as ts


def write_diverged_run(folder, layers=8):
    """`start/`, and `run/` with a jump at step 1500 and NaN at 3000."""
    rng = np.random.default_rng(0)
    names = [f"layers.{layer}.{kind}.weight" for layer in range(layers) for kind in ("attn", "mlp")]
    state = {name: rng.normal(0, 0.02, (32, 64)).astype("f4") for name in ("embed.weight", *names)}
    ts.save(state, f"{folder}/start/")
    for step in range(250, 3001, 250):
        for number, array in enumerate(state.values()):
            array += rng.normal(0, 1e-4 * (1 + number % 5) * (1.1 - step / 3000), array.shape)
        if step == 1500:
            state["layers.5.mlp.weight"][17] *= 9
        if step == 3000:
            state["layers.5.mlp.weight"][17, 40:] = np.nan
        ts.save(state, f"{folder}/run/checkpoint-{step}/")
