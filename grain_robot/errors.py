"""The errors that users catch, and the wording that they share."""

import difflib
import importlib
import json
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

# What picking apart a malformed document or record raises.
MALFORMED = (ValueError, KeyError, TypeError, IndexError, AttributeError, OverflowError, RecursionError)


class Error(Exception):
    """Base of every error that grain_robot raises about its input."""


class DatasetError(Error):
    """Stored data is missing, damaged or not understood.

    Its attributes `file`, `episode` and `step` say where. Each is None if it is not known, or does not apply.
    """

    def __init__(
        self, *args: object, file: str | None = None, episode: int | None = None, step: int | None = None
    ) -> None:
        super().__init__(*args)
        self.file, self.episode, self.step = file, episode, step


class ConfigError(Error):
    """A setting or argument cannot be used."""


class StateError(Error):
    """A saved state does not belong to this stream."""


class DamagedRowError(DatasetError):
    """One step of one field cannot be read.

    It has the attributes `file`, `reason`, `field`, `row`, `episode` and `step`. `permanent` is True if the stored
    bytes are wrong, and False if the disk or the network failed, so that the same read may succeed later.
    """

    file: str
    episode: int
    step: int
    advice = ""  # What a loader adds to the message.

    def __init__(
        self, file: str, reason: str, field: str, row: int, episode: int, step: int, permanent: bool = True
    ) -> None:
        super().__init__(file, reason, field, row, episode, step, permanent)
        self.file, self.reason, self.field, self.row, self.episode, self.step = file, reason, field, row, episode, step
        self.permanent = permanent

    def __str__(self) -> str:
        where = f"at episode {self.episode}, step {self.step}"
        return f"{self.file}: cannot read {self.field!r} {where}: {self.reason}.{self.advice}"


def with_advice(error: DatasetError, advice: str) -> DatasetError:
    """A damaged row's error keeps its class and attributes."""
    if not isinstance(error, DamagedRowError):
        return DatasetError(f"{error} {advice}", file=error.file, episode=error.episode, step=error.step)
    advised = DamagedRowError(
        error.file, error.reason, error.field, error.row, error.episode, error.step, error.permanent
    )
    advised.advice = f"{error.advice} {advice}"
    return advised


def may_pass(error: BaseException) -> bool:
    return isinstance(error, DamagedRowError) and not error.permanent


class _StoppedError(ConfigError, RuntimeError):
    """Python turns a stray StopIteration in a generator into a RuntimeError too."""


def without_stopping(function: Callable[..., T], *given: Any) -> T:
    """Calls a function. A StopIteration from a user's code would look like the end of the data to whoever iterates."""
    try:
        return function(*given)
    except StopIteration as error:
        raise _StoppedError(
            "A source, reader or transform raised StopIteration, such as from next() on an iterator that has ended."
        ) from error


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Says that `name` is not among `known`, and which was probably meant."""
    names = sorted(known)
    wanted = str(name).casefold()
    folded = {each.casefold(): each for each in names}
    close = [folded[match] for match in difflib.get_close_matches(wanted, folded, n=1)]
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
