"""An episode's lasting id, which is the same wherever the episode is found. Nothing here may change its result.

The id is a digest of what the episode itself holds: its length, its name, and some of its actions. A name alone would
not do, as every robomimic file has a `demo_0`. Pictures do not count, as a converted copy may have other ones. Paths
and places in a list do not count either. The rules go by an episode's metadata and not by its format, so that they
give the same id in a store that does not hold it.
"""

import bisect
import collections
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from grain_robot import threads
from grain_robot.core.field import Field, objects, step_bytes
from grain_robot.core.rows import block_of, expand, groups, starts_of
from grain_robot.errors import DamagedRowError, DatasetError
from grain_robot.sources.column import Column
from grain_robot.sources.info import SourceInfo

LASTING_ID = "lasting_id"  # The field that gives it, and the `on` that names episodes by it.
UNKNOWN = ""  # The id of an episode whose actions are too damaged to tell.

# Hidden metadata. A store holds the id, or the digest if its input was read shard by shard and twins were not known.
STORED_ID = "_lasting_id"
STORED_DIGEST = "_lasting_digest"
PART = "_part"  # Which of its recording's parts an episode is, if gaps have cut any recording of the dataset.
# A format may add these to an episode's facts, to spare reading its actions.
BOUNDS = "_bounds"  # For each of `telling_fields`, its lowest and highest values.
NAME_ONLY = "_name_only"

_NAMES = ("file_path", "episode_id", "episode_index", "name")
FACT_KEYS = (*_NAMES, "file", "length", "dataset_index", STORED_ID, STORED_DIGEST)
Facts: TypeAlias = Mapping[str, Any]  # Those of `FACT_KEYS` that an episode's metadata has.

_ACTIONS = ("action", "actions")
_PART_OF_ACTION = re.compile(r"actions?[/.].*")
_MOST_FIELDS = 64
_LARGEST_STEP = 4096  # bytes
_SAMPLED_STEPS = 16
_ROWS_AT_ONCE = 1 << 14


class Source(Protocol):
    """What ids need of an `EpisodeSource`."""

    @property
    def source_info(self) -> SourceInfo: ...

    @property
    def episode_lengths(self) -> np.ndarray: ...

    @property
    def episode_starts(self) -> np.ndarray: ...

    @property
    def _usual_fields(self) -> dict[str, Field]: ...

    def _read_by_column(self, name: str, rows: np.ndarray) -> np.ndarray: ...

    def _episode_facts(self) -> list[Facts]: ...

    def _lasting_ids(self, episodes: Sequence[int]) -> list[str]: ...


def ids_of(source: Source, episodes: Iterable[int] | None = None) -> list[str]:
    """The ids of these episodes, or of all."""
    if episodes is None:
        episodes = range(len(source.episode_lengths))
    return source._lasting_ids([int(episode) for episode in episodes])


def of_part(recording_id: str, part: int) -> str:
    """The first part has the recording's own id."""
    return f"{recording_id}-{part}" if part and recording_id != UNKNOWN else recording_id


def of_recording(episode_id: str) -> str:
    """The id that the parts of one recording share."""
    return episode_id.partition("-")[0]


class IdColumn(Column):
    """Gives each step its episode's id."""

    field = Field((), str)

    def __init__(self, source: Source) -> None:
        self._source = source

    def read(self, rows: np.ndarray) -> np.ndarray:
        episodes, places = np.unique(block_of(self._source.episode_starts, rows), return_inverse=True)
        return objects(ids_of(self._source, episodes))[places]


