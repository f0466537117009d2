"""Curates BridgeData, outlives damage, gains episodes and resumes. Arguments: the RLDS folder, and a new folder."""

import pathlib
import sys

import numpy as np

import grain_robot as gr

R, T, camera = gr.recipes, gr.transforms, "observation/image_0"
source, store = gr.open_source(sys.argv[1]), pathlib.Path(sys.argv[2], "store")
gr.convert(gr.sources.SourceView(source, range(20)), store)  # The episodes that have been recorded so far.
with (scores := store.with_name("scores.csv")).open("w") as file:  # Each frame's contrast is its score.
    print("file_path,episode_id,step,score", file=file)
    for episode, names in enumerate(map(source.episode_metadata, range(len(source.episode_lengths)))):
        for step, frame in enumerate(source.episode(episode, [camera])[camera]):
            print(names["file_path"], names["episode_id"], step, frame.std(), sep=",", file=file)
config = gr.configs.chunks(store, {camera: 0, "action": range(4), "language_instruction": 0, "score": 0})
config.derived = [T.Join(scores, on=["file_path", "episode_id"])]
config.filters = [T.Keep("score", lambda score: score >= np.quantile(score, 0.2))]  # Not each episode's worst fifth.
config.recipe = R.Recipe(sampler=R.Balanced("language_instruction"))
config.batch_size = 8

(frame,) = source.read_encoded(camera, np.array([17]))  # Some bytes of a frame in episode 1 rot.
for shard in store.glob("*.array_record"):
    shard.write_bytes(shard.read_bytes().replace(frame[1000:1050], bytes(50)))
with iter(gr.make_loader(config)) as it:
    try:
        for _ in range(1000):
            batch = next(it)  # Train on it.
    except gr.DatasetError as error:
        state, damaged = it.get_state(), error.episode

gr.convert(gr.sources.SourceView(source, range(25)), store, append=True)  # Five more have been recorded.
config.edits = {state["position"]: [R.Exclude([damaged]), R.Grow(had=20)]}
with iter(gr.make_loader(config)) as it:
    it.set_state(state)
    episodes = {int(episode) for _ in range(100) for episode in next(it)["origin"]["episode"]}
print(f"From position {state['position']} on, without episode {damaged}: {sorted(episodes)}")
