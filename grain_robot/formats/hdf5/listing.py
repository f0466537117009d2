"""The episodes of all the files of a dataset: where each is, how long it is, and which split it is in."""

import collections
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from grain_robot import limits
from grain_robot.core.rows import groups
from grain_robot.errors import DatasetError, abridged, with_advice
from grain_robot.formats.hdf5 import known, names
from grain_robot.formats.hdf5.description import Description
from grain_robot.formats.hdf5.episodes import SURVEY, Contents, Form, findings_in
from grain_robot.formats.hdf5.kinds import NO_ARRAY_OF_STEPS, Kind
from grain_robot.formats.survey import Findings, survey
from grain_robot.formats.trees import Parts
from grain_robot.storage.local import Local
from grain_robot.storage.location import Location
from grain_robot.storage.snapshot import Snapshot

_log = logging.getLogger("grain_robot")
_HELD_OUT = ("valid", "val", "test")
_OF_A_DAMAGED_FILE = Findings([Form({}, {}, []).to_text()], Contents([""], [[]], [[]], {}, None))


class _Episode(NamedTuple):
    file: int
    group: str
    parts: Parts
    form: str
    rows: list[int]
    offsets: list[int]


class Listing:
    """It holds only plain data, so a worker can be sent it and need not read every file.

    Attributes:
        folder: The dataset's folder, or that of its one file.
        file_names: For each of `paths`, the part after that folder.
        file_of, groups, parts, lengths, kind_of: These are by episode.
    """

    def __init__(
        self, root: Location, files: Mapping[str, Parts], snapshot: Snapshot, description: Description
    ) -> None:
        self.is_one_file = root.path in files
        self.folder = root.parent.path if self.is_one_file else root.path
        self.paths = list(files)
        self.file_names = [path[len(self.folder) + 1 :] for path in self.paths]
        self.description = description
        self.notes: list[str] = []
        self.left_out: dict[str, str] = {}
        name = [*SURVEY, description.files and description.files.text]
        found, errors = self._without_damage(survey(root, self.paths, snapshot, findings_in, name))
        episodes = list(self._episodes_in(found, list(files.values())))
        self._take(episodes)
        self._leave_out_what_is_no_episode(episodes)
        self.lost = {episode: errors[file] for episode, file in enumerate(self.file_of.tolist()) if file in errors}
        contents = [Contents(*findings.own) for findings in found]
        self.fps = self._common_rate(contents)
        self.splits = self._splits(contents)
        self._note_what_is_not_there()

    def _without_damage(self, found: list[Findings | DatasetError]) -> tuple[list[Findings], dict[int, str]]:
        """If each file is one episode, a damaged file keeps its number, so that it can be left out."""
        errors = {number: error for number, error in enumerate(found) if isinstance(error, DatasetError)}
        sound = [_OF_A_DAMAGED_FILE if isinstance(findings, DatasetError) else findings for findings in found]
        if errors and (len(errors) == len(found) or any(Contents(*findings.own).groups[0] for findings in sound)):
            advice = self.advice_on_subfolders()
            raise with_advice(errors[min(errors)], advice) if advice else errors[min(errors)]
        return sound, {number: str(error) for number, error in errors.items()}

    def _episodes_in(self, found: list[Findings], parts: list[Parts]) -> Iterator[_Episode]:
        for file, (forms, (own_groups, own_rows, own_offsets, *_), _) in enumerate(found):
            for group, form, rows, offsets in zip(own_groups, forms, own_rows, own_offsets, strict=True):
                episode = _Episode(file, group, parts[file], form, rows, offsets)
                yield from self._as_described(episode) if self.description.array_patterns else [episode]

    def _as_described(self, whole: _Episode) -> Iterator[_Episode]:
        for form, places, parts in self.description.episodes_in(Form.from_text(whole.form), whole.parts):
            rows = [whole.rows[place] for place in places]
            offsets = [whole.offsets[place] for place in places]
            yield whole._replace(parts=parts, form=form.to_text(), rows=rows, offsets=offsets)

    def _take(self, episodes: list[_Episode]) -> None:
        numbers: dict[str, int] = {}
        self.kind_of = np.array([numbers.setdefault(episode.form, len(numbers)) for episode in episodes], np.int64)
        self.file_of = np.array([episode.file for episode in episodes], np.int64)
        self.groups = [episode.group for episode in episodes]
        self.parts = [episode.parts for episode in episodes]
        self.lengths = np.zeros(len(episodes), np.int64)
        self.kinds: list[Kind] = []
        for _, members in groups(self.kind_of):
            alike = [episodes[member] for member in members.tolist()]
            rows = np.array([episode.rows for episode in alike], np.int64)
            offsets = np.array([episode.offsets for episode in alike], np.int64)
            kind = Kind(Form.from_text(alike[0].form), members, rows, offsets)
            self.kinds.append(kind)
            self.lengths[members] = kind.lengths(self.description.with_a_row_a_step)
        if self.lengths.max() > limits.EPISODE_STEPS:
            longest = self.where(int(self.lengths.argmax()))
            raise DatasetError(f"{longest} has {self.lengths.max()} steps, over the limit of {limits.EPISODE_STEPS}.")

    def _leave_out_what_is_no_episode(self, episodes: list[_Episode]) -> None:
        reasons = dict.fromkeys(np.flatnonzero(self.lengths == NO_ARRAY_OF_STEPS).tolist(), "it has no steps")
        undescribed = self._undescribed()
        strays = self._strays(undescribed)
        if len(reasons | strays) < len(episodes):
            reasons |= strays
        if not self.description.has_streams and (refused := sorted(undescribed.keys() - reasons.keys())):
            self._refuse(refused[0], undescribed[refused[0]])
        if len(reasons) == len(episodes):
            self._refuse(0, reasons[0])
        for episode, reason in sorted(reasons.items()):
            self.left_out[self.where(episode).removeprefix(f"{self.folder}/")] = reason
        if reasons:
            self._take([episode for number, episode in enumerate(episodes) if number not in reasons])

    def _undescribed(self) -> dict[int, str]:
        """The files that are known to be no plain episodes, and of which no stream names an array."""
        reasons = {}
        for kind in self.kinds:
            if self.description.addresses.isdisjoint(kind.form.arrays) and (reason := kind.why_no_episode()):
                reasons.update(dict.fromkeys(kind.episodes.tolist(), reason))
        return reasons

    def _strays(self, undescribed: Mapping[int, str]) -> dict[int, str]:
        """A subfolder may hold other HDF5 files, such as a model's weights."""
        if self.description.files is not None:
            return {}
        is_below = np.array(["/" in name for name in self.file_names])[self.file_of]
        at_the_top = {name for kind in self.kinds if not is_below[kind.episodes].all() for name in kind.form.arrays}
        reasons = {episode: reason for episode, reason in undescribed.items() if is_below[episode]}
        for kind in self.kinds:
            if at_the_top and kind.form.arrays and at_the_top.isdisjoint(kind.form.arrays):
                reasons.update(dict.fromkeys(kind.episodes.tolist(), "it has none of the arrays of the files above it"))
        return reasons

    @property
    def adds_subfolders(self) -> bool:
        """Whether files in subfolders follow the folder's own, without a pattern having asked for them."""
        return self.description.files is None and "/" not in self.file_names[0] and "/" in self.file_names[-1]

    def advice_on_subfolders(self) -> str:
        return "To leave the subfolders out, open it with files='*'." if self.adds_subfolders else ""

    def _refuse(self, episode: int, reason: str) -> None:
        fault = f"Cannot read {self.where(episode)}: {reason}."
        refusal = names.NoEpisodes(f"{fault} {names.ASK_INSPECT}", file=self.path_of(episode))
        refusal.fault = fault
        refusal.listing = self
        raise refusal

    def _note_what_is_not_there(self) -> None:
        empty = [episode for episode in np.flatnonzero(self.lengths == 0).tolist() if episode not in self.lost]
        reasons = self.left_out | {self.where(e).removeprefix(f"{self.folder}/"): "it has no steps" for e in empty}
        if reasons:
            listed = abridged((f"{name}, as {reason}" for name, reason in reasons.items()), 3)
            _log.warning("%s: %d of its episodes or files are left out: %s.", self.folder, len(reasons), listed)
        is_whole_folder = not any(self.groups) and self.description.files is None
        if is_whole_folder and (gaps := names.gaps_in(self.file_names)):
            self._note(f"{self.folder} has no {abridged(gaps)}, so the episodes after that have lower numbers here.")

    def _note(self, text: str) -> None:
        self.notes.append(text)
        _log.warning("%s", text)

    def kinds_with_steps(self) -> list[Kind]:
        return [kind for kind in self.kinds if self.lengths[kind.episodes].any()]

    def clocks_beside(self, name: str, episode: int) -> list[str]:
        kind = self.kinds[self.kind_of[episode]]
        return kind.clocks_beside(name, int(np.searchsorted(kind.episodes, episode)))

    def layout_of(self, episode: int) -> known.Layout:
        return self.kinds[self.kind_of[episode]].layout

    def path_of(self, episode: int) -> str:
        return self.paths[self.file_of.item(episode)]

    def file(self, episode: int) -> Location:
        return Local(self.path_of(episode))

    def file_name(self, episode: int) -> str:
        return self.file_names[self.file_of.item(episode)]

    def name(self, episode: int) -> str:
        return self._name_in_file(episode).removeprefix("data/") or os.path.splitext(self.file(episode).name)[0]

    def where(self, episode: int) -> str:
        name = self._name_in_file(episode)
        return f"{self.path_of(episode)} ({name})" if name else self.path_of(episode)

    def _name_in_file(self, episode: int) -> str:
        own_parts = self.description.own_parts(self.parts[episode]) if self.description.array_patterns else ()
        return "/".join(filter(None, [self.groups[episode], *own_parts]))

    def array_path(self, episode: int, address: str) -> str:
        return f"{self.groups[episode]}/{self.description.array_of(address, self.parts[episode])}"

    def layout_parts(self, episode: int) -> dict[str, str]:
        """What an episode's layout finds in its path and its arrays."""
        kind = self.kinds[self.kind_of.item(episode)]
        match = re.fullmatch(kind.layout.place, self.path_of(episode), re.DOTALL)
        return (match.groupdict() if match else {}) | kind.tagged_parts

    def _common_rate(self, contents: list[Contents]) -> float | None:
        """The frame rate of all files, or None if any does not give one."""
        file_with: dict[float | None, str] = {}
        for kind in filter(lambda kind: kind.form.arrays, self.kinds):
            for file in self.file_of[kind.episodes].tolist():
                file_with.setdefault(contents[file].fps or kind.layout.fps, self.paths[file])
        rates = [rate for rate in file_with if rate is not None]
        # Compared as they are shown, since 29.97 may be a float32 in one file and a float64 in another.
        if others := [rate for rate in rates if f"{rate:g}" != f"{rates[0]:g}"]:
            first = rates[0]
            other = others[0]
            raise DatasetError(
                f"{file_with[first]} has {first:g} fps, but {file_with[other]} has {other:g}, so a window of "
                "steps would span another time in each. Open the files of each rate as a list, and join the configs "
                "with gr.configs.mix.",
                file=file_with[other],
            )
        return float(rates[0]) if rates and None not in file_with else None

    def _splits(self, contents: list[Contents]) -> dict[str, np.ndarray]:
        every = np.arange(len(self.groups))
        by_path = list(map(names.split_of, self.file_names))
        if len(set(by_path)) == 1:  # The user has chosen these.
            by_path = ["train"] * len(by_path)
        elif not any(map(names.shows_splits, self.file_names)):
            counts = collections.Counter(split for split in by_path if split != "train")
            listed = abridged(f"{count} in {split!r}" for split, count in counts.items())
            _log.warning("%s: by their names, some files are not in the split 'train', but %s.", self.folder, listed)
        if set(by_path) == {"train"} and not any(each.masks for each in contents):
            return {"train": every}
        splits: dict[str, list[int]] = collections.defaultdict(list)
        for file, episodes in groups(self.file_of):
            masks = contents[file].masks
            if by_path[file] != "train" or not masks:
                splits[by_path[file]] += episodes.tolist()
                continue
            numbers = {self.groups[episode]: episode for episode in episodes.tolist()}
            held_out = {group for name in _HELD_OUT for group in masks.get(name, ())}
            for name, members in ({"train": numbers.keys() - held_out} | masks).items():
                splits[name] += sorted({numbers[group] for group in members if group in numbers})
            if strays := {group for members in masks.values() for group in members}.difference(contents[file].groups):
                self._note(f"{self.paths[file]}: mask/ names {abridged(sorted(strays))}, which it does not have.")
        return {name: np.array(splits[name], np.int64) for name in sorted(splits)} | {"all": every}
