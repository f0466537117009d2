import pathlib
import tempfile
import zipfile

import imagecodecs.numcodecs
import numcodecs
import numpy as np
import zarr

from tests.writers import pictures

imagecodecs.numcodecs.register_codecs(["imagecodecs_jpegxl", "imagecodecs_jpeg2k"], verbose=False)
JPEG_XL = imagecodecs.numcodecs.Jpegxl(level=99, lossless=False, numthreads=1)
JPEG_2000 = imagecodecs.numcodecs.Jpeg2k(level=50)


def write_buffer(path, arrays, lengths, zarr_format=2, options=None):
    """`options` holds `create_array`'s arguments for any array."""
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    data = root.create_group("data")
    for name, values in arrays.items():
        blosc = {"compressors": numcodecs.Blosc("zstd", 5, 2)} if zarr_format == 2 else {}
        settings = {"chunks": (7, *values.shape[1:]), **blosc, **(options or {}).get(name, {})}
        dtype = str if values.dtype.hasobject else values.dtype
        data.create_array(name, shape=values.shape, dtype=dtype, **settings)[:] = values
    ends = root.create_group("meta").create_array("episode_ends", shape=(len(lengths),), dtype="i8", chunks=(64,))
    ends[:] = np.cumsum(lengths)
    return path


def zip_folder(folder, path, prefix="", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(file for file in folder.rglob("*") if file.is_file()):
            archive.write(file, prefix + str(file.relative_to(folder)))
    return path


def pusht_arrays(lengths):
    """The action is a function of the state, so a policy can learn it."""
    state = np.concatenate([np.random.default_rng(e).normal(size=(n, 5)).cumsum(0) for e, n in enumerate(lengths)])
    images = np.concatenate([pictures.frames(episode, count, (24, 24)) for episode, count in enumerate(lengths)])
    return {
        name: x.astype(np.float32)
        for name, x in {"img": images, "state": state, "action": 2 * state[:, :2] + 1}.items()
    }


def umi_arrays(lengths, arms=1, size=24):
    rng, total, arrays = np.random.default_rng(1), sum(lengths), {}
    steps = np.concatenate([np.arange(count) for count in lengths])
    for arm in range(arms):
        turning = np.float32([0.3, -0.5, 0.8]) * (2.6 + 0.03 * steps[:, None]) + rng.normal(0, 0.02, (total, 3))
        angle = np.linalg.norm(turning, axis=1, keepdims=True)
        arrays |= {
            f"camera{arm}_rgb": np.concatenate([pictures.frames(e, n, (size, size)) for e, n in enumerate(lengths)]),
            f"robot{arm}_eef_pos": rng.normal(0, 0.01, (total, 3)).cumsum(0).astype(np.float32),
            # Stored vectors are at most pi long, so they jump in sign on the way.
            f"robot{arm}_eef_rot_axis_angle": (turning / angle * ((angle + np.pi) % (2 * np.pi) - np.pi)).astype("f4"),
            f"robot{arm}_gripper_width": np.where(steps % 20 < 10, 0.09 + steps / 1e4, 0.02).astype("f4")[:, None],
            f"robot{arm}_demo_start_pose": np.repeat(rng.normal(size=(len(lengths), 6)), lengths, axis=0),
            f"robot{arm}_demo_end_pose": np.repeat(rng.normal(size=(len(lengths), 6)), lengths, axis=0),
        }
    return arrays


def write_umi(path, arrays, lengths):
    cameras = {n: {"chunks": (1, *v.shape[1:]), "compressors": JPEG_XL} for n, v in arrays.items() if v.ndim == 4}
    plain = {name: {"chunks": (lengths[0], values.shape[1]), "compressors": None} for name, values in arrays.items()}
    with tempfile.TemporaryDirectory() as folder:
        return zip_folder(write_buffer(pathlib.Path(folder), arrays, lengths, options=plain | cameras), path)
