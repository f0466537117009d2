"""One batch as a self-contained HTML page."""

import base64
import collections
import html
from typing import Any

import numpy as np

from grain_robot.batch.guess import guess_spec
from grain_robot.batch.masks import real_parts
from grain_robot.codecs import images
from grain_robot.core.spec import KeySpec, Spec
from grain_robot.core.tree import Flat
from grain_robot.errors import DatasetError
from grain_robot.inspection.origins import origin_of
from grain_robot.inspection.plots import plots
from grain_robot.pipeline.pipeline import Pipeline

_LOSSLESS_BYTES = 128 << 20  # A larger batch is shown as JPEG, or no browser would open it.
_MOST_CHARACTERS = 2000
_MOST_METADATA_CHARACTERS = 200
_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 0 auto; padding: 12px; max-width: 1280px }
body { color: #1c2330; background: #f4f5f7; overflow-wrap: anywhere }
h1 { font-size: 20px; margin: 4px 0 } h2 { font-size: 15px; margin: 0 }
h2 span, p, dt, figcaption, summary { color: #535c6a; font-weight: 400 } p { margin: 4px 0 }
section { background: #fff; border-radius: 8px; padding: 12px; margin: 12px 0 }
.pictures { display: flex; flex-wrap: wrap; gap: 0 12px }
figure { margin: 8px 0 0; min-width: 0 } figcaption, dt, summary { font-size: 12px } figcaption { margin-bottom: 2px }
img { height: 150px; max-width: 100%; object-fit: contain; margin: 0 2px 2px 0; vertical-align: top }
img { image-rendering: pixelated } img.pad { outline: 3px solid #e5484d; outline-offset: -3px; opacity: .55 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(140px, 30%), 1fr)); gap: 6px 8px }
.plots { font-size: 11px; color: #535c6a } .plots em { color: #c62a2f }
.plots strong { display: block; color: #1c2330; font-weight: 600 }
svg { display: block; width: 100%; background: #fafbfc; outline: 1px solid #dde1e6 }
polyline { fill: none; stroke: #2563eb; stroke-width: 1.2; stroke-linecap: round; stroke-linejoin: round }
dl { display: grid; grid-template-columns: fit-content(40%) 1fr; gap: 2px 12px; margin: 8px 0 0; align-items: baseline }
dd { margin: 0; white-space: pre-wrap } .fixed { font: 12px ui-monospace, monospace } details { margin-top: 8px }
"""


def as_rgb(frame: np.ndarray) -> np.ndarray:
    """Depth, masks and float pictures are stretched over their own range."""
    frame = np.atleast_3d(frame)
    if frame.dtype != np.uint8 or frame.shape[2] == 1:
        finite = np.nan_to_num(frame.astype(np.float64), posinf=0, neginf=0)
        frame = ((finite - finite.min()) * 255 / (np.ptp(finite) or 1)).astype(np.uint8)
    return np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)).copy(order="C")


def _frames_of(key: str, value: np.ndarray, spec: KeySpec) -> np.ndarray | None:
    """One sample's value as `[T, H, W, C]`, if it is pictures."""
    if key == "segmentation/obj_mask":  # MineStudio gives it without a channel axis.
        return value.reshape(-1, *value.shape[-2:], 1)
    return value.reshape(-1, *value.shape[-3:]) if spec.field.kind == "image" and value.shape[-1] <= 4 else None


def _real_steps(sample: Flat, spec: Spec, key: str) -> np.ndarray:
    real = None if spec[key].steps is None else real_parts(sample, spec, key, "time")
    return real if real is not None and real.shape == sample[key].shape[:1] else np.ones(len(sample[key]), bool)


def _widths(batch: Flat, pipeline: Pipeline) -> dict[str, int]:
    """Each key's dimensions without the last ones that are zero in the whole batch, as openpi's padding is.

    A key that is as wide as one that was read has no such padding. Its zeros are data, such as an arm at rest.
    """
    as_read: set[tuple[int, ...]] = set()
    for step in pipeline.every_step:
        for bound in step.readers:
            as_read |= {spec.shape[-1:] for spec in bound.spec.values() if spec.dtype.kind == "f"}
    vectors = {key: value for key, value in batch.items() if value.ndim > 1 and value.dtype.kind == "f"}
    vectors = {key: value for key, value in vectors.items() if value.shape[-1:] not in as_read}
    used = {
        key: np.flatnonzero(value.reshape(-1, value.shape[-1]).any(axis=0))
        for key, value in vectors.items()
        if value.size
    }
    # A single one is more likely a gripper that has not moved.
    return {key: int(each[-1]) + 1 for key, each in used.items() if len(each) and each[-1] + 2 < batch[key].shape[-1]}


class _Page:
    def __init__(self, batch: Flat, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._widths = _widths(batch, pipeline)
        self.codec = "png" if sum(value.nbytes for value in batch.values()) <= _LOSSLESS_BYTES else "jpeg"
        self._spec = spec = guess_spec(
            batch, pipeline.spec
        )  # A user's function may not give every batch the same keys.
        hidden = {"valid"}
        for each in spec.values():
            hidden.update(mask.key for mask in each.masks if mask.over in ("time", "dimension"))
        in_order = dict.fromkeys(key for key in (*pipeline.spec, *batch) if key in batch)
        self._keys = [key for key in in_order if key not in hidden and not key.startswith("origin/")]

    def section(self, sample: Flat, number: int) -> str:
        pictures = []
        texts = []
        numbers = []
        series: dict[tuple[str, int], list[str]] = collections.defaultdict(list)
        for key in self._keys:
            value = sample[key]
            if value.dtype.hasobject:
                texts.append(_entry(key, "\n".join(dict.fromkeys(map(str, value.flat)))[:_MOST_CHARACTERS]))
            elif (frames := _frames_of(key, value, self._spec[key])) is not None:
                pictures.append(self._pictures(sample, key, frames))
            elif value.size and value.ndim and len(value) > 1 and (value.ndim > 1 or self._spec[key].steps):
                # Keys of one number a step share their group's figure.
                series[key.rpartition("/")[0] + "/*" if value.ndim == 1 and "/" in key else key, len(value)].append(key)
            else:
                real = value[..., self._real_dimensions(sample, key)] if value.ndim else value
                padding = f" and {value.size - real.size} of padding" if real.size < value.size else ""
                numbers.append(_entry(key, _numbers(real) + padding, "fixed"))
        figures = [self._plots(sample, title, keys) for (title, _), keys in series.items()]
        return (
            f'<section>{self._heading(sample, number)}<dl>{"".join(texts)}</dl><div class="pictures">'
            f"{''.join(pictures)}</div>{''.join(figures)}<dl>{''.join(numbers)}</dl>{self._origin(sample)}</section>"
        )

    def _heading(self, sample: Flat, number: int) -> str:
        dataset = int(sample["origin/dataset"])
        origin = f"dataset {dataset}, episode {sample['origin/episode']}, step {sample['origin/step']}"
        name = html.escape(self._pipeline.names[dataset]) if len(self._pipeline.datasets) > 1 else ""
        remark = "" if sample["valid"] else " (not valid: it fills up the last batch, or it is damaged)"
        return f"<h2>Row {number}: {origin}{remark} <span>{name}</span></h2>"

    def _origin(self, sample: Flat) -> str:
        try:
            files, metadata = origin_of(
                self._pipeline, *(int(sample[f"origin/{each}"]) for each in ("dataset", "episode", "step"))
            )
        except DatasetError as error:
            files = [str(error)]
            metadata = {}
        entries = [_entry("stored in", "\n".join(files), "fixed")]
        entries += [_entry(str(key), _shortened(value), "fixed") for key, value in metadata.items()]
        return f"<details open><summary>Where it comes from</summary><dl>{''.join(entries)}</dl></details>"

    def _pictures(self, sample: Flat, key: str, frames: np.ndarray) -> str:
        has_steps = sample[key].ndim > 2 and len(frames) == len(sample[key]) and self._spec[key].steps
        real = _real_steps(sample, self._spec, key) if has_steps else np.ones(len(frames), bool)
        files = (base64.b64encode(images.encode(as_rgb(frame), self.codec)).decode() for frame in frames)
        tags = (
            f'<img class="{"" if is_real else "pad"}" alt="" src="data:image/{self.codec};base64,{file}">'
            for file, is_real in zip(files, real, strict=True)
        )
        remark = "" if real.all() else f", of which the {(~real).sum()} in red are padding"
        return _figure(f"{key} {list(sample[key].shape)}{remark}", "".join(tags))

    def _real_dimensions(self, sample: Flat, key: str) -> np.ndarray:
        real = real_parts(sample, self._spec, key, "dimension")
        width = sample[key].shape[-1]
        if real is not None:
            return np.atleast_1d(real.reshape(-1, width).any(axis=0))
        return np.arange(width) < self._widths.get(key, int(width))

    def _plots(self, sample: Flat, title: str, keys: list[str]) -> str:
        key = keys[0]
        value = sample[keys[0]]
        left_out = []
        real = _real_steps(sample, self._spec, key)
        if value.ndim == 1:
            columns = {each.rpartition("/")[2]: sample[each] for each in keys}
        else:
            is_real = self._real_dimensions(sample, key)
            names = self._spec[key].names
            left_out += [] if is_real.all() else [f"{(~is_real).sum()} dimensions"]
            if value.ndim == 3 and "action" in key:  # Of a history of chunks, as Octo has, the current one is drawn.
                mask = real_parts(sample, self._spec, key, "dimension")
                value = value[-1]
                real = mask[-1].any(axis=-1) if mask is not None and mask.ndim == 3 else np.ones(len(value), bool)
            indices = (index for index in np.ndindex(value.shape[1:]) if is_real[index[-1]])
            columns = {_dimension_name(index, names): value[:, *index] for index in indices}
        left_out += [] if real.all() else [f"{(~real).sum()} steps"]
        caption = title if len(keys) > 1 else f"{key} {list(sample[key].shape)}"
        caption += f": {len(real)} steps from left to right."
        caption += f" Padding is not drawn: {' and '.join(left_out)}." if left_out else ""
        return _figure(caption, plots(columns, real))


def _dimension_name(index: tuple[int, ...], names: tuple[str, ...]) -> str:
    place = ", ".join(map(str, index))
    return f"{place}: {names[index[-1]]}" if index[-1] < len(names) and names[index[-1]] else f"dimension {place}"


def _numbers(value: np.ndarray) -> str:
    return np.array2string(value, precision=4, threshold=64, max_line_width=10_000, suppress_small=True)


def _shortened(value: Any) -> str:
    text = " ".join((_numbers(value) if isinstance(value, np.ndarray) else str(value)).split())
    return text if len(text) <= _MOST_METADATA_CHARACTERS else f"{text[:_MOST_METADATA_CHARACTERS]} ..."


def _entry(name: str, text: str, style: str = "") -> str:
    return f'<dt>{html.escape(name)}</dt><dd class="{style}">{html.escape(text) or "<i>empty</i>"}</dd>'


def _figure(caption: str, content: str) -> str:
    return f"<figure><figcaption>{html.escape(caption)}</figcaption>{content}</figure>"


def batch_page(batch: Flat, pipeline: Pipeline, title: str, rows: np.ndarray) -> str:
    """Shows these rows of a batch that a chain gave. The page has no script, and its policy allows none."""
    page = _Page(batch, pipeline)
    sections = (page.section({key: value[i, ...] for key, value in batch.items()}, i) for i in rows.tolist())
    shown = ", ".join(pipeline.datasets[number].name for number in np.unique(batch["origin/dataset"][rows]))
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style><h1>{html.escape(title)}</h1>"
        f"<p>{len(rows)} rows of {html.escape(shown)}."
        f"{' Pictures are shown as JPEG, to save space.' if page.codec == 'jpeg' else ''}</p>{''.join(sections)}</html>"
    )
