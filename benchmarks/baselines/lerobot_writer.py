"""Records a dataset with the lerobot package. Runs in an environment that has it: ROOT [KEY_FRAME_EVERY COPIES].

The encoding is lerobot's default, but for the distance between key frames. Copies are joined without encoding again.
"""

import json
import pathlib
import sys
import tempfile

import numpy as np
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.aggregate import aggregate_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from photos import photo_frames

CAMERAS = ("observation.images.top", "observation.images.wrist")


def record(root: pathlib.Path, key_frame_every: int, length: int) -> None:
    video = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    numbers = {"dtype": "float32", "shape": (7,), "names": None}
    features = {name: dict(video) for name in CAMERAS} | {"observation.state": numbers, "action": numbers}
    dataset = LeRobotDataset.create(
        "local/benchmark",
        30,
        features=features,
        root=root,
        rgb_encoder=RGBEncoderConfig(g=key_frame_every),
        image_writer_threads=2,
    )
    rng = np.random.default_rng(0)
    for episode in range(6):
        for frames in zip(
            *(photo_frames(2 * episode + camera, length, (480, 640)) for camera in range(2)), strict=True
        ):
            values = {key: rng.normal(size=7).astype(np.float32) for key in ("observation.state", "action")}
            dataset.add_frame({**dict(zip(CAMERAS, frames, strict=True)), **values, "task": "pick up the block"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def main() -> None:
    root = pathlib.Path(sys.argv[1])
    if len(sys.argv) == 2:
        record(root, 2, 200)
    else:
        with tempfile.TemporaryDirectory() as folder:
            one, copies = pathlib.Path(folder, "one"), int(sys.argv[3])
            record(one, int(sys.argv[2]), 300)
            aggregate_datasets(["local/benchmark"] * copies, "local/benchmark", [one] * copies, root)
    print(json.dumps({}))


if __name__ == "__main__":
    main()
