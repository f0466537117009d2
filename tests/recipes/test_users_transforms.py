import dataclasses

import grain
import numpy as np
import pytest

import grain_robot as gr
from tests.support import Numbers, everything, having, rows_config, take

R, T = gr.recipes, gr.transforms


def windows(*transforms):
    return having(gr.configs.chunks(Numbers([9]), {"row": [0, 1, 2], "image": 0}), transforms=transforms)


@dataclasses.dataclass
class PlainMap(grain.transforms.Map):
    function: object

    def map(self, element):
        return element | {"row": self.function(element["row"])}


def test_a_plain_map_that_was_written_for_one_sample_is_refused():
    relative = PlainMap(lambda rows: rows - rows[0])
    with pytest.raises(gr.ConfigError, match="other values of row alone.*PerSample"):
        gr.make_loader(windows(relative))
    assert everything(windows(T.PerSample(relative.map)))["row"][3].tolist() == [0, 1, 2]
    assert everything(windows(PlainMap(lambda rows: rows - rows[:, :1])))["row"][3].tolist() == [0, 1, 2]


def test_a_plain_map_that_fails_on_one_sample_is_compared_on_two_halves():
    with pytest.raises(gr.ConfigError, match="PerSample"):
        gr.make_loader(windows(PlainMap(lambda rows: rows - rows[1])))


def test_a_function_that_needs_the_real_batch_size_is_tried_on_that():
    def fold(batch):
        return {"row": batch["row"].reshape(2, 3, 3).reshape(6, 3).squeeze()}

    assert take(having(windows(fold, T.Cast(["row"], "f4")), batch_size=6), 1)["row"].shape == (6, 3)


def test_a_subclass_may_accept_what_its_base_class_refuses():
    class CropFloats(T.RandomCrop):
        def apply(self, batch, keys):
            return super().apply(self._call(batch), keys)

        def _call(self, batch):
            return batch | {"image": batch["image"].astype("u1")}

    assert take(windows(T.Cast(["image"], "f4"), CropFloats("image")), 1)["image"].dtype == "u1"


def test_a_plain_map_that_draws_from_a_generator_still_runs_with_a_warning(caplog):
    rng = np.random.default_rng(0)
    assert take(windows(PlainMap(lambda rows: rows + rng.random(rows.shape))), 1)["row"].dtype == float
    assert "cannot resume exactly" in caplog.text


def test_a_function_is_tried_only_if_something_needs_its_spec_and_then_with_blank_images():
    seen = []

    def watch(batch):
        seen.append(batch["image"].copy())
        return batch

    loader = gr.make_loader(windows(T.Drop(["row"]), watch))
    assert not seen
    assert loader.element_spec == loader.element_spec and len(seen) == 1
    gr.make_loader(windows(watch, T.Drop(["row"])))
    assert [(each.shape, each.any()) for each in seen] == [((1, 2, 2, 3), False)] * 2


def test_a_function_that_fails_on_blank_images_is_tried_on_real_ones():
    def inverse(sample):
        return {"inverse": 1 / int(sample["image"].max())}

    config = having(windows(T.PerSample(inverse), T.Cast(["inverse"], "f4")), filters=T.Trim(1))
    assert everything(config)["inverse"][3] == 0.25


class First(T.Transform):
    def __init__(self, shape=()):
        self.shape = shape

    def with_spec(self, spec):
        return self, {**spec, "first": R.KeySpec(gr.sources.Field(self.shape, np.int64))}

    def apply(self, batch):
        self.has_run = True
        return batch | {"first": batch["row"][:, 0]}


def test_a_transform_that_declares_its_spec_is_not_tried_but_is_held_to_it():
    first = First()
    loader = gr.make_loader(windows(first, T.PadDimensions("first", 2)))
    assert loader.element_spec["first"].shape == (32, 2) and "has_run" not in vars(first)
    with pytest.raises(gr.ConfigError, match=r"with_spec\(\) declared: 'first' is int64\[\], not int64\[4\]"):
        take(windows(First((4,))), 1)


def test_a_subclass_of_ours_that_changes_apply_is_tried():
    class RenameAndCount(T.Rename):
        def apply(self, batch):
            return super().apply(batch) | {"count": batch["masks/row"].sum(axis=1)}

    assert everything(windows(RenameAndCount({"row": "x"}), T.Select(["count"])))["count"][-3:].tolist() == [3, 2, 1]


def clear_in_place(batch):
    batch["valid"][:] = False
    return batch


@pytest.mark.parametrize(
    "transform",
    [
        lambda batch: batch | {"valid": batch["row"][:, 0] > 3},
        clear_in_place,
        T.PerSample(lambda sample: sample | {"origin": {"step": 0}}),
        T.AddNoise("origin/step", 1),
    ],
)
def test_no_transform_changes_valid_or_origin(transform):
    with pytest.raises(gr.ConfigError, match="belongs to the loader"):
        take(windows(transform), 1)


@pytest.mark.parametrize("where", ["transform", "per sample", "reader"])
def test_a_stop_iteration_from_a_users_code_does_not_end_the_run(where):
    def ended(_):
        return next(iter(()))

    config = rows_config([9], transforms={"transform": ended, "per sample": T.PerSample(ended)}.get(where))
    config.recipe = R.Recipe(readers=[R.Chunk("x", "row", at=ended)] if where == "reader" else [])
    plain = gr.make_dataset(rows_config([9], num_epochs=1))
    under_grain = (
        gr.make_loader(rows_config([9])).map(ended),
        plain.filter(T.Where(ended)),
        plain.filter(bool).map(R.Chunk("x", "row", at=ended)),
    )
    for batches in (gr.make_loader(config), gr.make_dataset(config), gr.make_dataset(config).batch(2), *under_grain):
        with pytest.raises(gr.ConfigError, match="raised StopIteration"):
            next(iter(batches), None)


@dataclasses.dataclass
class Draw(T.RandomTransform):
    into: str

    def apply(self, batch, keys):
        return batch | {self.into: keys.uniform("draw")}


class NamedDraw(Draw):
    def draw_name(self):
        return f"draw {self.into}"


def test_transforms_of_one_class_keep_their_draws_once_they_are_named(caplog):
    both = take(windows(NamedDraw("b"), NamedDraw("a")), 1)
    assert (both["a"] == take(windows(NamedDraw("a")), 1)["a"]).all() and (both["a"] != both["b"]).all()
    assert not caplog.text
    take(windows(Draw("b"), Draw("a")), 1)
    assert "2 random transforms draw under the name 'Draw'" in caplog.text and "draw_name()" in caplog.text
