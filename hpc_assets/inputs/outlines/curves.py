"""Rings for the shapes that files give by a few points."""

import numpy as np

from hpc_assets.inputs.outlines.shapes import Ring

_ELLIPSE_VERTICES = 256
_SPLINE_STEPS = 8


def rectangle(corners: Ring) -> Ring:
    (left, top), (right, bottom) = corners
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def ellipse(corners: Ring) -> Ring:
    """The one that fills the rectangle with these opposite corners."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTICES, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return np.asarray(corners.mean(axis=0) + circle * np.ptp(corners, axis=0) / 2)


def closed_spline(points: Ring) -> Ring:
    """The centripetal Catmull-Rom curve through the points, which is what ASAP draws."""
    points = points[(points != np.roll(points, 1, axis=0)).any(axis=1)]
    ahead = np.roll(points, -1, axis=0) - points
    span = np.sqrt(np.linalg.norm(ahead, axis=1, keepdims=True))
    behind, last_span = np.roll(ahead, 1, axis=0), np.roll(span, 1, axis=0)
    tangent = behind / last_span - (behind + ahead) / (last_span + span) + ahead / span
    start, end = tangent * span, np.roll(tangent, -1, axis=0) * span
    t = np.linspace(0, 1, _SPLINE_STEPS, endpoint=False)[:, None, None]
    curve = points + t * t * (3 - 2 * t) * ahead + t * (1 - t) * ((1 - t) * start - t * end)
    return np.asarray(curve.transpose(1, 0, 2).reshape(-1, 2))
