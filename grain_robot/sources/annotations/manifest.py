"""The file that makes a folder of annotations finished. It says which part holds each row."""

import dataclasses
import json
import pathlib
from collections.abc import Mapping, Sequence

from grain_robot.errors import ConfigError, DatasetError
from grain_robot.sources.annotations.layout import LAYOUT, VERSION, require_known
from grain_robot.storage import documents
from grain_robot.storage.location import Location, PathLike
from grain_robot.storage.paths import locate

MANIFEST = "finished.json"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What `MANIFEST` holds.

    Attributes:
        digest: Of the layout and all the values, however they were shared among parts.
        layout: The layout's digest.
        parts: The stem of each part, below the folder.
        runs: For each run of rows, ascending: its first row, the number of its part, and its offset there.
        sizes: The least size of each file of those parts.
        changed: When each of those files last changed, as its `Stamp` says. A copy has other times.
        has_blanks: Whether any row stands for a damaged sample.
    """

    digest: str
    layout: str
    columns: Sequence[str]
    parts: Sequence[str]
    runs: Sequence[Sequence[int]]
    sizes: Mapping[str, int]
    changed: Mapping[str, int]
    has_blanks: bool

    def save(self, file: pathlib.Path) -> None:
        content = vars(self)
        file.write_text(json.dumps({"version": VERSION, "checksum": documents.digest(content), **content}))

    @classmethod
    def load(cls, folder: Location) -> "Manifest":
        file = folder / MANIFEST
        if file.size() is None:
            raise DatasetError(_why_not_finished(folder), file=str(folder))
        content = documents.read_json(file)
        with documents.parsing(file):
            require_known(content.pop("version"))
            if content.pop("checksum") != documents.digest(content):
                raise ValueError("it was changed after gr.annotate wrote it")
            return cls(**content)


def _why_not_finished(folder: Location) -> str:
    if (folder / LAYOUT).size() is not None:
        return (
            f"{folder} is unfinished. Wait until gr.annotate has returned on every host, or call it again to go on "
            "where it stopped."
        )
    if pathlib.Path(folder.path).exists():
        return f"{folder} is not a folder that gr.annotate has written."
    return f"{folder} is missing. It should be a folder that gr.annotate has written."


def local_folder(path: PathLike | Location) -> Location:
    folder = locate(path)
    if folder.remote:
        raise ConfigError(f"Annotations must be on a disk or a mount, unlike {folder}.")
    return folder


def digest_of(folder: PathLike | Location) -> str:
    """Tells a finished folder's content from any other, wherever it is. Raises a DatasetError if there is none."""
    return Manifest.load(local_folder(folder)).digest


def columns_of(folder: PathLike | Location) -> list[str]:
    """The names of a finished folder's columns. Raises a DatasetError if there is none."""
    return list(Manifest.load(local_folder(folder)).columns)
