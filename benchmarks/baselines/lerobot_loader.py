"""The lerobot package's own loaders. Runs in an environment that has it: ROOT SECONDS BACKEND WORKERS [STREAMING].

STREAMING is a JSON object of arguments for the streaming dataset, which is then used in place of a global shuffle.
"""

import json
import sys
import time

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.streaming_dataset import StreamingLeRobotDataset


def main() -> None:
    root, seconds, backend, workers = sys.argv[1], float(sys.argv[2]), sys.argv[3], int(sys.argv[4])
    offsets = {"action": [step / 30 for step in range(16)]}
    common = {"delta_timestamps": offsets, "video_backend": backend, "return_uint8": True}
    if len(sys.argv) > 5:
        dataset = StreamingLeRobotDataset("local/benchmark", root, repeat=True, **common, **json.loads(sys.argv[5]))
        order = None
    else:
        dataset = LeRobotDataset("local/benchmark", root, **common)
        order = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**6)
    batches, together = iter(torch.utils.data.DataLoader(dataset, 32, sampler=order, num_workers=workers)), workers or 1
    for _ in range(2 * together):
        next(batches)
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds or count % together:
        next(batches)
        count += 1
    print(json.dumps({"rate": 32 * count / (time.perf_counter() - began)}))


if __name__ == "__main__":
    main()
