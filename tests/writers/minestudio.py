import pickle

import lmdb
import numpy as np

from tests.writers import pictures

BUTTONS = ["attack", "back", "forward", "jump", "left", "right", "sneak", "sprint", "use", "drop", "inventory"]
BUTTONS += [f"hotbar.{slot}" for slot in range(1, 10)]
_BIT_RATE = 1_024_000  # as MineStudio's converter encodes
MODALITIES = ("image", "action", "meta_info", "segmentation")


def _thing(obj_id, event, step, point):
    mask = f"{1 + 640 * step} 320"
    return {"obj_id": obj_id, "rle_mask": mask, "event": event, "point": point, "frame_id": step, "frame_range": (0, 9)}


def episode(number, count):
    """`xpos` and the camera's pitch tell the step. `yaw` is missing on odd steps. Steps 4 to 7 hold two objects."""
    rng = np.random.default_rng(number)
    action = {name: (rng.random(count) < 0.2).astype(np.int64) for name in BUTTONS}
    action["camera"] = np.stack([(1 + np.arange(count)) / 64, rng.normal(0, 4, count)], -1)
    info = [
        {"xpos": 1000 * number + t, "inventory": [{"type": "log"}]} | ({} if t % 2 else {"yaw": t})
        for t in range(count)
    ]
    things = [{} for _ in range(count)]
    for t in range(4, 8):
        things[t] = {
            (0, "minecraft.mine"): _thing(2, "mine", t, None),
            (1, "minecraft.use"): _thing(1, "use", t, (90, 320)),
        }
    return {"image": pictures.frames(number, count), "action": action, "meta_info": info, "segmentation": things}


def write_database(folder, values):
    folder.mkdir(parents=True)
    with lmdb.open(str(folder), map_size=1 << 30, lock=False) as environment, environment.begin(write=True) as writing:
        for key, value in values.items():
            writing.put(key.encode(), value if isinstance(value, bytes) else pickle.dumps(value))


def write_part(folder, episodes, chunk_size=8):
    """`episodes` maps names to one modality's frames."""
    values, infos = {}, []
    for number, (name, frames) in enumerate(episodes.items()):
        count = len(frames["camera"] if isinstance(frames, dict) else frames) // chunk_size * chunk_size
        infos.append({"episode": name, "episode_idx": number, "num_frames": count})
        for first in range(0, count, chunk_size):
            span = slice(first, first + chunk_size)
            chunk = {key: each[span] for key, each in frames.items()} if isinstance(frames, dict) else frames[span]
            values[str((number, first))] = (
                pictures.video(chunk, b=_BIT_RATE) if isinstance(chunk, np.ndarray) else chunk
            )
    write_database(folder, values | {"__chunk_size__": chunk_size, "__chunk_infos__": infos})


def write_store(root, episodes, modalities=MODALITIES, chunk_size=8, events=None):
    """Two parts for each modality, which hold the episodes in different orders. Events are (episode, frame) by name."""
    for turn, modality in enumerate(modalities):
        names = [name for name in episodes if modality in episodes[name]]
        names = names[turn:] + names[:turn]
        for part, members in (("part-1", names[::2]), ("part-2", names[1::2])):
            write_part(root / modality / part, {name: episodes[name][modality] for name in members}, chunk_size)
    if events:
        codes = {name: str(number) for number, name in enumerate(episodes)}
        values = {repr((name, i)): (codes[e], t, 1) for name, each in events.items() for i, (e, t) in enumerate(each)}
        info = {name: {"__num_items__": len(each)} for name, each in events.items()}
        write_database(root / "event", values | {"__event_info__": info, "__codebook__": codes})
    return root
