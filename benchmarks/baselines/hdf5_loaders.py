"""Times the loaders of ACT and robomimic: ROOT SECONDS WORKERS KIND CHECKOUT. It runs where PyTorch is installed.

KIND is `act`, `act-plus-plus`, or robomimic's cache mode. CHECKOUT is the folder of that project's source.
"""

import json
import pathlib
import sys
import time

import h5py
import torch

root, seconds, workers, kind = pathlib.Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
sys.path.insert(0, sys.argv[5])


def aloha() -> tuple[torch.utils.data.Dataset, int]:
    import utils

    files = sorted(map(str, root.glob("*.hdf5")))
    with h5py.File(files[0]) as file:
        cameras = list(file["observations/images"])
    if kind == "act":
        stats = utils.get_norm_stats(str(root), len(files))
        return utils.EpisodicDataset(range(len(files)), str(root), cameras, stats), len(files)
    stats, lengths = utils.get_norm_stats(files)
    return utils.EpisodicDataset(files, cameras, stats, range(len(files)), lengths, 100, "ACT"), sum(lengths)


def demos() -> tuple[torch.utils.data.Dataset, int]:
    from robomimic.utils import dataset, obs_utils

    with h5py.File(root) as file:
        keys = list(file["data/demo_0/obs"])
    kinds = {"rgb": [key for key in keys if "image" in key], "low_dim": [key for key in keys if "image" not in key]}
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": kinds})
    options = {"seq_length": 10, "hdf5_cache_mode": kind, "load_next_obs": False}
    samples = dataset.SequenceDataset(str(root), keys, ["actions"], ["actions"], {"actions": {}}, **options)
    return samples, len(samples)


samples, count = aloha() if kind.startswith("act") else demos()
size, together = (8 if kind.startswith("act") else 100 if kind == "all" else 16), max(workers, 1)
order = torch.randint(count, (10**7,)).tolist()
batches = iter(torch.utils.data.DataLoader(samples, size, sampler=order, num_workers=workers))
for _ in range(4 * together):
    next(batches)
began, done = time.perf_counter(), 0
while time.perf_counter() - began < seconds or done % together:
    next(batches)
    done += 1
print(json.dumps({"rate": size * done / (time.perf_counter() - began)}))
