"""What the tests of exporting share."""

import json

import av
import numpy as np

import grain_robot as gr
from grain_robot.exporting.lerobot.names import COUNTERS, feature_names
from grain_robot.sources import Field
from tests.writers import pictures

# For each format, its name in the fixture `data`, and the field or metadata with its task.
FORMATS = {
    "droid": "language_instruction",
    "store": "language_instruction",
    "pusht": None,
    "umi": None,
    "aloha": None,
    "robomimic": "language_instruction",
    "lerobot": "task",
    "minestudio": None,
    "bags": "task.data",
}


class Arrays(gr.sources.EpisodeSource):
    """Arrays of four axes are images, unless `declared` says otherwise."""

    def __init__(self, lengths, arrays, fps=10, declared=(), metadata=None):
        self.arrays = {name: np.asarray(values) for name, values in arrays.items()}
        self.metadata = metadata or [{}] * len(lengths)
        fields = dict(declared)
        for name, values in self.arrays.items():
            if name not in fields:
                fields[name] = Field(values.shape[1:], values.dtype, "image" if values.ndim == 4 else "array")
        super().__init__(fields, lengths, fps)

    def read(self, field, rows):
        return self.arrays[field][rows]

    def episode_metadata(self, episode):
        return self.metadata[episode]


def export(src, dst, **options):
    gr.convert(src, dst, **{"format": "lerobot", "num_workers": 1, **options})
    return gr.open_source(dst, "all")


def numbered_frames(lengths):
    return np.concatenate([pictures.frames(episode, length, (64, 96)) for episode, length in enumerate(lengths)])


def with_a_rate(path):
    source = gr.open_source(path, "all")
    return source if source.fps else gr.open_source(path, "all", stored_fps=15)


def everything_of(source, name):
    return source.read(name, np.arange(len(source)))


def meta(root, name="info"):
    return json.loads((root / f"meta/{name}.json").read_text())


def tasks_of(source, name):
    if name in source.fields:
        return everything_of(source, name).tolist()
    return np.repeat([text or "" for text in source.metadata_column(name or "")], source.episode_lengths).tolist()


def pairs_of_names(source):
    """Each field that an export has as a feature, with its name there."""
    is_lerobot = "episode_index" in source.fields
    covered = ("task", *(COUNTERS if is_lerobot else ()))
    fields = {name: field for name, field in source.fields.items() if name not in covered and ".text" not in name}
    return feature_names(fields, is_lerobot).items()


def assert_same_frames(found, expected):
    """Each frame is near its own, and no frame beside that is much nearer, as it would be if a step had slipped."""
    assert found.shape == expected.shape
    found = found.astype(np.float32)
    expected = expected.astype(np.float32)
    own = np.abs(found - expected).mean(axis=(1, 2, 3))
    assert own.max() < 14
    for shift in (-1, 1):
        beside = np.square(found - np.roll(expected, shift, axis=0)).mean(axis=(1, 2, 3))
        errors = np.square(found - expected).mean(axis=(1, 2, 3))
        assert (errors <= 1.5 * beside + 4).all()
        assert errors.sum() <= beside.sum()


def assert_holds(source, read):
    """`read(name)` gives all steps of one of the export's features."""
    for field, name in pairs_of_names(source):
        expected = everything_of(source, field)
        if source.fields[field].kind == "image":
            assert_same_frames(read(name), expected)
        else:
            found = read(name)
            np.testing.assert_array_equal(found.reshape(expected.shape), expected.astype(found.dtype), err_msg=name)


def packets_in(root, pattern="videos/**/*.mp4"):
    packets = []
    for file in sorted(root.glob(pattern)):
        with av.open(file) as container:
            packets += [bytes(packet) for packet in container.demux(video=0) if packet.size]
    return packets


def files_in(root):
    return {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}


def odd_fields():
    """Five steps of every kind of field that LeRobot can hold only exactly."""
    rng = np.random.default_rng(0)
    arrays = {
        "odd": rng.integers(256, size=(5, 33, 47, 3), dtype=np.uint8),
        "tiny": rng.integers(256, size=(5, 4, 6, 3), dtype=np.uint8),
        "segmentation": rng.integers(9, size=(5, 32, 32, 3), dtype=np.uint8),
        "mask": rng.integers(9, size=(5, 32, 32, 1), dtype=np.uint8),
        "rgba": rng.integers(256, size=(5, 32, 32, 4), dtype=np.uint8),
        "depth": rng.integers(65536, size=(5, 32, 32, 1), dtype=np.uint16),
        "metres": rng.random((5, 32, 32, 1), np.float32),
        "matrix": rng.random((5, 2, 3), np.float32),
        "cube": rng.integers(99, size=(5, 2, 1, 3, 2), dtype=np.int16),
        "half": rng.random((5, 3)).astype(np.float16),
        "one": rng.random((5, 1)),
        "flags": rng.random((5, 2)) > 0.5,
        "bytes": rng.integers(256, size=5, dtype=np.uint8),
        "timestamp": 1e3 + np.arange(5.0),
        "note": np.array(["ä", "", "c", "d", "e"], object),
    }
    return Arrays([4, 1], arrays)
