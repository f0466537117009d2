import json

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.writers import pictures

FPS = 10
TASKS = ["stack the cups", "öffne die Tür"]
VIDEO, STILL = "observation.images.top", "observation.images.wrist"


def _table(episode, count, first):
    steps = np.arange(count)
    state = np.stack([np.full(count, episode), steps], -1).astype(np.float32)
    stills = [
        {"bytes": bytes(imagecodecs.png_encode(x)), "path": None} for x in pictures.frames(episode, count, (6, 9))
    ]
    return pa.table(
        {
            "observation.state": pa.FixedSizeListArray.from_arrays(state.ravel(), 2),
            "action": pa.array(list(state + 0.5)),
            STILL: stills,
            "timestamp": (steps / FPS).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(count, episode),
            "index": first + steps,
            "task_index": np.full(count, episode % 2),
        }
    )


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pa.Table):
        pq.write_table(content, path, row_group_size=7, write_page_checksum=True)
    else:
        path.write_bytes(
            content if isinstance(content, bytes) else "".join(f"{json.dumps(x)}\n" for x in content).encode()
        )


def write_lerobot(root, lengths, version="v3.0", codec="libx264", times=None):
    """The state is (episode, step). In v3, a data file holds two episodes and a video file three."""
    firsts = np.cumsum([0, *lengths])
    tables = [_table(episode, count, firsts[episode]) for episode, count in enumerate(lengths)]
    records = [{"episode_index": e, "length": n, "tasks": [TASKS[e % 2]]} for e, n in enumerate(lengths)]
    options = {"g": 2, "crf": 20} if codec == "libsvtav1" else {"g": 12, "bf": 3, "sc_threshold": 0}

    def video(episodes):
        frames = np.concatenate([pictures.frames(episode, lengths[episode], (64, 96)) for episode in episodes])
        return pictures.video(frames, codec, FPS, times, **options)

    if version == "v3.0":
        data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        for e, record in enumerate(records):
            record |= {"data/chunk_index": 0, "data/file_index": e // 2, f"videos/{VIDEO}/chunk_index": 0}
            record |= {f"videos/{VIDEO}/file_index": e // 3}
            record |= {f"videos/{VIDEO}/from_timestamp": (firsts[e] - firsts[e // 3 * 3]) / FPS}
            if e % 2 == 0:
                _write(root / data_path.format(chunk_index=0, file_index=e // 2), pa.concat_tables(tables[e : e + 2]))
            if e % 3 == 0:
                file = video_path.format(video_key=VIDEO, chunk_index=0, file_index=e // 3)
                _write(root / file, video(range(len(lengths))[e : e + 3]))
        _write(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(records))
        _write(root / "meta/tasks.parquet", pa.table({"task_index": [1, 0], "__index_level_0__": TASKS[::-1]}))
    else:
        data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for e, table in enumerate(tables):
            _write(root / data_path.format(episode_chunk=e // 2, episode_index=e), table)
            _write(root / video_path.format(episode_chunk=e // 2, video_key=VIDEO, episode_index=e), video([e]))
        _write(root / "meta/episodes.jsonl", records[::-1])
        _write(root / "meta/tasks.jsonl", [{"task_index": i, "task": TASKS[i]} for i in (1, 0)])
    features = {name: {"dtype": "int64", "shape": [1]} for name in tables[0].column_names}
    features |= {name: {"dtype": "float32", "shape": [2]} for name in ("observation.state", "action")}
    features |= {VIDEO: {"dtype": "video", "shape": [3, 64, 96]}, STILL: {"dtype": "image", "shape": [6, 9, 3]}}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "splits": {"train": "0:100"}}
    _write(root / "meta/info.json", [info | {"data_path": data_path, "video_path": video_path, "features": features}])
    return root
