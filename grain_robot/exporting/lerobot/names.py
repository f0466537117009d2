"""The names that fields get in a LeRobot dataset, whose policies find their inputs by name."""

import re
from collections.abc import Mapping

from grain_robot.core.field import Field
from grain_robot.errors import ConfigError

COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")  # Every LeRobot dataset has these.
_RESERVED = (*COUNTERS, "task", "language_persistent", "language_events")
_CAMERAS = "observation.images."
_OBSERVATION = re.compile(r"(observations?|obs)\.")
_GROUPS_OF_CAMERA = re.compile(r"(observation\.)?(images?\.)?")
# A name that policies read, and the names that mean the same. It is given only if exactly one field has any of them.
_SYNONYMS = {
    "action": ("actions",),
    "observation.state": ("state", "qpos", "proprio", "observation.qpos", "observation.proprio"),
}


def feature_names(fields: Mapping[str, Field], is_lerobot: bool) -> dict[str, str]:
    """Each field's name as a feature. Those of a dataset that was LeRobot's already stay as they are."""
    names = {}
    for field_name, field in fields.items():
        name = field_name.strip("/").replace("/", ".")
        if not is_lerobot:
            name = _as_policies_expect(name, field)
        names[field_name] = f"source.{name}" if name in _RESERVED else name
    for usual, synonyms in _SYNONYMS.items():
        meant = [field for field, name in names.items() if name in (usual, *synonyms) and fields[field].kind == "array"]
        if len(meant) == 1 and not is_lerobot:
            names[meant[0]] = usual
    _require_distinct(names)
    return names


def _as_policies_expect(name: str, field: Field) -> str:
    if prefix := _OBSERVATION.match(name):
        name = f"observation.{name[prefix.end() :]}"
    if field.kind == "image":
        return _CAMERAS + _GROUPS_OF_CAMERA.sub("", name, count=1)
    return name


def _require_distinct(names: Mapping[str, str]) -> None:
    field_of_name: dict[str, str] = {}
    for field, name in names.items():
        if not name.strip(".") or "\0" in name:  # A camera's name is also that of a folder.
            raise ConfigError(f"LeRobot cannot hold a field called {field!r}. Leave it out with fields=.")
        if field_of_name.setdefault(name, field) != field:
            raise ConfigError(
                f"The fields {field_of_name[name]!r} and {field!r} would both be {name!r} in LeRobot. Leave one out "
                "with fields=, and give it another name with gr.transforms.Derive."
            )
