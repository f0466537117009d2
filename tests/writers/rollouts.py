"""Episodes for `gr.EpisodeWriter`, each a function of its number."""

import numpy as np

import grain_robot as gr


def rollout(number):
    random = np.random.default_rng(number)
    length = 3 + number % 5
    return {
        "image": random.integers(256, size=(length, 8, 8, 3), dtype=np.uint8),
        "action": random.normal(size=(length, 3)).astype(np.float32),
        "state": random.normal(size=(length, 300)),  # So that the tables soon fill some blocks.
        "task": np.array([f"task {number}"] * length, object),
        "note": np.array([f"step {step} of {number}" for step in range(length)], object),
    }


def add_rollouts(path, numbers, fps=10):
    writer = gr.EpisodeWriter(path, fps)
    for number in numbers:
        writer.add(rollout(number), {"number": number})
    return writer


def assert_holds(source, numbers):
    assert source.metadata_column("number") == list(numbers)
    episodes = [rollout(number) for number in numbers]
    assert source.episode_lengths.tolist() == [len(episode["task"]) for episode in episodes]
    for name in episodes[0] if episodes else ():
        expected = np.concatenate([episode[name] for episode in episodes])
        np.testing.assert_array_equal(source.read(name, np.arange(len(source))), expected, strict=True)


def contents_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
