"""Trains a small action-chunking image policy on a Push-T replay buffer, and plots its predictions.

python examples/train_pusht.py pusht_cchi_v7_replay.zarr --plot chunks.png
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import grain_robot as gr

HORIZON, SIZE = 8, (48, 48)
Weights = dict[str, jax.Array]


def data_config(path: str, part: str) -> Any:
    config = gr.configs.chunks(path, {"img": 0, "state": [-1, 0], "action": range(HORIZON)}, image_size=SIZE)
    config.filters = (gr.transforms.Split(part, val_fraction=0.1),)
    config.batch_size = 64
    return config


def init() -> Weights:
    shapes = {
        "conv1": (4, 4, 3, 16),
        "conv2": (3, 3, 16, 32),
        "see": (32 * 16, 64),
        "mix": (68, 256),
        "out": (256, 2 * HORIZON),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return {
        name: jax.random.normal(key, shape) / np.prod(shape[:-1]) ** 0.5 * (name != "out")
        for (name, shape), key in zip(shapes.items(), keys, strict=True)
    }


@jax.jit
def predict(weights: Weights, batch: dict[str, Any]) -> jax.Array:
    """From the picture and the pusher's last two positions. The block's pose is in the state too, but is not used."""
    x = (255 - batch["img"]) / 64
    for name, stride in (("conv1", 4), ("conv2", 3)):
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.nn.gelu(
            jax.lax.conv_general_dilated(x, weights[name], (stride, stride), "VALID", dimension_numbers=layout)
        )
    before, now = batch["state"][:, 0, :2], batch["state"][:, 1, :2]
    features = jnp.concatenate([x.reshape(len(x), -1) @ weights["see"], now, 10 * (now - before)], axis=1)
    return now[:, None] + (jax.nn.gelu(features @ weights["mix"]) @ weights["out"]).reshape(-1, HORIZON, 2)


@jax.jit
def train_step(weights: Weights, moments: Any, batch: dict[str, Any], rate: float) -> tuple[Weights, Any, jax.Array]:
    def loss_of(weights: Weights) -> jax.Array:
        return jnp.mean((predict(weights, batch) - batch["action"]) ** 2, where=batch["masks"]["action"][..., None])

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], gradient)
    v = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, moments[1], gradient)
    return jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), weights, m, v), (m, v), loss


def plot(file: str, pictures: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> None:
    figure = Figure(figsize=(12, 6), layout="constrained")
    for axes, picture, real, guess in zip(figure.subplots(2, 4).flat, pictures, true, predicted, strict=False):
        axes.imshow(picture, extent=(0, 512, 512, 0))  # Push-T's actions are positions on a table of this size.
        axes.plot(*real.T, ".-", color="black", label="true")
        axes.plot(*guess.T, ".-", color="crimson", label="predicted")
        axes.set_axis_off()
    figure.axes[0].legend()
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", default="pusht_chunks.png")
    args = parser.parse_args()

    train, val = data_config(args.path, "train"), data_config(args.path, "val")
    stats = gr.compute_stats(train, ["state", "action"])
    train.transforms = val.transforms = (gr.transforms.Normalize(stats),)
    val.num_epochs = 1

    weights = init()
    moments = (jax.tree.map(jnp.zeros_like, weights),) * 2
    for step, batch in zip(range(args.steps), gr.make_loader(train), strict=False):
        weights, moments, loss = train_step(weights, moments, batch, 1e-3 * (1 - step / args.steps))
        if step % 200 == 0:
            print(f"step {step}: loss {loss:.4f}")

    unnormalize, errors = gr.transforms.Unnormalize(stats), []
    for batch in gr.make_loader(val):
        raw, predicted = (
            unnormalize.map(batch),
            unnormalize.map({"action": np.asarray(predict(weights, batch))})["action"],
        )
        guesses = {
            "the policy": predicted,
            "staying still": raw["state"][:, 1:, :2],
            "the mean action": stats["action"].mean,
        }
        counted = batch["masks"]["action"] & batch["valid"][:, None]
        errors.append([np.linalg.norm(guess - raw["action"], axis=-1)[counted] for guess in guesses.values()])
        if len(errors) == 1:
            plot(args.plot, batch["img"], raw["action"], predicted)
    for name, distances in zip(guesses, np.concatenate(errors, axis=1), strict=True):
        print(f"validation error of {name}: {distances.mean():.2f}")


if __name__ == "__main__":
    main()
