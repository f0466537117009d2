"""What a folder of annotations is to hold: its columns, and the step that each of its rows belongs to."""

import dataclasses
import functools
import hashlib
import json
import math
import pathlib
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np

from grain_robot.core.field import Field, named_dtype
from grain_robot.core.rows import block_of, expand, starts_of
from grain_robot.storage import documents
from grain_robot.storage.location import Location

VERSION = 1
LAYOUT = "layout.npz"
NO_ROW = -1


def require_known(version: object) -> None:
    if version != VERSION:
        raise ValueError(f"it has version {version}, and this release reads version {VERSION}; upgrade grain-robot")


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """Some steps of some episodes. A step's *place* counts all the steps before it, and its *row* only those here.

    Attributes:
        ids: The lasting id of each episode that the dataset had, even if none of its steps is here.
        rates: Each episode's steps in a second, or None.
        firsts: The first place of each run of steps, ascending.
        counts: The number of steps in each run.
    """

    ids: Sequence[str]
    lengths: Sequence[int]
    rates: Sequence[float | None]
    firsts: np.ndarray
    counts: np.ndarray

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    @functools.cached_property
    def episode_starts(self) -> np.ndarray:
        return starts_of(list(self.lengths))

    @functools.cached_property
    def _first_rows(self) -> np.ndarray:
        return starts_of(self.counts)

    def places(self) -> np.ndarray:
        """The place of each row."""
        return expand(self.firsts, self.counts)

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        """The row at each place, or NO_ROW."""
        runs = block_of(self.firsts, places)
        within = places - self.firsts[runs]
        return np.where((runs >= 0) & (within < self.counts[runs]), self._first_rows[runs] + within, NO_ROW)

    def rows_an_episode(self) -> np.ndarray:
        runs = np.maximum(block_of(self.firsts, self.episode_starts), 0)
        within = np.clip(self.episode_starts - self.firsts[runs], 0, self.counts[runs])
        return np.diff(self._first_rows[runs] + within)

    def find(self, ids: Sequence[str], lengths: np.ndarray, fps: float | None) -> np.ndarray:
        """The number of each of these episodes here, or -1. Raises ValueError if one has other steps here."""
        number_of = {lasting_id: number for number, lasting_id in enumerate(self.ids)}
        numbers = [number_of.get(lasting_id, -1) for lasting_id in ids]
        for episode, number in enumerate(numbers):
            if number < 0:
                continue
            rate = self.rates[number]
            if rate and fps and not math.isclose(rate, fps, rel_tol=1e-6):
                raise ValueError(f"it was made at {rate:g} steps a second, and the dataset has {fps:g}")
            if self.lengths[number] != lengths[episode]:
                raise ValueError(
                    f"it was made from other data, or at another fps: episode {episode} had {self.lengths[number]} "
                    f"steps, and has {lengths[episode]} here"
                )
        return np.array(numbers, np.int64)


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The first host that has any outputs writes it, and it never changes."""

    steps: Steps
    fields: Mapping[str, Field]

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in self._arrays().values():
            digest.update(array.data)
        return digest.hexdigest()

    def _arrays(self) -> dict[str, np.ndarray]:
        steps = self.steps
        described = {
            "version": VERSION,
            "columns": described_fields(self.fields),
            "ids": list(steps.ids),
            "lengths": list(steps.lengths),
            "rates": list(steps.rates),
        }
        return {
            "described": np.frombuffer(json.dumps(described).encode(), np.uint8),
            "firsts": steps.firsts.astype("<i8"),
            "counts": steps.counts.astype("<i8"),
        }

    def save(self, file: pathlib.Path) -> None:
        with file.open("wb") as stream:
            np.savez(stream, **self._arrays())  # type: ignore[arg-type]

    @classmethod
    def load(cls, folder: Location) -> "Layout":
        file = folder / LAYOUT
        with documents.parsing(file), file.stream() as stream:
            try:
                with np.lib.npyio.NpzFile(stream) as stored:
                    arrays = dict(stored)
            except (zipfile.BadZipFile, EOFError, RuntimeError) as error:
                raise ValueError(f"it is damaged ({error})") from error
            described = json.loads(arrays["described"].tobytes())
            require_known(described["version"])
            steps = Steps(
                described["ids"], described["lengths"], described["rates"], arrays["firsts"], arrays["counts"]
            )
            fields = {}
            for name, column in described["columns"].items():
                fields[name] = Field(column["shape"], named_dtype(column["dtype"]))
            return cls(steps, fields)


def described_fields(fields: Mapping[str, Field]) -> dict[str, dict[str, object]]:
    return {name: {"shape": list(field.shape), "dtype": field.dtype.name} for name, field in fields.items()}
