"""Counts of what happened while one batch was made, which travel with it to the iterator's metrics."""

import collections
import threading


class Tally:
    """The threads that work on a batch share one."""

    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def add(self, name: str, count: int = 1) -> None:
        with self._lock:
            self.counts[name] += count
