import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot.sample_data.arm import arm_episode
from grain_robot.sample_data.rlds import write_rlds
from grain_robot.storage.paths import locate
from grain_robot.storage.ranges import coalesced
from tests.support import assert_same, having, join

RANGES = st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 60_000), st.integers(0, 2000)), max_size=30)


@given(RANGES)
def test_each_range_lies_in_one_request_which_fetches_little_else(ranges):
    requests = list(coalesced(ranges))
    assert sorted(number for _, numbers in requests for number in numbers) == list(range(len(ranges)))
    for (file, start, size), numbers in requests:
        inside = [ranges[number] for number in numbers]
        assert all(name == file and start <= at and at + count <= start + size for name, at, count in inside)
        assert size <= 4 * sum(count for _, _, count in inside) + 1024 * (len(inside) - 1)


def test_a_bucket_gives_the_same_bytes_even_past_a_files_end(fake):
    fake.objects["robots/a"] = data = np.random.default_rng(0).bytes(9000)
    ranges = [("a", at, 700) for at in (8500, 0, 600, 3000, 9500, 7000, 0)] + [("gone", 0, 5), ("gone", 5, 5)]
    *found, first, second = locate("s3://robots").read_ranges(ranges)
    assert found == [data[at : at + size] for _, at, size in ranges[:-2]]
    assert isinstance(first, FileNotFoundError) and isinstance(second, FileNotFoundError)


def test_frames_far_apart_keep_their_own_requests():
    assert len(list(coalesced([("a", 20_000 * frame, 20_000) for frame in (0, 5, 40, 42, 99)]))) == 5


def test_a_pooled_order_makes_a_request_for_many_samples(fake, tmp_path):
    episodes = [arm_episode(number, 400, (18, 32)) for number in range(4)]
    root = write_rlds(tmp_path / "droid", "droid", {"train": [episodes]})
    gr.convert(root, tmp_path / "store", num_workers=1)

    def epoch(path):
        config = having(gr.configs.droid(path), batch_size=8, num_epochs=1)
        return join(gr.make_loader(gr.experimental.pooled(config, lanes=8)))

    expected = epoch(root)
    assert_same(epoch(fake.upload(tmp_path / "store", "robots/store")), expected)
    assert len(fake.requests) < len(expected["valid"]) / 7
