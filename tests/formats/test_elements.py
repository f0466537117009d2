import io
import json
import pickle

import grain
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import ExifTags, Image

import grain_robot as gr
from tests.support import assert_same, difference, everything, flip, having, join, restored, take

R, T = gr.recipes, gr.transforms


def picture(number, height=20, width=30):
    rows, columns = np.mgrid[:height, :width]
    return np.stack([rows * 200 // height, columns * 200 // width, np.full_like(rows, 10 + 5 * number)], -1).astype(
        "u1"
    )


def file_of(pixels, kind="JPEG", mode="RGB", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(buffer, kind, quality=98, **options)
    return buffer.getvalue()


def captions(count=10, **changed):
    elements = [
        {"image": file_of(picture(n)), "text": f"no. {n}", "more": {"score": n, "box": [n, 0.5]}} for n in range(count)
    ]
    for name, change in changed.items():
        number = int(name.removeprefix("at_"))
        elements[number] = elements[number] | change if isinstance(change, dict) else change
    return elements


def config_of(elements, **settings):
    windows = {"image": 0, "text": 0, "more/box": 0, "more/score": 0}
    return having(gr.configs.chunks(elements, windows, image_size=(16, 16)), **settings)


def test_elements_are_episodes_of_one_step():
    source = gr.open_source(grain.MapDataset.source(captions()))
    assert source.episode_lengths.tolist() == [1] * 10
    assert {name: str(field) for name, field in source.fields.items()} == {
        "image": "image uint8[20, 30, 3]",
        "more/box": "array float64[2]",
        "more/score": "array int64[]",
        "text": "text str[]",
    }
    assert source[7]["text"] == "no. 7" and difference(source[7]["image"], picture(7)).mean() < 2
    assert len(gr.open_source([captions(), source], "train[50%:]")) == 10


def turned(pixels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file_of(np.rot90(pixels).copy(), exif=exif)


FORMS = {
    "array": lambda pixels, _: pixels,
    "rgba": lambda pixels, _: np.dstack([pixels, pixels[..., :1]]),
    "jpeg": lambda pixels, _: file_of(pixels),
    "bytearray": lambda pixels, _: bytearray(file_of(pixels)),
    "cmyk": lambda pixels, _: file_of(pixels, mode="CMYK"),
    "turned": lambda pixels, _: turned(pixels),
    "png": lambda pixels, _: file_of(pixels, "PNG", "RGBA"),
    "webp": lambda pixels, _: file_of(pixels, "WEBP"),
    "pillow": lambda pixels, _: Image.open(io.BytesIO(file_of(pixels, "PNG"))),
    "hugging face": lambda pixels, _: {"bytes": file_of(pixels), "path": "gone.jpg"},
    "path": lambda pixels, file: file.write_bytes(file_of(pixels)) and file,
    "path as text": lambda pixels, file: file.write_bytes(file_of(pixels)) and str(file),
}


@pytest.mark.parametrize("form", FORMS)
def test_pictures_of_any_form_and_size_are_resized_as_a_camera_of_that_size_is(form, tmp_path):
    pictures = [picture(0, 40, 20), picture(1, 16, 16), picture(2, 12, 64)]
    elements = [{"image": FORMS[form](pixels, tmp_path / f"{n}.JPG")} for n, pixels in enumerate(pictures)]
    found = everything(gr.configs.chunks(elements, {"image": 0}, image_size=(16, 16)))["image"]
    for pixels, image in zip(pictures, found, strict=True):
        alone = gr.serving(gr.configs.chunks([{"image": pixels}], {"image": 0}, image_size=(16, 16)))
        expected = alone.inputs({"image": pixels})["image"]
        assert difference(image, expected).mean() < 2 and (image.any(axis=2) == expected.any(axis=2)).all()
    with pytest.raises(gr.ConfigError, match="Give it an image_size"):
        gr.make_loader(gr.configs.chunks(elements, {"image": 0}))


def test_a_rare_picture_of_another_size_or_in_grey_needs_only_an_image_size():
    elements = [{"image": picture(0)} for _ in range(200)]
    elements[1] = {"image": file_of(picture(1, 60, 15), mode="L")}
    odd = everything(gr.configs.chunks(elements, {"image": 0}, image_size=(16, 16)))["image"][1]
    assert odd.any(axis=(0, 2)).tolist() == [False] * 6 + [True] * 4 + [False] * 6
    with pytest.raises(gr.DatasetError, match=r"element 1 has uint8\[60, 15, 3\].* image_size"):
        everything(gr.configs.chunks(elements, {"image": 0}))


def records(file, elements):
    writer = ArrayRecordWriter(str(file), "group_size:1")
    for element in elements:
        writer.write(pickle.dumps(element))
    writer.close()
    return grain.MapDataset.source(grain.sources.ArrayRecordDataSource(str(file)))


def test_array_record_shards_resumes_and_runs_in_workers(tmp_path):
    source = records(tmp_path / "captions.array_record", captions()).map(pickle.loads)
    config = config_of(source, batch_size=4)
    expected = take(config_of(captions(), batch_size=12), 1)
    with iter(gr.make_loader(config)) as it:
        first = next(it)
        state = json.loads(json.dumps(it.get_state()))
    hosts = [
        iter(gr.make_loader(config_of(source, batch_size=8, num_workers=host), None, host, 2)) for host in range(2)
    ]
    for host in hosts:
        host.set_state(state)
    assert_same(join([first, *map(next, hosts)]), expected)
    hosts[1].close()


def test_a_state_notices_other_captions():
    config = gr.configs.chunks([{"text": "a"}, {"text": "b"}], {"text": 0})
    state = iter(gr.make_loader(config)).get_state()
    with pytest.raises(gr.StateError, match="other data in text"):
        restored(having(config, path=[{"text": "b"}, {"text": "a"}]), state)


def test_an_element_is_read_once_for_all_its_fields():
    asked = []
    source = grain.MapDataset.source(captions(100)).map(lambda element: asked.append(element["text"]) or element)
    everything(config_of(source, num_threads=1, batch_size=100))
    assert len(asked) == 100


def test_weights_and_filters_take_its_fields():
    config = config_of(captions(), filters=[T.Keep("more/score", lambda score: score < 3)])
    rows = take(having(config, recipe=R.Recipe(sampler=R.Weighted("more/score"))), 4)
    assert set(rows["text"]) == {"no. 1", "no. 2"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"more": {"score": 4, "box": [1, 2, 3]}},
            r"'more/box' .* element 4 has int64\[3\], and element 0 has float64\[2\]",
        ),
        ({"more": {"box": [1, 2]}}, "'more/score' .* element 4 has no such value, and element 0 has int64"),
        ({"text": 7}, r"'text' .* element 4 has int64\[\], and element 0 has str"),
        ({"text": None}, "'text' .* element 4 has no such value"),
        ({"image": file_of(picture(4))[:400]}, "'image' at episode 4"),
        ({"image": file_of(picture(4), "PNG")[:50]}, "'image' at episode 4"),
        ({"image": b"<html>404"}, "'image' at episode 4.* no image"),
        ({"image": np.zeros((20, 30, 3))}, "'image' at episode 4.* float64"),
        (None, "episode 4.* it is None"),
    ],
)
def test_an_element_that_disagrees_or_is_damaged_is_named_and_on_damage_passes_it(change, message):
    elements = captions(at_4=change)
    with pytest.raises(gr.DamagedRowError, match=message):
        everything(config_of(elements))
    rows = everything(config_of(elements, recipe=R.Recipe(on_damage="mask", max_damage=1)))
    assert rows["origin/episode"].tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9]


