"""DROID through tf.data. Runs in an environment with TensorFlow: PATH SECONDS openpi|best native|224.

`openpi` takes that loader's steps in its order, with a shuffle buffer of 2,000 (its default, 250,000, is slower and
needs 86 GB). `best` shuffles frames while they are encoded, and decodes and resizes inside the pipeline.
"""

import json
import pathlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

BATCH, HORIZON, BUFFER, AUTO = 256, 16, 2000, tf.data.AUTOTUNE
CAMERAS = ("image", "wrist_image")


def steps_of(episode: Any) -> dict[str, Any]:
    steps, metadata = episode["steps"], episode["episode_metadata"]
    seen = steps["observation"]
    actions = tf.concat([steps["action_dict"]["joint_position"], steps["action_dict"]["gripper_position"]], -1)
    times = tf.range(len(actions))
    names = ("language_instruction", "language_instruction_2", "language_instruction_3")
    recording = metadata["recording_folderpath"] + "--" + metadata["file_path"] + "--"
    return {
        "actions": tf.gather(actions, tf.minimum(times[:, None] + tf.range(HORIZON), len(actions) - 1)),
        "image": tf.cond(
            tf.random.uniform(()) < 0.5, lambda: seen["exterior_image_1_left"], lambda: seen["exterior_image_2_left"]
        ),
        "wrist_image": seen["wrist_image_left"],
        "joint_position": seen["joint_position"],
        "gripper_position": seen["gripper_position"],
        "prompt": tf.stack([steps[name] for name in names])[tf.random.uniform((), 0, 3, tf.int32)],
        "step_id": recording + tf.as_string(times),
    }


def pipeline(path: str, best: bool, resize: bool) -> Any:
    config = tfds.ReadConfig(skip_prefetch=True, try_autocache=False, num_parallel_calls_for_decode=AUTO)
    skip = {"steps": tfds.decode.SkipDecoding()}
    episodes = tfds.builder_from_directory(path).as_dataset(
        "train", shuffle_files=True, decoders=skip, read_config=config
    )
    episodes = episodes.filter(
        lambda each: tf.strings.regex_full_match(each["episode_metadata"]["file_path"], ".*success.*")
    )
    frames = episodes.repeat().map(steps_of, AUTO)
    frames = frames.interleave(tf.data.Dataset.from_tensor_slices, cycle_length=AUTO, num_parallel_calls=AUTO)

    def picture(data: Any) -> Any:
        if not best:
            return tf.io.decode_image(data, expand_animations=False)
        image = tf.io.decode_jpeg(data, channels=3, dct_method="INTEGER_ACCURATE")
        if resize:  # Without antialiasing, which costs several times as much here.
            image = tf.image.pad_to_bounding_box(tf.cast(tf.image.resize(image, (126, 224)), tf.uint8), 49, 0, 224, 224)
        return image

    def decode(frame: dict[str, Any]) -> dict[str, Any]:
        return frame | {name: picture(frame[name]) for name in CAMERAS}

    if best:
        batches = frames.shuffle(BUFFER).map(decode, AUTO).batch(BATCH, drop_remainder=True).prefetch(2)
    else:
        batches = frames.map(decode, AUTO).shuffle(BUFFER).batch(BATCH)
    options = tf.data.Options()
    options.deterministic = False
    options.autotune.ram_budget = 1 << 30
    for name in ("map_fusion", "map_and_filter_fusion", "parallel_batch"):
        setattr(options.experimental_optimization, name, True)
    return batches.with_options(options)


def padded(image: np.ndarray) -> np.ndarray:
    canvas = Image.new("RGB", (224, 224))
    canvas.paste(Image.fromarray(image).resize((224, 126), Image.BILINEAR), (0, 49))
    return np.asarray(canvas)


def on_training_thread(batches: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        samples = [{key: value[i] for key, value in batch.items()} for i in range(BATCH)]
        samples = [sample | {name: padded(sample[name]) for name in CAMERAS} for sample in samples]
        yield {key: np.stack([sample[key] for sample in samples]) for key in batch}


def main() -> None:
    path, seconds, best, resize = sys.argv[1], float(sys.argv[2]), sys.argv[3] == "best", sys.argv[4] == "224"
    began = time.perf_counter()
    batches = pipeline(path, best, resize).as_numpy_iterator()
    batches = on_training_thread(batches) if resize and not best else batches
    next(batches)
    first = time.perf_counter() - began
    for _ in range(4):
        next(batches)
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        count += len(next(batches)["actions"])
    peak = int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    print(json.dumps({"rate": count / (time.perf_counter() - began), "first_batch": first, "peak_mb": peak}))


if __name__ == "__main__":
    main()
