"""Records a dataset with the lerobot package and its default encoding. Runs in an environment that has it: ROOT."""

import json
import pathlib
import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from photos import photo_frames

CAMERAS = ("observation.images.top", "observation.images.wrist")


def main() -> None:
    video = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    numbers = {"dtype": "float32", "shape": (7,), "names": None}
    features = {name: dict(video) for name in CAMERAS} | {"observation.state": numbers, "action": numbers}
    dataset = LeRobotDataset.create("local/benchmark", 30, features=features, root=sys.argv[1], image_writer_threads=2)
    rng = np.random.default_rng(0)
    for episode in range(6):
        for frames in zip(*(photo_frames(2 * episode + camera, 200, (480, 640)) for camera in range(2)), strict=True):
            values = {key: rng.normal(size=7).astype(np.float32) for key in ("observation.state", "action")}
            dataset.add_frame({**dict(zip(CAMERAS, frames, strict=True)), **values, "task": "pick up the block"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    print(json.dumps({"frames": len(dataset)}))


if __name__ == "__main__":
    main()