def test_a_damaged_record_is_damage_even_the_first(tmp_path):
    file = tmp_path / "captions.array_record"
    records(file, captions())
    flip(file, at=400)
    source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(str(file))).map(pickle.loads)
    assert len(everything(config_of(source, recipe=R.Recipe(on_damage="mask", max_damage=1)))["text"]) == 9


def test_a_bug_in_the_users_function_is_no_damage():
    source = grain.MapDataset.source(captions(200)).map(lambda e: e["typo"] if e["text"] == "no. 1" else e)
    with pytest.raises(KeyError, match="element 1 of"):
        everything(config_of(source, recipe=R.Recipe(on_damage="mask")))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (grain.MapDataset.source([b"raw"]), "not a dict. Give the function that parses it"),
        (grain.MapDataset.source([{"text": "a"}]).repeat(), "leave out its repeat"),
        (grain.MapDataset.source([{"text": "a"}])[:0], "has no elements"),
        ({"train": [{"text": "a"}]}, "one of its entries"),
        ([{"text": [{"from": "user"}], "id": 1}], "'text' cannot be a field: in element 0, it holds a dict"),
    ],
)
def test_what_is_no_such_source_is_refused(source, message):
    with pytest.raises(gr.Error, match=message):
        gr.make_loader(gr.configs.chunks(source, {"text": 0}))


