"""One batch as a self-contained HTML page."""

import base64
import collections
import html
from collections.abc import Sequence

import numpy as np

from grain_robot.batch.guess import guess_spec
from grain_robot.batch.masks import real_parts
from grain_robot.codecs import images
from grain_robot.core.spec import KeySpec, Spec
from grain_robot.core.tree import Flat

_LOSSLESS_BYTES = 128 << 20  # A larger batch is shown as JPEG, or no browser would open it.
_WIDTH, _HEIGHT = 300, 100
_MOST_LINES = 64
_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 20px; color: #1c2330; background: #f4f5f7 }
h1 { font-size: 20px; margin: 0 0 4px } h2 { font-size: 14px; margin: 0 0 8px }
h2 span, p { color: #5b6472; font-weight: 400 }
section { background: #fff; border-radius: 8px; padding: 12px 16px; margin: 12px 0 }
section > div { display: flex; flex-wrap: wrap; gap: 12px; align-items: flex-start }
figure { margin: 0 } figcaption, dt { color: #5b6472; font-size: 12px }
img { height: 120px; margin: 0 2px 2px 0; image-rendering: pixelated; vertical-align: top }
img.pad { outline: 3px solid #e5484d; outline-offset: -3px; opacity: .55 }
svg { background: #fafbfc; border: 1px solid #dde1e6; display: block } polyline { fill: none; stroke-width: 1.5 }
rect { fill: #e5484d; opacity: .18 } text { font-size: 10px; fill: #5b6472 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 12px; margin: 8px 0 0; align-items: baseline }
dd { margin: 0; overflow-wrap: anywhere; white-space: pre-wrap } dd.numbers { font: 12px ui-monospace, monospace }
"""


def as_rgb(frame: np.ndarray) -> np.ndarray:
    """Depth, masks and float pictures are stretched over their own range."""
    frame = np.atleast_3d(frame)
    if frame.dtype != np.uint8 or frame.shape[2] == 1:
        finite = np.nan_to_num(frame.astype(np.float64), posinf=0, neginf=0)
        frame = ((finite - finite.min()) * 255 / (np.ptp(finite) or 1)).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)))


def _frames_of(key: str, value: np.ndarray, spec: KeySpec) -> np.ndarray | None:
    """One sample's value as `[T, H, W, C]`, if it is pictures."""
    if key == "segmentation/obj_mask":  # MineStudio gives it without a channel axis.
        return value.reshape(-1, *value.shape[-2:], 1)
    return value.reshape(-1, *value.shape[-3:]) if spec.field.kind == "image" and value.shape[-1] <= 4 else None


def _real_steps(sample: Flat, spec: Spec, key: str) -> np.ndarray | None:
    return None if spec[key].steps is None else real_parts(sample, spec, key, "time")


def _plot(values: np.ndarray, real: np.ndarray | None) -> str:
    values = values.astype(np.float64)[:, :_MOST_LINES]
    finite = np.isfinite(values)
    low, high = (values[finite].min(), values[finite].max()) if finite.any() else (0.0, 0.0)
    slot = _WIDTH / len(values)
    ys = _HEIGHT - 12 - (values - low) / ((high - low) or 1) * (_HEIGHT - 24)
    parts = (
        [f'<rect x="{i * slot:.1f}" width="{slot:.1f}" height="{_HEIGHT}"/>' for i in np.flatnonzero(~real)]
        if real is not None
        else []
    )
    for number, column in enumerate(ys.T):
        points = " ".join(f"{(i + 0.5) * slot:.1f},{y:.1f}" for i, y in enumerate(column) if np.isfinite(y))
        parts.append(f'<polyline points="{points}" stroke="hsl({(210 + number * 137) % 360} 60% 45%)"/>')
    note = "" if finite.all() else " (holds NaN or infinity)"
    parts.append(f'<text x="3" y="10">{high:.4g}{note}</text><text x="3" y="{_HEIGHT - 3}">{low:.4g}</text>')
    return f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img">{"".join(parts)}</svg>'


def _figure(content: str, key: str, shape: tuple[int, ...], real: np.ndarray | None) -> str:
    padded = f", {(~real).sum()} padded" if real is not None and not real.all() else ""
    return f"<figure>{content}<figcaption>{html.escape(key)} {list(shape)}{padded}</figcaption></figure>"


def _section(sample: Flat, spec: Spec, number: int, names: Sequence[str], codec: str) -> str:
    masks = {mask.key for each in spec.values() for mask in each.masks if mask.over == "time"}
    pictures, texts, numbers = [], [], []
    series: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, value in sample.items():
        if key == "valid" or key.startswith("origin/") or key in masks:
            continue
        if value.dtype.hasobject:
            shown = "\n".join(dict.fromkeys(map(str, value.flat)))
            texts.append(f"<dt>{html.escape(key)}</dt><dd>{html.escape(shown[:2000]) or '<i>empty</i>'}</dd>")
        elif (frames := _frames_of(key, value, spec[key])) is not None:
            real = _real_steps(sample, spec, key) if len(frames) == len(value) else None
            tags = (
                f'<img class="{"" if real is None or real[i] else "pad"}" alt="" '
                f'src="data:image/{codec};base64,{base64.b64encode(images.encode(as_rgb(frame), codec)).decode()}">'
                for i, frame in enumerate(frames)
            )
            pictures.append(_figure("".join(tags), key, value.shape, real))
        elif value.size and value.ndim and len(value) > 1 and (value.ndim > 1 or spec[key].steps):
            series[key.rpartition("/")[0] + "/*" if value.ndim == 1 and "/" in key else key][key] = value
        else:
            shown = np.array2string(value, precision=4, threshold=64, max_line_width=10_000, suppress_small=True)
            numbers.append(f'<dt>{html.escape(key)}</dt><dd class="numbers">{html.escape(shown)}</dd>')
    for title, members in series.items():  # Keys of one number a step share their group's plot.
        for steps in {len(value) for value in members.values()}:
            same = {key: value.reshape(steps, -1) for key, value in members.items() if len(value) == steps}
            values, real = np.concatenate(list(same.values()), axis=1), _real_steps(sample, spec, next(iter(same)))
            pictures.append(
                _figure(_plot(values, real), title if len(same) > 1 else next(iter(same)), values.shape, real)
            )
    dataset = int(sample["origin/dataset"])
    origin = f"dataset {dataset}, episode {sample['origin/episode']}, step {sample['origin/step']}"
    where = html.escape(names[dataset]) if len(names) > 1 else ""
    filler = "" if sample["valid"] else " (not valid: it fills up the last batch)"
    return (
        f"<section><h2>Row {number}: {origin}{filler} <span>{where}</span></h2>"
        f"<div>{''.join(pictures)}</div><dl>{''.join(texts + numbers)}</dl></section>"
    )


def batch_page(batch: Flat, spec: Spec, n: int, names: Sequence[str]) -> str:
    """`names` are the datasets'. The page has no script, and its policy allows none."""
    codec = "png" if sum(value.nbytes for value in batch.values()) <= _LOSSLESS_BYTES else "jpeg"
    size = len(batch["valid"])
    spec = guess_spec(batch, spec)  # A user's function may not give every batch the same keys.
    sections = (
        _section({key: value[i, ...] for key, value in batch.items()}, spec, i, names, codec) for i in range(size)
    )
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>Batch {n}</title><style>{_STYLE}</style><h1>Batch {n}</h1>"
        f"<p>{size} rows of {html.escape(', '.join(names))}. Red marks padding."
        f"{' Pictures are shown as JPEG, to save space.' if codec == 'jpeg' else ''}</p>{''.join(sections)}</html>"
    )
