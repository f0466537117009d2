"""What `meta/` says: features, episodes, tasks, and where each episode's files are."""

import functools
import glob
import json
import logging
import math
import re
from typing import Any

import numpy as np

from grain_robot import limits
from grain_robot.errors import DatasetError, abridged
from grain_robot.sources import parquet
from grain_robot.storage import documents
from grain_robot.storage.files import Files
from grain_robot.storage.location import Location
from grain_robot.storage.opening import files_at

_log = logging.getLogger("grain_robot")
_EPISODE_PLACEHOLDERS = ("episode_index", "episode", "episode_id")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d{0,2}d?))?\}")


def _number(record: dict[str, Any], key: str, owner: str) -> float:
    try:
        return float(record[key])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{owner} has {json.dumps(record.get(key), default=str)} for {key!r}, which must be a number"
        ) from error


def _episode_rows(snapshot: Files, files: list[Location]) -> list[dict[str, Any]]:
    records = []
    for file in files:
        with documents.decoding(file), parquet.opened(snapshot, file.path) as table:
            names = [each for each in table.schema_arrow.names if not each.startswith(("stats/", "meta/"))]
            records += parquet.columns(table, names).to_pylist()
    return records


class Meta:
    def __init__(self, root: Location, share: float = 1) -> None:
        self.root = root
        self.snapshot = files_at(root, share)
        self._file = root / "meta/info.json"
        self.snapshot.add([self._file.path])
        self.info = info = documents.read_json(self._file)
        with documents.parsing(self._file):
            self.version = str(info["codebase_version"])
            if self.version.lower().lstrip("v") not in ("2.0", "2.1", "3.0"):
                raise ValueError(f"format {self.version} is not v2.0, v2.1 or v3.0; convert it, or upgrade grain_robot")
            self.v3 = "3" in self.version
            if (storage := str(info.get("storage_format") or "lerobot")).lower() != "lerobot":
                raise ValueError(
                    f"its storage_format is {storage!r}; only parquet and mp4 are read, so save it as those"
                )
            self.fps = float(_number(info, "fps", "it"))
            if not 0 < self.fps < math.inf:
                raise ValueError(f"fps is {self.fps}")
            self.features: dict[str, dict[str, Any]] = {
                name: {
                    **feature,
                    "dtype": str(feature["dtype"]).strip().lower(),
                    "shape": [int(n or 0) for n in feature.get("shape") or []],
                }
                for name, feature in info["features"].items()
            }
        self.episodes_file = root / ("meta/episodes" if self.v3 else "meta/episodes.jsonl")
        self.tasks_file = root / ("meta/tasks.parquet" if self.v3 else "meta/tasks.jsonl")
        names = self.snapshot.glob(self.episodes_file, "*/*.parquet")
        lists = [self.episodes_file / name for name in names] if self.v3 else [self.episodes_file]
        self.snapshot.add(file.path for file in (*lists, self.tasks_file))
        records = _episode_rows(self.snapshot, lists) if self.v3 else documents.read_json_lines(self.episodes_file)
        with documents.parsing(self.episodes_file):
            self.episodes = sorted(records, key=lambda record: int(_number(record, "episode_index", "an episode")))
            self.indices = np.array([int(record["episode_index"]) for record in self.episodes], np.int64)
            self.lengths = np.array(
                [int(_number(each, "length", f"episode {each['episode_index']}")) for each in self.episodes], np.int64
            )
            if ((self.lengths < 0) | (self.lengths > limits.EPISODE_STEPS)).any():
                raise ValueError(f"an episode's length must lie between 0 and the limit of {limits.EPISODE_STEPS}")
            if not len(self.indices):
                raise ValueError("it lists no episodes")
            if (np.diff(self.indices) == 0).any():
                raise ValueError(f"episode {self.indices[1:][np.diff(self.indices) == 0][0]} is listed twice")
        self.tasks = {} if self.snapshot.size(self.tasks_file.path) is None else self._tasks()
        self.snapshot.check_all()

    def require_tasks(self) -> None:
        if self.snapshot.size(self.tasks_file.path) is None:
            raise DatasetError(f"Cannot read {self.tasks_file}: the file is missing.")

    def listed_tasks(self, episode: int) -> list[str]:
        """The distinct texts that the episode list gives for an episode."""
        tasks = self.episodes[episode].get("tasks")
        return list(dict.fromkeys(str(task) for task in (tasks if isinstance(tasks, list) else [tasks]) if task))

    def unclear_tasks(self) -> dict[int, str]:
        """The episodes that list several tasks, each with the reason why only their rows could tell a step's."""
        reasons = {}
        for episode, index in enumerate(self.indices.tolist()):
            tasks = self.listed_tasks(episode)
            if len(tasks) > 1:
                reasons[episode] = (
                    f"{self.episodes_file} lists {len(tasks)} tasks for episode {index} ({abridged(tasks)}), and no "
                    "task_index or task column says which step has which. Add that column, list one task, or read "
                    "only other fields than 'task'."
                )
        return reasons

    def _tasks(self) -> dict[int, str]:
        if not self.v3:
            rows = documents.read_json_lines(self.tasks_file)
            with documents.parsing(self.tasks_file):
                return {int(row["task_index"]): str(row["task"] or "") for row in rows}
        with documents.decoding(self.tasks_file), parquet.opened(self.snapshot, self.tasks_file.path) as file:
            table = file.read(use_threads=False).to_pydict()
        with documents.parsing(self.tasks_file):
            texts = table["task" if "task" in table else "__index_level_0__"]
            return dict(zip(map(int, table["task_index"]), (str(text or "") for text in texts), strict=True))

    def disagreements(self) -> list[str]:
        totals = {"total_episodes": len(self.lengths), "total_frames": int(self.lengths.sum())}
        return [
            f"{self._file} gives {key} as {self.info[key]}, but {self.episodes_file} lists {count}."
            for key, count in totals.items()
            if self.info.get(key, count) != count
        ]

    def splits(self) -> dict[str, np.ndarray]:
        """The named splits, if there are several. A lone `train` range is often wrong, and means everything."""
        with documents.parsing(self._file):
            named = self.info.get("splits") or {}
            if len(named) < 2:
                return {"train": np.arange(len(self.indices))}
            ranges = {name: [int(each) for each in text.split(":")] for name, text in named.items()}
            splits = {name: np.flatnonzero((a <= self.indices) & (self.indices < b)) for name, (a, b) in ranges.items()}
        rest = np.setdiff1d(np.arange(len(self.indices)), np.concatenate(list(splits.values())))
        if len(rest):
            _log.warning(
                "%s puts episodes %s in no split; they are the split 'unassigned'.", self._file, abridged(rest)
            )
            splits["unassigned"] = rest
        return splits

    @functools.cached_property
    def has_a_file_for_each_episode(self) -> bool:
        return not set(_PLACEHOLDER.split(self.info["data_path"])[1::3]).isdisjoint(_EPISODE_PLACEHOLDERS)

    def data_files(self) -> list[str]:
        """All the files below the root that fit `data_path`, whether or not an episode names them."""
        pattern = "*".join(map(glob.escape, _PLACEHOLDER.split(self.info["data_path"])[::3]))
        return self.snapshot.glob(self.root, pattern)

    def paths(self, camera: str | None = None) -> list[str]:
        """Each episode's data file, or video of one camera, below the root."""
        setting, prefix = ("data_path", "data/") if camera is None else ("video_path", f"videos/{camera}/")
        with documents.parsing(self._file):
            parts = _PLACEHOLDER.split(self.info[setting])  # text, name, format, text, ...
            per_chunk = int(self.info.get("chunks_size") or 1000)

            def value(name: str, record: dict[str, Any]) -> Any:
                if name in ("video_key", "key", "camera") and camera is not None:
                    return camera
                if name in _EPISODE_PLACEHOLDERS:
                    return int(record["episode_index"])
                column = prefix + ("chunk_index" if "chunk" in name else "file_index" if "file" in name else name)
                if record.get(column) is not None:
                    return int(record[column])
                if name == "episode_chunk" or ("chunk" in name and not self.v3):
                    return int(record["episode_index"]) // per_chunk
                raise DatasetError(
                    f"{self._file}: {setting} has the placeholder {{{name}}}, but {self.episodes_file} has no "
                    f"{column!r} for episode {record['episode_index']}."
                )

            slots = list(zip(parts[1::3], parts[2::3], parts[3::3], strict=True))
            paths = [
                parts[0] + "".join(format(value(name, record), spec or "") + text for name, spec, text in slots)
                for record in self.episodes
            ]
            if any(path.startswith("/") or ".." in path.split("/") for path in set(paths)):
                raise ValueError(f"{setting} leads out of the dataset")
        return paths
