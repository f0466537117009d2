"""Words a column's fault for users: its file, field, episode and step."""

import contextlib
from collections.abc import Iterator

import numpy as np

from grain_robot.core.rows import block_of
from grain_robot.errors import DamagedRowError, describe
from grain_robot.sources.column import RowFault
from grain_robot.storage import documents
from grain_robot.storage.location import Location


@contextlib.contextmanager
def wording(dataset: str, starts: np.ndarray, field: str, rows: np.ndarray) -> Iterator[None]:
    """Raises a DamagedRowError in place of a RowFault among these rows. `starts` has each episode's first row."""
    try:
        yield
    except RowFault as fault:
        row = int(rows[fault.index])
        episode = int(block_of(starts, np.array(row)))
        if starts[episode] <= row + fault.offset < starts[episode + 1]:
            row += fault.offset
        step = row - int(starts[episode])
        file = str(fault.file or dataset)
        cause = fault.cause
        if isinstance(cause, DamagedRowError):
            raise DamagedRowError(
                file, cause.reason, cause.field, row, episode, step, cause.permanent
            ) from cause.__cause__
        reason = documents.explain(fault.file, cause) if isinstance(fault.file, Location) else describe(cause)
        is_permanent = not isinstance(cause, OSError)
        raise DamagedRowError(file, reason, field, row, episode, step, is_permanent) from cause
