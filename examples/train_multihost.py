"""Trains a small policy on a mixture, with checkpoints that resume exactly on any number of processes.

The same file runs on one CPU, several local processes, GPUs or a TPU pod; docs/multi-host.md says how to launch each.
"""

import argparse
import hashlib
import json
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import grain_robot as gr

HORIZON, WIDTH, SIZE = 4, 8, (8, 8)


class ToyRobot(gr.sources.EpisodeSource):
    """Stands in for a dataset, so that the example needs no download. The action follows the state and the picture."""

    def __init__(self, joints: int, episodes: int) -> None:
        vector = gr.sources.Field((joints,), np.float32)
        fields = {"state": vector, "action": vector, "image": gr.sources.Field((12, 16, 3), np.uint8, "image")}
        super().__init__(fields, [20 + episode % 7 for episode in range(episodes)], name=f"toy robot, {joints} joints")
        self.joints = joints

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        state, light = np.sin(0.1 * rows[:, None] * np.arange(1, self.joints + 1)), rows // 40 * 37 % 256
        if field == "image":
            return np.broadcast_to(light[:, None, None, None], (len(rows), 12, 16, 3)).astype(np.uint8)
        return state if field == "state" else light[:, None] / 255 - state


def data_config() -> Any:
    """Put your datasets' paths in the place of the toy robots."""
    members = []
    for source in (ToyRobot(joints=7, episodes=40), ToyRobot(joints=3, episodes=15)):
        member = gr.configs.chunks(source, {"image": 0, "state": 0, "action": range(HORIZON)}, image_size=SIZE)
        member.transforms = (gr.transforms.PadDimensions("state", WIDTH), gr.transforms.PadDimensions("action", WIDTH))
        members.append(member)
    config = gr.configs.mix(members, weights=[0.7, 0.3])
    config.batch_size = 32
    config.transforms = (gr.transforms.ColorJitter("image"),)
    return config


def init() -> dict[str, jax.Array]:
    inputs = WIDTH + SIZE[0] * SIZE[1] * 3
    first = jax.random.normal(jax.random.key(0), (inputs, 64)) / 4
    return {"first": first, "second": jnp.zeros((64, HORIZON * WIDTH))}


@jax.jit
def train_step(weights: dict[str, jax.Array], batch: dict[str, Any]) -> tuple[dict[str, jax.Array], jax.Array]:
    def loss_of(weights: dict[str, jax.Array]) -> jax.Array:
        pixels = batch["image"].reshape(len(batch["image"]), -1) / 2048
        hidden = jnp.tanh(jnp.concatenate([batch["state"], pixels], axis=1) @ weights["first"])
        errors = ((hidden @ weights["second"]).reshape(-1, HORIZON, WIDTH) - batch["action"]) ** 2
        real = batch["masks"]["action"][:, :, None] & batch["dimension_masks"]["action"][:, None, :]
        return (errors * real).sum() / real.sum()

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    return jax.tree.map(lambda weight, slope: weight - 0.2 * slope, weights, gradient), loss


def digest(batch: dict[str, Any]) -> str:
    """Of the global batch, to compare runs with. Gathering it is slow, and training does not need it."""
    leaves = jax.tree.leaves(multihost_utils.process_allgather(batch, tiled=True))
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()[:16]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", required=True, help="a folder or URL that all processes share")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--digests", action="store_true", help="print a digest of every global batch")
    parser.add_argument("--cpu-devices", type=int, help="use this many CPU devices in each process")
    parser.add_argument("--cluster", action="store_true", help="let JAX find the others: TPU pods, Slurm, Open MPI")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="process 0's address, for launching by hand")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if args.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.cluster:
        jax.distributed.initialize()
    elif args.coordinator:
        by_hand = {"coordinator_bind_address": args.coordinator, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id, **by_hand)

    mesh = Mesh(np.array(jax.devices()), ("data",))
    weights = jax.jit(init, out_shardings=NamedSharding(mesh, PartitionSpec()))()
    it = iter(gr.make_loader(data_config(), NamedSharding(mesh, PartitionSpec("data"))))
    folder = args.checkpoints if "://" in args.checkpoints else pathlib.Path(args.checkpoints).resolve()
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(max_to_keep=3)) as manager, it:
        start = manager.latest_step() or 0  # A checkpoint is named for the number of steps taken.
        if start:
            shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, weights)
            items = ocp.args.Composite(model=ocp.args.StandardRestore(shapes), data=gr.checkpoint.restore_args(it))
            weights = manager.restore(start, args=items).model
        for step in range(start, args.steps):
            batch = next(it)
            weights, loss = train_step(weights, batch)
            if args.digests or step % 20 == 0:
                line = {"step": step, "loss": float(loss), **it.metrics()}
                line |= {"batch": digest(batch)} if args.digests else {}
                if jax.process_index() == 0:
                    print(json.dumps(line), flush=True)
            if (step + 1) % args.save_every == 0:
                items = ocp.args.Composite(model=ocp.args.StandardSave(weights), data=gr.checkpoint.save_args(it))
                manager.save(step + 1, args=items)


if __name__ == "__main__":
    main()
