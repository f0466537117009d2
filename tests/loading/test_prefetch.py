import threading

from grain_robot import threads
from grain_robot.loading.prefetch import Prefetch


def test_the_first_result_gets_every_thread_and_the_next_start_without_being_asked_for():
    both, began, last_began = threading.Barrier(2, timeout=30), [], threading.Event()

    def make(number):
        began.append(number)
        if number == 0:
            threads.for_each(lambda _: both.wait(), range(2))
            return list(began)
        if number == 2:
            last_began.set()
        return number

    prefetch = Prefetch(make, range(9), size=2, depth=3)
    assert last_began.wait(30)
    assert prefetch.peek() == [0]
    prefetch.close()
    assert sorted(began) == [0, 1, 2]
