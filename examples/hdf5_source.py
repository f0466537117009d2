"""A format of your own: HDF5 files as an `EpisodeSource`.

`gr.open_source` reads this layout, robomimic's, by itself. Start from this file for a layout that it does not read.

python examples/hdf5_source.py lift_low_dim.hdf5
"""

import os
import sys
from typing import Any

import h5py
import numpy as np

import grain_robot as gr


class RobomimicSource(gr.sources.EpisodeSource):
    """It keeps no file open, so it pickles for worker processes and is safe on any thread."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        fields = {}

        def describe(name: str, node: Any) -> None:
            if isinstance(node, h5py.Dataset):
                is_image = node.ndim == 4 and node.dtype == np.uint8
                fields[name] = gr.sources.Field(node.shape[1:], node.dtype, "image" if is_image else "array")

        with h5py.File(self.path, "r") as file:
            # By number: h5py lists demo_10 before demo_2.
            self.demos = sorted(file["data"], key=lambda name: int(name.rpartition("_")[2]))
            lengths = [len(file["data"][demo]["actions"]) for demo in self.demos]
            file["data"][self.demos[0]].visititems(describe)
            self.masks = {name: set(demos.asstr()[:]) for name, demos in file.get("mask", {}).items()}
        super().__init__(fields, lengths, name=self.path)

    def read(self, field: str, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), *self.fields[field].shape), self.fields[field].dtype)
        with h5py.File(self.path, "r") as file:
            for episode, where, steps in self.by_episode(rows):
                distinct, inverse = np.unique(steps, return_inverse=True)  # h5py wants them ascending, once each.
                out[where] = file["data"][self.demos[episode]][field][distinct][inverse]
        return out

    def episode_metadata(self, episode: int) -> dict[str, Any]:
        demo = self.demos[episode]
        return {"name": demo, **{f"mask/{name}": demo in demos for name, demos in self.masks.items()}}


if __name__ == "__main__":
    source = RobomimicSource(sys.argv[1])
    batch = gr.make_loader(gr.configs.chunks(source, {"actions": range(8)})).batch(0)
    print(source, "gives actions of", batch["actions"].shape)
