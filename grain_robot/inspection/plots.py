"""A window of numbers as small plots, one for each dimension, so that each has its own scale and its own name."""

import html
from collections.abc import Mapping

import numpy as np

_WIDTH = 100
_HEIGHT = 36
_MARGIN = 3
_MOST_PLOTS = 64


def plots(columns: Mapping[str, np.ndarray], real: np.ndarray) -> str:
    """Only the `real` steps of each column are drawn, each at its place in the window."""
    drawn = [_plot(column, name, real) for name, column in list(columns.items())[:_MOST_PLOTS]]
    more = f"<p>{len(columns) - len(drawn)} more dimensions are not drawn.</p>" if len(columns) > len(drawn) else ""
    return f'<div class="plots">{"".join(drawn)}</div>{more}'


def _plot(column: np.ndarray, name: str, real: np.ndarray) -> str:
    column = column.astype(np.float64)
    steps = np.flatnonzero(real & np.isfinite(column))
    low, high = (column[steps].min(), column[steps].max()) if len(steps) else (np.nan, np.nan)
    heights = (column[steps] - low) / (high - low) if high > low else np.full(len(steps), 0.5)
    xs = _MARGIN + steps / max(len(column) - 1, 1) * (_WIDTH - 2 * _MARGIN)
    ys = _HEIGHT - _MARGIN - heights * (_HEIGHT - 2 * _MARGIN)
    points = [f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True)]
    extent = f"{low:.3g} to {high:.3g}" if high > low else f"always {low:.4g}" if len(steps) else "no values"
    fault = "<em>NaN or infinity</em>" if len(steps) < real.sum() else ""
    # A lone point is given twice, as a line of no length shows as a dot.
    line = f'<polyline points="{" ".join(points * 2 if len(points) == 1 else points)}"/>'
    return (
        f"<div><strong>{html.escape(name)}</strong>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{extent}">{line}</svg>{extent} {fault}</div>'
    )