def as_name(value: Any) -> str:
    """One spelling for 7, 7.0 and "7", as tables and metadata differ in type."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def facts_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: metadata[key] for key in FACT_KEYS if metadata.get(key) is not None}


def telling_fields(fields: Mapping[str, Field]) -> list[str]:
    """The fields whose numbers go into an id: the actions, or all small numbers if there are none."""
    small = []
    for name, field in sorted(fields.items()):
        if field.kind == "array" and 0 < step_bytes(field) <= _LARGEST_STEP:
            small.append(name)
    whole_actions = [name for name in small if name in _ACTIONS]
    parts_of_actions = [name for name in small if _PART_OF_ACTION.fullmatch(name)]
    return (whole_actions or parts_of_actions or small)[:_MOST_FIELDS]


def digest_of_episode(facts: Facts, length: int, values: Mapping[str, np.ndarray]) -> str:
    """The digest of an episode that is at hand, with all the steps of each of its telling fields."""
    if not length or _goes_by_name(facts, list(values)):
        return _digest(facts, [])
    if is_lerobots(facts):
        bounds = [_bounds(steps) for steps in values.values()]
        if not are_limits(bounds):
            return _digest(facts, bounds, length)
    sampled = _sampled_steps(np.array(length))
    return _digest(facts, [steps[sampled] for steps in values.values()], length)


def are_limits(bounds: Sequence[np.ndarray]) -> bool:
    """Whether these look like the ends of a range of actions, such as -1 and 1, which many episodes may reach."""
    with np.errstate(over="ignore", invalid="ignore"):
        lowest, highest = np.concatenate([both.reshape(2, -1).astype(np.float32) for both in bounds], axis=1)
        is_limit = (lowest == -highest) | ((lowest == 0) & (highest % 1 == 0))
    moves = lowest != highest
    return bool(moves.any() and is_limit[moves].all())


def is_lerobots(facts: Facts) -> bool:
    return "episode_index" in facts and "length" in facts and not _is_hdf5s(facts)


def _is_hdf5s(facts: Facts) -> bool:
    return "file" in facts and "name" in facts


def _goes_by_name(facts: Facts, telling: Sequence[str]) -> bool:
    """MineStudio's names are unique, while its fields and lengths depend on the modalities that are opened."""
    if NAME_ONLY in facts or not telling:
        return True
    return "name" in facts and "file" not in facts and telling[0] not in _ACTIONS


def _name(facts: Facts, has_numbers: bool) -> str:
    """The names that count. A file may be renamed, and LeRobot renumbers its episodes when one is deleted."""
    if _is_hdf5s(facts):
        keys: Sequence[str] = ("name",) if has_numbers else ("file", "name")
    elif is_lerobots(facts):
        keys = () if has_numbers else ("episode_index", "length")
    else:
        keys = _NAMES
    return "/".join(as_name(facts[key]) for key in keys if key in facts)


def _sampled_steps(lengths: np.ndarray) -> np.ndarray:
    return (2 * np.arange(_SAMPLED_STEPS) + 1) * lengths[..., None] // (2 * _SAMPLED_STEPS)


def _bounds(steps: np.ndarray) -> np.ndarray:
    """LeRobot lists these for each episode in `meta/`, so its tables need not be fetched."""
    return np.stack([steps.min(axis=0), steps.max(axis=0)])


def _digest(facts: Facts, numbers: Sequence[np.ndarray], length: int = 0) -> str:
    content = b""
    for values in numbers:
        with np.errstate(over="ignore", invalid="ignore"):
            narrowed = values.astype("<f4") + np.float32(0)  # The sum makes -0 into 0.
        narrowed[np.isnan(narrowed)] = np.inf
        content += narrowed.tobytes()
    name = _name(facts, has_numbers=any(content))
    return hashed(f"{name}/{length}/".encode(errors="surrogatepass") + content)


def hashed(content: bytes) -> str:
    """It begins with letters, so that no spreadsheet takes it for a number."""
    return "ep" + hashlib.blake2b(content, digest_size=10).hexdigest()


