"""The lerobot package's own loader. Runs in an environment that has it: ROOT SECONDS BACKEND WORKERS."""

import json
import sys
import time

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def main() -> None:
    root, seconds, backend, workers = sys.argv[1], float(sys.argv[2]), sys.argv[3], int(sys.argv[4])
    offsets = {"action": [step / 30 for step in range(16)]}
    dataset = LeRobotDataset(
        "local/benchmark", root, delta_timestamps=offsets, video_backend=backend, return_uint8=True
    )
    order = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**6)
    batches = iter(torch.utils.data.DataLoader(dataset, 32, sampler=order, num_workers=workers))
    for _ in range(2 * workers):
        next(batches)
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds or count % workers:
        next(batches)
        count += 1
    print(json.dumps({"rate": 32 * count / (time.perf_counter() - began)}))


if __name__ == "__main__":
    main()