def test_a_hugging_face_dataset_decodes_only_the_pictures_that_are_read(monkeypatch):
    datasets = pytest.importorskip("datasets", reason="datasets is not installed")
    elements = captions(at_3={"image": file_of(picture(3, 50, 10))})
    table = datasets.Dataset.from_list(elements).cast_column("image", datasets.Image())
    monkeypatch.setattr(datasets.Image, "decode_example", None)
    for given in (table, table.with_format("torch")):
        assert_same(everything(config_of(given)), everything(config_of(elements)))


def test_a_converted_copy_gives_the_same_stream(tmp_path):
    elements = captions(at_3={"image": file_of(picture(3, 50, 10))})
    gr.convert(elements, tmp_path / "store", num_workers=1)
    state = iter(gr.make_loader(config_of(elements))).get_state()
    copy = config_of(tmp_path / "store", frame_cache=tmp_path / "frames")
    assert_same(next(restored(copy, state)), take(config_of(elements), 1))


def test_convert_keeps_files_and_fits_pictures_of_any_size(tmp_path):
    elements = captions(3, at_1={"image": picture(1, 50, 10)})
    gr.convert(elements, tmp_path / "kept", num_workers=1)
    gr.convert(elements, tmp_path / "fitted", (15, 15), num_workers=1)
    assert gr.open_source(tmp_path / "kept").read_encoded("image", np.array([2])) == [elements[2]["image"]]
    assert [step["image"].shape for step in gr.open_source(tmp_path / "fitted")] == [
        (10, 15, 3),
        (15, 3, 3),
        (10, 15, 3),
    ]


def ids_in(elements):
    source = gr.open_source(elements)
    return source.read("lasting_id", np.arange(len(source))).tolist()


VALUES = {
    "text": lambda number: f"no. {number}",
    "large numbers": lambda number: 2**60 + number,
    "no field": lambda number: [{"role": "user", "says": number}],
    "file": lambda number: file_of(picture(number), "PNG"),
    "array": picture,
    "pillow": lambda number: Image.fromarray(picture(number)),
}


@pytest.mark.parametrize("kind", VALUES)
def test_an_elements_id_goes_by_its_values_and_not_by_its_place(kind):
    ids = ids_in([{"value": VALUES[kind](number), "label": 1} for number in range(6)])
    assert len(set(ids)) == 6
    others = [{"label": 1, "value": VALUES[kind](number), "rare": None} for number in (5, 2, 2, 0)]
    others[-1]["rare"] = 0.5
    assert ids_in(others)[:3] == [ids[5], ids[2], ids[2]]


def test_annotations_of_other_captions_are_refused(tmp_path):
    cats, dogs = ([{"caption": f"{animal} {n % 3}"} for n in range(4)] for animal in ("cat", "dog"))
    gr.annotate(gr.configs.chunks(cats, {"caption": 0}), lambda batch: {"echo": batch["caption"]}, tmp_path / "echo")

    def joined(elements):
        return having(gr.configs.chunks(elements, {"caption": 0, "echo": 0}), derived=[T.Join(tmp_path / "echo")])

    assert everything(joined(cats[::-1]))["echo"].tolist() == ["cat 0", "cat 2", "cat 1", "cat 0"]
    with pytest.raises(gr.ConfigError, match="made from other data"):
        gr.make_loader(joined(dogs))


def test_only_a_damaged_element_has_no_id_and_no_picture_is_opened_for_one(tmp_path):
    assert [bool(own) for own in ids_in(captions(3, at_1="no dict"))] == [True, False, True]
    (tmp_path / "0.png").write_bytes(file_of(picture(0), "PNG"))
    assert len(set(ids_in([{"image": tmp_path / f"{number}.png"} for number in range(3)])) - {""}) == 3


def test_an_elements_id_stays_what_stored_splits_and_annotations_have():
    element = {"text": "café", "box": [1, 0.5], "file": b"ab", "image": np.ones((2, 2, 3), np.uint8)}
    assert ids_in([element]) == ["epf8ce0019bfbbf469bd29"]