class OwnIds:
    """Works out the ids of a source that shows no other source. It reads each episode once, and only if asked.

    Episodes of one dataset with the same digest are *twins*. The first has the digest as its id, and the others are
    told apart by their order. HDF5 has no twins: a folder must give the ids that its files give alone.
    """

    def __init__(self, source: Source) -> None:
        self._facts = source._episode_facts()
        self._telling = telling_fields(source._usual_fields)
        self._digests: dict[int, str] = {}
        self._ids: dict[int, str] = {}
        self._kin: list[list[int]] = []  # For each episode, all those that could be its twins, in order.
        self._twins: dict[tuple[int, str], dict[int, int]] = {}  # By family and digest, each episode's place.
        families: dict[object, list[int]] = collections.defaultdict(list)
        for episode, facts in enumerate(self._facts):
            if STORED_ID in facts:
                self._ids[episode] = facts[STORED_ID]
            elif STORED_DIGEST in facts:
                self._digests[episode] = facts[STORED_DIGEST]
            family = families[self._family(episode, int(source.episode_lengths[episode]))]
            family.append(episode)
            self._kin.append(family)

    def _family(self, episode: int, length: int) -> object:
        facts = self._facts[episode]
        if STORED_ID in facts or _is_hdf5s(facts):
            return episode
        if STORED_DIGEST in facts:
            return facts[STORED_DIGEST]
        if _goes_by_name(facts, self._telling):
            return as_name(facts.get("dataset_index")), _name(facts, has_numbers=False)
        return as_name(facts.get("dataset_index")), _name(facts, has_numbers=True), length

    def of(self, source: Source, episodes: Sequence[int]) -> list[str]:
        last_wanted: dict[int, int] = {}  # by the first episode of a family
        for episode in sorted(episodes):
            if episode not in self._ids:
                last_wanted[self._kin[episode][0]] = episode
        pending = []
        for last in last_wanted.values():
            family = self._kin[last]
            # A family gets its ids in order, so those that have none are its last ones.
            start = bisect.bisect_left(family, True, key=lambda episode: episode not in self._ids)
            pending += family[start : bisect.bisect_right(family, last)]
        pending.sort()
        self._find_digests(source, [episode for episode in pending if episode not in self._digests])
        for episode in pending:
            self._ids[episode] = self._id_among_twins(episode)
        return [self._ids[episode] for episode in episodes]

    def _id_among_twins(self, episode: int) -> str:
        digest = self._digests[episode]
        twins = self._twins.setdefault((self._kin[episode][0], digest), {})
        earlier = twins.setdefault(episode, len(twins))
        if digest == UNKNOWN or not earlier:
            return digest
        facts = self._facts[episode]
        number = facts["episode_index"] if is_lerobots(facts) else earlier
        return hashed(f"{digest}/{as_name(number)}".encode())

    def _find_digests(self, source: Source, episodes: Sequence[int]) -> None:
        to_sample = []
        to_bound = []
        for episode in episodes:
            facts = self._facts[episode]
            length = int(source.episode_lengths[episode])
            if not length or _goes_by_name(facts, self._telling):
                self._digests[episode] = _digest(facts, [])
            elif BOUNDS in facts:
                self._digests[episode] = _digest(facts, facts[BOUNDS], length)
            elif is_lerobots(facts):
                to_bound.append(episode)
            else:
                to_sample.append(episode)
        for piece in threads.pieces(len(to_sample), _ROWS_AT_ONCE // _SAMPLED_STEPS):
            self._read_around_damage(source, np.array(to_sample[piece]))
        whole = np.array(to_bound, np.int64)
        for _, places in groups(starts_of(source.episode_lengths[whole])[:-1] // _ROWS_AT_ONCE):
            self._read_around_damage(source, whole[places])

    def _read_around_damage(self, source: Source, episodes: np.ndarray) -> None:
        try:
            self._read(source, episodes)
        except DatasetError as error:
            if len(episodes) > 1:
                for half in np.array_split(episodes, 2):
                    self._read_around_damage(source, half)
            elif is_lasting_damage(error, source, int(episodes[0])):
                self._digests[int(episodes[0])] = UNKNOWN
            else:
                raise

    def _read(self, source: Source, episodes: np.ndarray) -> None:
        lengths = source.episode_lengths[episodes]
        first_rows = source.episode_starts[episodes]
        is_read_whole = is_lerobots(self._facts[episodes[0]])
        if is_read_whole:
            rows = expand(first_rows, lengths)
            edges = starts_of(lengths).tolist()
        else:
            rows = (first_rows[:, None] + _sampled_steps(lengths)).ravel()
            edges = list(range(0, len(rows) + 1, _SAMPLED_STEPS))
        columns = [source._read_by_column(name, rows) for name in self._telling]
        for place, episode in enumerate(episodes.tolist()):
            numbers = [column[edges[place] : edges[place + 1]] for column in columns]
            facts = self._facts[episode]
            length = int(lengths[place])
            if is_read_whole:
                values = dict(zip(self._telling, numbers, strict=True))
                self._digests[episode] = digest_of_episode(facts, length, values)
            else:
                self._digests[episode] = _digest(facts, numbers, length)


def is_lasting_damage(error: DatasetError, source: Source, episode: int) -> bool:
    """False for a failure of the disk or the network, which must not decide what becomes of an episode."""
    return episode in source.source_info.lost or (isinstance(error, DamagedRowError) and error.permanent)
