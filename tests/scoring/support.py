"""A dataset whose every step is known by its number, and a model of it."""

import ml_dtypes
import numpy as np

import grain_robot as gr
from grain_robot import transforms as T
from tests.support import Numbers, everything, having

LENGTHS = [7, 12, 1, 9, 15]


def source(lengths=LENGTHS, offset=0):
    return Numbers(lengths, offset)


def config(dataset=None, **settings):
    return having(gr.configs.chunks(dataset or source(), {"row": 0}), **{"batch_size": 4, **settings})


def outputs(rows):
    return {
        "caption": np.array([f"étape\n{row}" * (row % 3) for row in rows], object),
        "latent": (rows[:, None, None] + np.arange(6).reshape(2, 3)).astype(ml_dtypes.bfloat16),
        "score": (rows / 4).astype(np.float32),
    }


class Model:
    """Notes the rows that it is given, and stops after so many calls."""

    def __init__(self, calls=None):
        self.calls = calls
        self.seen = []

    def __call__(self, batch):
        if len(self.seen) == self.calls:
            raise KeyboardInterrupt
        self.seen.append(batch["row"][batch["valid"]].tolist())
        return outputs(batch["row"])

    @property
    def rows(self):
        return [row for batch in self.seen for row in batch]


def joining(folder, dataset=None, fill=None, windows=None, **settings):
    windows = windows or dict.fromkeys(["row", "caption", "latent", "score"], 0)
    return having(gr.configs.chunks(dataset or source(), windows), derived=[T.Join(folder, fill=fill)], **settings)


def assert_right(folder, dataset=None, **settings):
    found = everything(joining(folder, dataset, **settings))
    for name, expected in outputs(found["row"]).items():
        assert found[name].dtype == expected.dtype and found[name].tolist() == expected.tolist(), name
    return found["row"].tolist()


def contents(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}
