"""The demo's policy: two layers, trained with Adam."""

from typing import Any

import jax
import jax.numpy as jnp

_HIDDEN = 128


def _features(inputs: list[jax.Array]) -> jax.Array:
    flat = [(x / 64 - 3 if x.dtype == jnp.uint8 else jnp.arcsinh(x * 1.0)).reshape(len(x), -1) for x in inputs]
    return jnp.concatenate([x / x.shape[1] ** 0.5 for x in flat], axis=1)


def start(inputs: list[jax.Array], targets: jax.Array) -> dict[str, Any]:
    """The training state. Inputs are centred, and targets scaled, by this one batch."""
    features = _features(inputs)
    flat = targets.reshape(len(targets), -1) * 1.0
    weights = {
        "first": jax.random.normal(jax.random.key(0), (features.shape[1], _HIDDEN)),
        "bias": jnp.zeros(_HIDDEN),
        "second": jnp.zeros((_HIDDEN, flat.shape[1])),
    }
    zeros = jax.tree.map(jnp.zeros_like, weights)
    scales = {"centre": features.mean(0), "mean": flat.mean(0), "std": flat.std() + 1e-6}
    return {"weights": weights, "m": zeros, "v": zeros, "scales": scales}


@jax.jit
def train_step(state: dict[str, Any], inputs: list[jax.Array], targets: jax.Array) -> tuple[dict[str, Any], jax.Array]:
    scales = state["scales"]

    def loss_of(weights: dict[str, jax.Array]) -> jax.Array:
        hidden = jax.nn.gelu((_features(inputs) - scales["centre"]) @ weights["first"] + weights["bias"])
        wanted = (targets.reshape(len(targets), -1) - scales["mean"]) / scales["std"]
        return jnp.mean((hidden @ weights["second"] - wanted) ** 2)

    loss, gradient = jax.value_and_grad(loss_of)(state["weights"])
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["m"], gradient)
    v = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, state["v"], gradient)
    weights = jax.tree.map(lambda w, m, v: w - 3e-3 * m / (jnp.sqrt(v) + 1e-8), state["weights"], m, v)
    return {"weights": weights, "m": m, "v": v, "scales": scales}, loss
