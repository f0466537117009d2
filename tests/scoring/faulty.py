"""Episodes of a robot with everything that looks like a fault and is none, and ways to plant real ones."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import grain_robot as gr
from grain_robot.codecs import images
from grain_robot.sample_data.rlds import write_rlds
from tests.writers import pictures, replay_buffer

FROZEN, JUMP, LATE, IDLE, COPY = 1, 3, 4, 6, 8
SIZE = 32


def wrapped(angles):
    return (angles + np.pi) % (2 * np.pi) - np.pi


def episode(seed, kind="target", steps=60, lag=1, rests=(), has_pictures=True):
    """Three joints, an angle that wraps, a joint that only shows noise, and a gripper that snaps in some episodes."""
    rng = np.random.default_rng(seed)
    speeds = np.stack([np.convolve(rng.normal(size=steps + 8), np.hanning(9), "valid") for _ in range(4)], 1) / 60
    speeds[:, 3] += 0.1
    speeds[list(rests)] = 0
    targets = np.cumsum(speeds, axis=0) + rng.uniform(-1, 1, 4) * [1, 1, 1, 3]
    gripper = (np.arange(steps) > rng.integers(5, 15)) * float(seed % 3 == 0) + rng.normal(0, 1e-3, steps)
    unused = rng.normal(0, 1e-4, steps)
    action = {"target": targets, "delta": speeds, "velocity": 15 * speeds}[kind].copy()
    reached = np.column_stack([targets, unused, gripper])[np.maximum(np.arange(steps) - lag, 0)]
    state = reached + rng.normal(0, 5e-4, reached.shape)
    state[:, 3] = wrapped(state[:, 3])
    action[:, 3] = wrapped(action[:, 3])
    found = {"action": np.column_stack([action, unused, gripper]).astype("f4"), "state": state.astype("f4")}
    if has_pictures:
        across, down = np.meshgrid(*[np.linspace(0, 6, SIZE)] * 2)
        waves = (
            np.sin(across[..., None] + 3 * reached[:, None, None, :3])
            * np.cos(down + reached[:, None, None, 3])[..., None]
        )
        found["front"] = noisy(128 + 100 * waves, rng)
        found["absent"] = np.zeros_like(found["front"])
    return found


def noisy(frames, rng):
    return (frames + rng.normal(0, 2, frames.shape)).clip(0, 255).astype(np.uint8)


def with_faults(kind="target", seed=0, **options):
    episodes = [episode(100 * seed + number, kind, 50 + 3 * number, **options) for number in range(10)]
    if "front" in episodes[FROZEN]:
        frames = episodes[FROZEN]["front"]
        frames[25:] = noisy(np.broadcast_to(frames[25], frames[25:].shape), np.random.default_rng(0))
    episodes[JUMP]["action"][30, 1] += 30 * np.abs(np.diff(episodes[JUMP]["action"][:, 1])).mean()
    episodes[LATE] = episode(100 * seed + LATE, kind, lag=6, **options)
    episodes[IDLE] = episode(100 * seed + IDLE, kind, rests=range(15, 57), **options)
    episodes[COPY] = episodes[2]
    return episodes


class InMemory(gr.sources.EpisodeSource):
    def __init__(self, episodes):
        self.arrays = joined(episodes)
        self.frames_read = 0
        fields = {}
        for name, values in self.arrays.items():
            fields[name] = gr.sources.Field(values.shape[1:], values.dtype, "image" if values.ndim == 4 else "array")
        super().__init__(fields, lengths_of(episodes), fps=10)

    def read(self, field, rows):
        self.frames_read += len(rows) * (self.fields[field].kind == "image")
        return self.arrays[field][rows]


def joined(episodes):
    return {name: np.concatenate([one[name] for one in episodes]) for name in episodes[0]}


def lengths_of(episodes):
    return [len(next(iter(one.values()))) for one in episodes]


def as_rlds(root, episodes):
    records = []
    for one in episodes:
        record = {"steps/action": one["action"], "steps/observation/state": one["state"]}
        for camera in ("front", "absent"):
            record[f"steps/observation/{camera}"] = [images.encode(frame, "jpeg") for frame in one[camera]]
        records.append(record)
    return write_rlds(root, "robot", {"train": [records[:4], records[4:]]})


def as_zarr(root, episodes):
    arrays = joined(episodes)
    every_chunk = {"config": {"write_empty_chunks": True}}
    chunks = {name: {"chunks": (256, *values.shape[1:]), **every_chunk} for name, values in arrays.items()}
    return replay_buffer.write_buffer(root.with_suffix(".zarr"), arrays, lengths_of(episodes), options=chunks)


def as_hdf5(root, episodes):
    root.mkdir()
    for number, one in enumerate(episodes):
        with h5py.File(root / f"episode_{number}.hdf5", "w") as file:
            file["action"] = one["action"]
            file["observations/qpos"] = one["state"]
            for camera in ("front", "absent"):
                file[f"observations/images/{camera}"] = one[camera]
    return root


def as_lerobot(root, episodes):
    """Version 2.1, with lossy video."""
    features = {name: {"dtype": "float32", "shape": [6]} for name in ("action", "observation.state")}
    features |= {name: {"dtype": "video", "shape": [SIZE, SIZE, 3]} for name in ("front", "absent")}
    features |= {name: {"dtype": "int64", "shape": [1]} for name in ("episode_index", "frame_index", "task_index")}
    features["timestamp"] = {"dtype": "float32", "shape": [1]}
    for folder in ("meta", "data", "videos"):
        (root / folder).mkdir(parents=True)
    records = []
    for number, one in enumerate(episodes):
        steps = np.arange(len(one["action"]))
        columns = {"action": list(one["action"]), "observation.state": list(one["state"]), "frame_index": steps}
        columns |= {"episode_index": 0 * steps + number, "task_index": 0 * steps, "timestamp": steps.astype("f4") / 10}
        pq.write_table(pa.table(columns), root / f"data/{number}.parquet")
        for camera in ("front", "absent"):
            video = pictures.video(one[camera], rate=10, g=2, crf=23 + number % 3, preset="veryfast")
            (root / f"videos/{camera}-{number}.mp4").write_bytes(video)
        records.append(json.dumps({"episode_index": number, "length": len(steps), "tasks": ["wave"]}))
    (root / "meta/episodes.jsonl").write_text("\n".join(records))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "wave"}))
    info = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 1000, "features": features}
    info |= {"data_path": "data/{episode_index}.parquet", "video_path": "videos/{video_key}-{episode_index}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root
