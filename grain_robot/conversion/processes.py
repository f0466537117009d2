"""Maps shards over local processes.

They are started as `python -m`, not through multiprocessing, which would import the user's script again and so need a
`__main__` guard. Run as a module, this file is the worker.
"""

import collections
import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import IO, Any

import cloudpickle

from grain_robot.conversion.job import Job
from grain_robot.conversion.shard import convert_shard
from grain_robot.errors import ConfigError, Error

_EPISODE, _SHARD = "episode", "shard"


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def run_locally(job: Job, shards: Sequence[int], workers: int, episode_done: Callable[[], object]) -> None:
    if min(workers, len(shards)) <= 1:
        for shard in shards:
            convert_shard(job, shard, episode_done)
        return
    try:
        pickled = cloudpickle.dumps(job)
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(f"The source cannot be pickled for worker processes ({error}). Use num_workers=1.") from error
    waiting = collections.deque(shards)

    def drive(process: Any, replies: IO[bytes]) -> None:
        try:
            _send(process.stdin, pickled)
            with contextlib.suppress(IndexError):
                while True:
                    _send(process.stdin, waiting.popleft())
                    while (message := pickle.load(replies)) != _SHARD:
                        if isinstance(message, Error):
                            raise message
                        episode_done()
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise Error(
                f"A conversion worker died with exit code {process.wait()}. Run this again, with fewer workers if "
                "memory ran out; finished shards are kept."
            ) from error

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path)}
    processes = []
    with contextlib.ExitStack() as pipes, futures.ThreadPoolExecutor(workers) as pool:
        try:
            jobs = []
            for _ in shards[:workers]:
                reading, writing = os.pipe()  # Not stdout, where a user's source may print.
                command = [sys.executable, "-P", "-m", __name__, str(writing)]
                processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, pass_fds=[writing]))
                os.close(writing)
                jobs.append(pool.submit(drive, processes[-1], pipes.enter_context(os.fdopen(reading, "rb"))))
            for done in futures.as_completed(jobs):
                done.result()
        finally:
            for process in processes:
                process.kill()
            pool.shutdown()
            for process in processes:
                with contextlib.suppress(OSError), process:
                    pass  # Leaving the block closes its pipe and reaps it.


def _work() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends us.
    replies = os.fdopen(int(sys.argv[1]), "wb")
    orders: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                orders.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(1)  # The pipe has closed, so the parent is gone, however it ended.

    threading.Thread(target=listen, daemon=True).start()
    try:
        job = pickle.loads(orders.get())
        while True:
            convert_shard(job, orders.get(), lambda: _send(replies, _EPISODE))
            _send(replies, _SHARD)
    except Exception as error:
        _send(
            replies,
            error if isinstance(error, Error) else Error(f"A conversion worker failed:\n{traceback.format_exc()}"),
        )
    os._exit(1)


if __name__ == "__main__":
    _work()
