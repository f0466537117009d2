"""Rotations as vectors `[..., 3]`, (x, y, z, w) quaternions `[..., 4]` and matrices `[..., 3, 3]`."""

import numpy as np


def _norm(x: np.ndarray) -> np.ndarray:
    return np.sqrt((x * x).sum(-1, keepdims=True))


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(_norm(x), 1e-300)


def quaternion_of(vector: np.ndarray) -> np.ndarray:
    angle = _norm(vector)
    return np.concatenate([vector * np.sinc(angle / (2 * np.pi)) / 2, np.cos(angle / 2)], -1)


def vector_of(quaternion: np.ndarray) -> np.ndarray:
    """The vector of at most pi radians."""
    quaternion = np.where(quaternion[..., 3:] < 0, -quaternion, quaternion)
    angle = 2 * np.arctan2(_norm(quaternion[..., :3]), quaternion[..., 3:])
    return _unit(quaternion[..., :3]) * angle


def matrix_of(vector: np.ndarray) -> np.ndarray:
    x, y, z, w = np.moveaxis(quaternion_of(vector), -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def vector_of_matrix(matrix: np.ndarray) -> np.ndarray:
    (a, b, c), (d, e, f), (g, h, i) = np.moveaxis(matrix, (-2, -1), (0, 1))
    # Row k is the quaternion times four times its k-th part. The longest row loses the least precision.
    rows = [
        [1 + a - e - i, b + d, c + g, h - f],
        [b + d, 1 - a + e - i, f + h, c - g],
        [c + g, f + h, 1 - a - e + i, d - b],
        [h - f, c - g, d - b, 1 + a + e + i],
    ]
    scaled = np.moveaxis(np.array(rows), (0, 1), (-2, -1))
    longest = _norm(scaled).argmax(-2, keepdims=True)
    return vector_of(_unit(np.take_along_axis(scaled, longest, -2)[..., 0, :]))


def matrix_of_rows(six: np.ndarray) -> np.ndarray:
    """The rotation nearest to its first two rows `[..., 6]`, by Gram-Schmidt."""
    first = _unit(six[..., :3])
    second = _unit(six[..., 3:] - (first * six[..., 3:]).sum(-1, keepdims=True) * first)
    return np.stack([first, second, np.cross(first, second)], -2)


def slerp(start: np.ndarray, stop: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Goes along the shortest arc. Vectors give a vector, and quaternions a quaternion."""
    is_vector = start.shape[-1] == 3
    start, stop = (quaternion_of(each) if is_vector else _unit(each) for each in (start, stop))
    stop = np.where((start * stop).sum(-1, keepdims=True) < 0, -stop, stop)
    turns = 2 * np.arctan2(_norm(stop - start), _norm(stop + start)) / np.pi
    between = _unit((1 - share) * np.sinc((1 - share) * turns) * start + share * np.sinc(share * turns) * stop)
    return vector_of(between) if is_vector else between
