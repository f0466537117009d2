"""Writes episodes as an RLDS dataset that TFDS can read."""

import json
import pathlib
import struct
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from grain_robot.codecs import images
from grain_robot.formats.rlds.shards import masked_crc

# Keys such as `steps/action` and `episode_metadata/file_path`. Values are arrays, text, or lists of JPEG or PNG files.
Episode: TypeAlias = Mapping[str, Any]
_CLASSES = "tensorflow_datasets.core.features."


def _varint(value: int) -> bytes:
    value &= 2**64 - 1
    groups = [(value >> shift) & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _message(number: int, body: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(body)) + body


def _feature(value: Any) -> bytes:
    if isinstance(value, str | list):
        items = [value] if isinstance(value, str) else value
        encoded = {item: _message(1, item.encode() if isinstance(item, str) else item) for item in set(items)}
        return _message(1, b"".join(map(encoded.__getitem__, items)))
    array = np.asarray(value)
    if array.dtype.kind == "f":
        return _message(2, _message(1, array.astype("<f4").tobytes()))
    return _message(3, _message(1, b"".join(_varint(int(number)) for number in array.flat)))


def encode_example(episode: Episode) -> bytes:
    entries = (_message(1, key.encode()) + _message(2, _feature(value)) for key, value in episode.items())
    return _message(1, b"".join(_message(1, entry) for entry in entries))


def frame_record(payload: bytes) -> bytes:
    size = struct.pack("<Q", len(payload))
    return b"".join([size, struct.pack("<I", masked_crc(size)), payload, struct.pack("<I", masked_crc(payload))])


def _node(value: Any) -> dict[str, Any]:
    """Describes one step's value, or a dict of them."""
    if isinstance(value, dict):
        features = {name: _node(child) for name, child in value.items()}
        return {"pythonClassName": _CLASSES + "features_dict.FeaturesDict", "featuresDict": {"features": features}}
    if isinstance(value, str):
        return {"pythonClassName": _CLASSES + "text_feature.Text", "text": {}}
    if isinstance(value, bytes):
        shape = {"dimensions": [*map(str, images.declared_size(value)), "3"]}
        body = {"shape": shape, "dtype": "uint8", "encodingFormat": images.codec_of(value)}
        return {"pythonClassName": _CLASSES + "image_feature.Image", "image": body}
    array = np.asarray(value)
    body = {"shape": {"dimensions": [str(size) for size in array.shape]}, "dtype": array.dtype.name, "encoding": "none"}
    return {"pythonClassName": _CLASSES + "tensor_feature.Tensor", "tensor": body}


def _features(episode: Episode) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in episode.items():
        *parents, name = key.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value[0] if key.startswith("steps/") else value
    root = _node(tree)
    features = root["featuresDict"]["features"]
    sequence = {"feature": features["steps"], "length": "-1"}
    features["steps"] = {"pythonClassName": _CLASSES + "dataset_feature.Dataset", "sequence": sequence}
    return root


def write_rlds(folder: pathlib.Path, name: str, splits: Mapping[str, list[Iterable[Episode]]]) -> pathlib.Path:
    """Each split is a list of shards. The first episode must have a step, from which the features are taken."""
    folder.mkdir(parents=True, exist_ok=True)
    infos = []
    features = None
    for split, shards in splits.items():
        counts = [0] * len(shards)
        size = 0
        for number, episodes in enumerate(shards):
            with (folder / f"{name}-{split}.tfrecord-{number:05d}-of-{len(shards):05d}").open("wb") as file:
                for episode in episodes:
                    features = features or _features(episode)
                    size += file.write(frame_record(encode_example(episode))) - 16
                    counts[number] += 1
        infos.append({"name": split, "shardLengths": [str(count) for count in counts], "numBytes": str(size)})
    (folder / "features.json").write_text(json.dumps(features, indent=1))
    info = {"name": name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": infos}
    (folder / "dataset_info.json").write_text(json.dumps(info, indent=1))
    return folder
