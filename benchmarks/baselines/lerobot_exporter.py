"""Writes arrays as a dataset with the lerobot package. Runs in an environment that has it: ARRAYS ROOT LENGTH WAY.

The way `defaults` passes no option. `streaming` encodes while frames are added, and drops none. Imports are not timed.
"""

import json
import pathlib
import sys
import time

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

OPTIONS = {"defaults": {}, "streaming": {"streaming_encoding": True, "encoder_drop_on_full": False}}


def main() -> None:
    folder, root, length, way = sys.argv[1:]
    arrays = {file.stem: np.load(file, mmap_mode="r") for file in sorted(pathlib.Path(folder).glob("*.npy"))}
    features = {}
    for name, values in arrays.items():
        features[name] = {"dtype": values.dtype.name, "shape": values.shape[1:], "names": None}
        if values.ndim == 4:
            features[name] |= {"dtype": "video", "names": ["height", "width", "channels"]}
    steps = len(arrays["action"])
    began = time.perf_counter()
    dataset = LeRobotDataset.create("local/benchmark", 30, features=features, root=root, **OPTIONS[way])
    for row in range(steps):
        frame = {name: np.asarray(values[row]) for name, values in arrays.items()}
        dataset.add_frame(frame | {"task": "pick up the block"})
        if (row + 1) % int(length) == 0:
            dataset.save_episode()
    dataset.finalize()
    print(json.dumps({"rate": steps / (time.perf_counter() - began)}))


if __name__ == "__main__":
    main()
