import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grain_robot as gr
from grain_robot.core.tree import flatten
from grain_robot.pipeline.unseen import Unseen
from tests.support import assert_same, having

R, T = gr.recipes, gr.transforms


class Cameras(gr.sources.EpisodeSource):
    """Counts the pictures read. None of them is black."""

    def __init__(self, names):
        super().__init__(dict.fromkeys(names, gr.sources.Field((4, 4, 3), np.uint8, "image")), [150, 50])
        self.count = 0

    def read(self, field, rows):
        self.count += len(rows)
        return np.broadcast_to((rows + ord(field) - 90).astype(np.uint8)[:, None, None, None], (len(rows), 4, 4, 3))


def robot(names="abc", *transforms):
    config = gr.configs.chunks(Cameras(names), dict.fromkeys(names, 0))
    return having(config, transforms=transforms, batch_size=64, num_threads=1)


def read_and_shown(config):
    sources = [member.path for member in config.get("configs", [config])]
    batch = flatten(gr.make_loader(config).batch(0))
    shown = sum(int(value.any(axis=(1, 2, 3)).sum()) for value in batch.values() if value.ndim == 4)
    return sum(source.count for source in sources), shown


STAGES = [
    T.Dropout("a", 0.5),
    T.Dropout(["b", "c"], 0.3),
    T.Choose(["a", "b"]),
    T.Choose(["c", "b", "a"], weights=[0, 1, 2]),
    T.RandomCrop(["a", "b"]),
    T.ColorJitter("c", contrast=0),
    T.Rename({"a": "b", "b": "a"}),
    T.FillCamera("c", "a"),
]
LAST = [T.Choose(["a", "c"], "a"), T.Dropout("c", 0.5), T.Choose(["a", "b", "c"], "one", [1, 2, 3])]


@given(st.lists(st.sampled_from(STAGES), max_size=4), st.sampled_from(LAST), st.integers(0, 5), st.integers(0, 9))
def test_only_the_pictures_that_are_seen_are_read_and_the_batch_is_the_same(stages, last, own_count, seed):
    def mixture():
        first = robot("abc", *stages[:own_count])
        config = gr.configs.mix([first, robot("ab")], [1, 1], fill_missing=True)
        return having(config, transforms=(*stages[own_count:], last), seed=seed, batch_size=64, num_threads=1)

    read, shown = read_and_shown(mixture())
    assert read == shown
    spared = gr.make_loader(mixture()).batch(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Unseen, "if_any", lambda steps: None)
        assert_same(spared, gr.make_loader(mixture()).batch(0))


def test_a_chain_spares_a_camera_that_is_dropped_before_a_later_reader():
    source = Cameras("ab")
    chain = R.anchors(source).shuffle().map(R.Chunk("a")).random_map(T.Dropout("a", 0.5)).map(R.Chunk("b"))
    kept = chain.take(np.arange(64))["present"]["a"].sum()
    assert source.count == 64 + kept < 120


def test_a_function_that_comes_first_sees_every_picture():
    config = robot("a", lambda batch: {**batch, "brightness": batch["a"].mean(axis=(1, 2, 3))}, T.Dropout("a", 0.5))
    batch = gr.make_loader(config).batch(0)
    assert batch["brightness"].all() and not batch["present"]["a"].all()


def test_choose_takes_no_camera_that_a_flag_says_is_missing():
    flag = R.Computed("has_a", lambda plan: plan.steps % 2 == 0, gr.sources.Field((), bool))
    config = robot("ab", T.FillCamera("a", "b", present="has_a"), T.Choose(["a", "b"], "one"))
    batch = gr.make_loader(having(config, recipe=R.Recipe(readers=[flag]))).batch(0)
    assert batch["one"].all() and batch["camera_masks"]["one"].all()


def test_a_resized_window_is_the_same_where_it_is_kept_also_in_a_pooled_order(data):
    camera = "observation/wrist_image_left"
    plain = gr.configs.chunks(data.droid, {camera: [-1, 0]}, image_size=(16, 16))
    for order in (lambda config: config, lambda config: gr.experimental.pooled(config, 2, 32)):
        expected = flatten(gr.make_loader(order(plain)).batch(0))[camera]
        dropping = order(
            having(
                gr.configs.chunks(data.droid, plain.windows, image_size=(16, 16)), transforms=[T.Dropout(camera, 0.5)]
            )
        )
        with iter(gr.make_loader(dropping)) as it:
            batch = flatten(next(it))
        expected[~batch[f"present/{camera}"]] = 0
        assert (batch[camera] == expected).all() and expected.any()


@pytest.mark.parametrize(
    "early", [R.Chunk("a", window=[-60]), R.Chunk("a", window=[0], at=lambda plan: plan.steps - 60)]
)
def test_choose_takes_no_window_that_is_all_padding(early):
    config = having(gr.configs.chunks(Cameras("ab"), {"b": [0]}), recipe=R.Recipe(readers=[early]))
    batch = gr.make_loader(having(config, transforms=[T.Choose(["a", "b"], "one")], batch_size=200)).batch(0)
    assert batch["masks"]["one"].all() and batch["one"].all()


def test_a_choice_that_cannot_know_what_was_dropped_gets_every_picture(monkeypatch):
    config = robot("abc", T.Dropout("a", 0.5), T.Drop("present"), T.Choose(["a", "b", "c"], "one"))
    spared = gr.make_loader(config).batch(0)
    monkeypatch.setattr(Unseen, "if_any", lambda steps: None)
    assert_same(spared, gr.make_loader(config).batch(0))


def test_a_window_that_is_not_chosen_is_not_read():
    source = Cameras("ab")
    config = gr.configs.chunks(source, {"a": [0], "b": [0]}, image_size=(2, 2))
    gr.make_loader(having(config, transforms=[T.Choose(["a", "b"], "one")], num_threads=1)).batch(0)
    assert source.count == 32
