"""HDF5 files as ALOHA and robomimic lay them out. States and actions tell their episode and step."""

import json

import cv2
import h5py
import numpy as np

from tests.writers import pictures

CAMERA = "observations/images/cam_high"


def numbers(episode, count, width, dtype=np.float32):
    return (100 * episode + np.arange(count)[:, None] + np.arange(width) / 16).astype(dtype)


def frames(episode, count, size=(32, 48)):
    """Red and blue differ, so that a wrong channel order shows."""
    return (pictures.frames(episode, count, size) * [1, 0.7, 0.3]).astype(np.uint8)


def jpegs(episode, count, size=(32, 48)):
    return [cv2.imencode(".jpg", frame)[1].tobytes() for frame in frames(episode, count, size)]


def padded(files):
    width = max(map(len, files)) + 5
    return np.array([np.frombuffer(each.ljust(width, b"\0"), np.uint8) for each in files])


def write_aloha(root, lengths, compress=True, size=(32, 48)):
    root.mkdir(parents=True)
    for episode, count in enumerate(lengths):
        with h5py.File(root / f"episode_{episode}.hdf5", "w") as file:
            file.attrs.update(sim=not compress, compress=compress)
            file["action"], file["observations/qpos"] = numbers(episode, count, 14) + 1, numbers(episode, count, 14)
            rows = padded(jpegs(episode, count, size)) if compress else frames(episode, count, size)
            file.create_dataset(CAMERA, data=rows, chunks=(1, *rows.shape[1:]))
            if compress:
                file["compress_len"] = np.array([list(map(len, jpegs(episode, count, size)))], np.float32)
    return root


def write_demos(path, lengths, masks=None, state_width=5, instruction="lift the cube", **storage):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps({"env_name": "Lift", "env_kwargs": {"control_freq": 20}})
        data.attrs["problem_info"] = json.dumps({"language_instruction": instruction})
        for episode, count in enumerate(lengths):
            demo = data.create_group(f"demo_{episode}")
            demo.attrs.update(num_samples=count, model_file=f"<mujoco>{episode}</mujoco>")
            demo["actions"], demo["states"] = (numbers(episode, count, width, float) for width in (7, state_width))
            demo["dones"] = (np.arange(count) == count - 1).astype(int)
            demo["obs/robot0_eef_pos"] = numbers(episode, count, 3, float)
            demo.create_dataset(
                "obs/agentview_image", data=frames(episode, count), **storage or {"compression": "gzip"}
            )
        for name, episodes in (masks or {}).items():
            file[f"mask/{name}"] = np.array([f"demo_{episode}" for episode in episodes], "S")
    return path
