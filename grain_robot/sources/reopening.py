"""How a source travels to another process: as what opens it again, and as what must be found there."""

from collections.abc import Callable
from typing import Any

from grain_robot.errors import DatasetError
from grain_robot.storage.snapshot import CHANGED


def reopen(name: str, identity: str, open_source: Callable[..., Any], *given: Any) -> Any:
    """What a source unpickles with. The source that is opened must have this `_identity`."""
    try:
        source = open_source(*given)
    except (DatasetError, OSError) as error:
        raise DatasetError(f"The data at {name} is out of reach, or {CHANGED}. {error}") from error
    if source._identity != identity:
        raise DatasetError(f"The data at {name} {CHANGED}.")
    return source
