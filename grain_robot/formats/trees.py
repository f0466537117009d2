"""The files of episodes in a tree of folders: their order, and the patterns that name them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from grain_robot import limits
from grain_robot.errors import ConfigError

Children: TypeAlias = Callable[[str], tuple[list[str], list[str]]]  # The files and the folders in a folder.
Parts: TypeAlias = Mapping[str, str]

_NUMBER = re.compile(r"([0-9]{1,30})")
_PART = re.compile(r"\{([^\W\d]\w*)(?::[^{}]*)?\}")  # What follows a colon, as in {episode:03d}, changes nothing.
_WILDCARD = re.compile(rf"\*\*/|\*|{_PART.pattern}")
_MOST_WILDCARDS_IN_A_NAME = 6  # Matching more takes too long.


def numeric_key(name: str) -> tuple[list[int | str], str]:
    parts = _NUMBER.split(name.casefold())
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name


def in_numeric_order(names: Sequence[str]) -> list[str]:
    """Sorts names so that `episode_2` comes before `episode_10`."""
    return sorted(names, key=numeric_key) if len(names) > 1 else list(names)


def worth_a_look(folder: str, subfolders: Sequence[str]) -> list[str]:
    """Leaves out hidden folders, and links such as `latest`, whose episodes would come twice."""
    if "proprio_stats" in subfolders:  # AgiBot World keeps millions of other files beside it.
        subfolders = [name for name in subfolders if name not in ("observations", "parameters", "task_info")]
    return [name for name in subfolders if not name.startswith((".", "__MACOSX")) and not _leads_back(folder, name)]


def _leads_back(folder: str, name: str) -> bool:
    if not os.path.islink(f"{folder}/{name}"):
        return False
    ends = os.path.realpath(folder), os.path.realpath(f"{folder}/{name}")
    return os.path.commonpath(ends) in ends


def walk(folder: str, children: Children, depth: int = 0) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`, through the folders that are worth a look, in numeric order. Clear the subfolders to skip them."""
    if depth > limits.NESTING:
        raise ConfigError(f"{folder} lies deeper in its dataset than the limit of {limits.NESTING} folders.")
    files, listed = children(folder)
    subfolders = list(listed)
    yield folder, files, subfolders
    for name in in_numeric_order(worth_a_look(folder, subfolders)):
        yield from walk(f"{folder}/{name}", children, depth + 1)


def files_below(root: str, children: Children, is_wanted: Callable[[str], object]) -> Iterator[str]:
    """Whole paths. A folder's own files come before those of its subfolders."""
    for folder, files, _ in walk(root, children):
        for name in in_numeric_order([name for name in files if not name.startswith(".") and is_wanted(name)]):
            yield f"{folder}/{name}"


class Pattern:
    """A path in which `*` and `{part}` stand for any text without a slash, and `**/` for any folders."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.parts = list(dict.fromkeys(_PART.findall(text)))
        self._pieces = _PART.split(text)  # Text, a part's name, text, and so on.
        crowded = any(len(_WILDCARD.findall(name)) > _MOST_WILDCARDS_IN_A_NAME for name in text.split("/"))
        if crowded or text.count("**") > 2:
            raise ConfigError(f"{text!r:.200} has too many parts in one name, or more than two `**`.")
        self._regex = re.compile(self._as_regex(), re.DOTALL)

    def _as_regex(self) -> str:
        regex = ""
        end = 0
        for match in _WILDCARD.finditer(self.text):
            regex += re.escape(self.text[end : match.start()])
            end = match.end()
            if match[1] is None:
                regex += "[^/]*" if match[0] == "*" else "(?:[^/]+/)*"
            elif f"(?P<{match[1]}>" in regex:
                regex += f"(?P={match[1]})"
            else:
                regex += f"(?P<{match[1]}>[^/]+)"
        return regex + re.escape(self.text[end:])

    def parts_in(self, path: str) -> dict[str, str] | None:
        match = self._regex.fullmatch(path)
        return match and match.groupdict()

    def filled(self, parts: Parts) -> str:
        """Puts in the parts that are given, and leaves the others."""
        pieces = list(self._pieces)
        pieces[1::2] = [parts.get(name, f"{{{name}}}") for name in pieces[1::2]]
        return "".join(pieces)

    def files_in(
        self, root: str, children: Children, has_usual_ending: Callable[[str], object] = bool
    ) -> dict[str, Parts]:
        """The parts of each file that fits, by its whole path, in numeric order.

        If the pattern leaves a file's ending open, it must be one of the usual ones.
        """
        *folder_names, file_name = self.text.split("/")
        folders = [root]
        if "**" in folder_names:
            folder_names = folder_names[: folder_names.index("**")]
        for name in folder_names:
            folders = list(_folders_that_fit(folders, Pattern(name), children))
        fits = Pattern(file_name)._regex.fullmatch
        names_its_ending = bool(re.search(r"\.\w+$", file_name))
        is_wanted = fits if names_its_ending else lambda name: fits(name) and has_usual_ending(name)
        listed = children if "**/" in self.text else lambda folder: (children(folder)[0], [])
        found: dict[str, Parts] = {}
        for folder in folders:
            for path in files_below(folder, listed, is_wanted):
                if (parts := self.parts_in(path[len(root) + 1 :])) is not None:
                    found[path] = parts
        if not found:
            there = next(files_below(root, children, lambda name: name.endswith(os.path.splitext(file_name)[1])), "")
            example = f" It has files such as {there[len(root) + 1 :]}." if there else ""
            raise ConfigError(f"No file in {root} fits files={self.text!r}.{example}")
        return found


def _folders_that_fit(folders: Sequence[str], name: Pattern, children: Children) -> Iterator[str]:
    for folder in folders:
        fitting = [own for own in children(folder)[1] if name.parts_in(own) is not None]
        if fitting != [name.text]:
            fitting = [own for own in in_numeric_order(fitting) if worth_a_look(folder, [own])]
        yield from (f"{folder}/{own}" for own in fitting)


def relative_pattern(setting: str, text: str) -> Pattern:
    """A pattern for files below the dataset's folder."""
    names = [name for name in text.replace("\\", "/").split("/") if name not in ("", ".")]
    if text.startswith("/") or ".." in names or not names:
        raise ConfigError(f"{setting} must be a path below the dataset's folder, not {text!r:.200}.")
    return Pattern("/".join(names))
