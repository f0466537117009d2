"""The errors that users catch, and the wording that they share."""

import difflib
import importlib
import json
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

# What picking apart a parsed document, such as JSON, raises if it has another structure than expected. A bug or a
# library of the wrong version raises the same. So catch these only to name a file at opening, and never to call a row
# damaged, which `on_damage` would hide: code that reads rows checks their structure, and raises ValueError.
MALFORMED = (ValueError, KeyError, TypeError, IndexError, AttributeError, OverflowError, RecursionError)


class Error(Exception):
    """The base class of every error that grain_robot raises about its input.

    Its message gives the cause and, where there is one, the remedy.

    Example:
        ```python
        try:
            gr.open_source("data/droid", split="test")
        except gr.Error as error:
            print(error)
        ```
    """


class DatasetError(Error):
    """Raised when stored data is missing, damaged or not understood.

    The keyword arguments become attributes. Each is None if it is not known, or does not apply.

    Args:
        *args: The message, as for any exception.
        file: The path or URL of the file at fault.
        episode: The number of the episode at fault.
        step: The step at fault, counted from the start of its episode.

    Example:
        ```python
        try:
            gr.open_source("data")  # This folder holds several datasets, and is not one itself.
        except gr.DatasetError as error:
            print(error)
        ```
    """

    def __init__(
        self, *args: object, file: str | None = None, episode: int | None = None, step: int | None = None
    ) -> None:
        super().__init__(*args)
        self.file = file
        self.episode = episode
        self.step = step


class ConfigError(Error):
    """Raised when a setting or an argument cannot be used.

    Example:
        ```python
        try:
            gr.open_source("data/lerobot").episode(0, ["actoin"])
        except gr.ConfigError as error:
            print(error)  # ... Did you mean 'action'? ...
        ```
    """


class StateError(Error):
    """Raised when a saved state does not belong to the stream that it is loaded into. The message says what differs.

    Example:
        ```python
        config = gr.configs.chunks("data/pusht.zarr", {"action": 0})
        state = iter(gr.make_loader(config)).get_state()
        config.seed += 1
        try:
            iter(gr.make_loader(config)).set_state(state)
        except gr.StateError as error:
            print(error)
        ```
    """


class DamagedRowError(DatasetError):
    """Raised when one step of one field cannot be read.

    A source of your own can raise it too, so that `on_damage` can go on past the step. Each argument becomes an
    attribute.

    Args:
        file: The path or URL of the file that holds the step.
        reason: What is wrong, worded as the end of a sentence.
        field: The name of the field.
        row: The step's number among all steps of the source.
        episode: The number of the step's episode.
        step: The step's number within its episode.
        permanent: True if the stored bytes are wrong. False if the disk or the network failed, so that the same read
            may succeed later.

    Example:
        ```python
        try:
            raise gr.DamagedRowError("day1.bin", "checksum mismatch", "image", row=12, episode=1, step=2)
        except gr.DamagedRowError as error:
            print(error.episode, error.step, error.permanent)
        ```
    """

    file: str
    episode: int
    step: int
    advice = ""  # What a loader adds to the message.

    def __init__(
        self, file: str, reason: str, field: str, row: int, episode: int, step: int, permanent: bool = True
    ) -> None:
        super().__init__(file, reason, field, row, episode, step, permanent)
        self.file = file
        self.reason = reason
        self.field = field
        self.row = row
        self.episode = episode
        self.step = step
        self.permanent = permanent

    def __str__(self) -> str:
        where = f"at episode {self.episode}, step {self.step}"
        return f"{self.file}: cannot read {self.field!r} {where}: {self.reason}.{self.advice}"


def with_advice(error: DatasetError, advice: str) -> DatasetError:
    """Returns a copy of the error with advice after its message. A DamagedRowError keeps its class."""
    if not isinstance(error, DamagedRowError):
        return DatasetError(f"{error} {advice}", file=error.file, episode=error.episode, step=error.step)
    advised = DamagedRowError(
        error.file, error.reason, error.field, error.row, error.episode, error.step, error.permanent
    )
    advised.advice = f"{error.advice} {advice}"
    return advised


def lacks_code(error: BaseException) -> bool:
    """Whether an attribute is missing from a library or from our code, and not from a value that a file holds."""
    import numpy as np  # `grain-robot --help` imports this module, and must stay quick.

    values = dict | list | tuple | set | str | bytes | int | float | np.ndarray | np.generic | None
    return isinstance(error, AttributeError) and (error.name is None or not isinstance(error.obj, values))


def may_pass(error: BaseException) -> bool:
    """Whether a read failed because of the disk or the network, so that it may succeed if it is tried again."""
    return isinstance(error, DamagedRowError) and not error.permanent


class _StoppedError(ConfigError, RuntimeError):
    """It is also a RuntimeError, because that is what Python makes of a stray StopIteration in a generator."""


class no_stopping:
    """Turns a StopIteration in its block into an error, which would otherwise look like the data's end."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, StopIteration):
            raise _StoppedError(
                "A source, reader or transform raised StopIteration, such as from next() on an iterator that has ended."
            ) from error


def without_stopping(function: Callable[..., T], *given: Any) -> T:
    with no_stopping():
        return function(*given)


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Says that `name` is not among `known`, and which was probably meant."""
    names = sorted(set(known))
    wanted = str(name).casefold()
    folded = {each.casefold(): each for each in names}
    close = [each for each in names if each.casefold().startswith(f"{wanted}/")]
    close = close if len(close) == 1 else [folded[match] for match in difflib.get_close_matches(wanted, folded, n=1)]
    close = close or [each for each in names if each.casefold().endswith(wanted)]
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {kind} {name!r}.{hint} Available: {abridged(names, 40) or 'none'}."


def abridged(items: Iterable[object], most: int = 5) -> str:
    """Lists the first few items, and counts the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def describe(error: BaseException) -> str:
    """Words a library's exception as the end of one of our sentences."""
    if isinstance(error, FileNotFoundError):
        return "the file is missing"
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error})"
    if isinstance(error, KeyError):
        return f"{error} is missing"
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"This needs {module.partition('.')[0]}, which cannot be imported ({error}). Install the extra "
            f'grain-robot[{extra}]: in a clone, pip install ".[{extra}]".'
        ) from error
