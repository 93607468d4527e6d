"""Whether the HPCs recur in other folds, and whether one site or patient supplies them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from hpc_assets.report.figures.colours import BLUE, FAINT, GREY, RED
from hpc_assets.report.figures.fonts import SMALL, shortened
from hpc_assets.report.figures.labels import (
    PATIENT_OWNED,
    SITE_OWNED,
    UNSTABLE,
    label_points,
    number_columns,
)
from hpc_assets.report.figures.listing import drawing
from hpc_assets.report.figures.numbers import counted
from hpc_assets.report.figures.sheet import RIGHT, Heading, Sheet, Style, dashed, dot
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

STABLE_ABOVE = 0.5
"""The limit of the check `hpcs_are_stable`."""

_MOST_NAMED_SOURCES = 12


def with_marks(results: Results) -> Results:
    """The same results, with the `marks` of the unstable HPCs and of those that a source owns."""
    means = results.read("hpc_stability").group_by("hpc").agg(pl.mean("jaccard"))
    owned = results.read("hpc_ownership").filter("is_owned")
    hpcs_by_mark = {
        UNSTABLE: set(means.filter(pl.col("jaccard") <= STABLE_ABOVE)["hpc"]),
        SITE_OWNED: set(owned.filter(source_kind="site")["hpc"]),
        PATIENT_OWNED: set(owned.filter(source_kind="patient")["hpc"]),
    }
    marks = {
        hpc: "".join(mark for mark, hpcs in hpcs_by_mark.items() if hpc in hpcs)
        for hpc in sorted(set().union(*hpcs_by_mark.values()))
    }
    return replace(results, marks=marks)


def stability_drawings(results: Results) -> Iterator[Drawing]:
    matches = results.read("hpc_stability").drop_nulls("jaccard").sort("hpc", "other_fold")
    if not matches.is_empty():
        means = matches.group_by("hpc").agg(pl.col("jaccard").mean())["jaccard"]
        yield drawing(
            results,
            partial(draw_stability, matches.select("hpc", "jaccard"), results.labels),
            name="hpc_stability",
            title="Stability of the HPCs across folds",
            subtitle=f"Mean Jaccard index of {STABLE_ABOVE} or less: "
            f"{(means <= STABLE_ABOVE).sum()} of {counted(len(means), 'HPC')}",
            caption="The overlap of each HPC with its best match when the tiles are clustered "
            "again without one fold's patients; 1 is the same tiles. An HPC at "
            f"{STABLE_ABOVE} or less is split or merged in other folds, so be wary of findings "
            "that rest on it alone.",
        )


def draw_stability(matches: pl.DataFrame, labels: Mapping[int, str], *, heading: Heading) -> Figure:
    sheet = Sheet(heading)
    fold, stable, unstable = dot(GREY, size=2.5), dot(BLUE, size=5), dot(RED, "v", size=5)
    sheet.key([("One fold", fold), ("Mean", stable), (f"Mean {STABLE_ABOVE} or less", unstable)])
    matches, jaccard = matches.with_columns(at=pl.col("hpc").rank("dense") - 1), pl.col("jaccard")
    hpcs = matches.group_by("hpc", "at", maintain_order=True).agg(
        mean=jaccard.mean(), low=jaccard.min(), high=jaccard.max()
    )
    left, width = 0.85, RIGHT - 0.85
    axes = sheet.axes(left, width, 2.9)
    axes.vlines(hpcs["at"], hpcs["low"], hpcs["high"], FAINT, lw=2, zorder=1)
    axes.plot(matches["at"], matches["jaccard"], **fold)
    is_stable = pl.col("mean") > STABLE_ABOVE
    for style, test in ((stable, is_stable), (unstable, ~is_stable)):
        axes.plot(hpcs.filter(test)["at"], hpcs.filter(test)["mean"], **style)
    axes.axhline(STABLE_ABOVE, **dashed())
    axes.set(xlim=(-0.5, len(hpcs) - 0.5), ylim=(0, 1.03), xticks=[], ylabel="Jaccard index")
    axes.set_yticks(np.linspace(0, 1, 5))
    sheet.y += 2.9
    number_columns(sheet, left, width, hpcs["hpc"].to_list(), title="HPC", names=labels)
    return sheet.finish()


def ownership_drawings(results: Results) -> Iterator[Drawing]:
    columns = ("source_kind", "hpc", "source", "share", "overall_share", "is_owned")
    shares = results.read("hpc_ownership").select(columns)
    if not shares.is_empty():
        yield drawing(
            results,
            partial(draw_ownership, shares.sort("source_kind", "hpc", descending=[True, False])),
            name="hpc_ownership",
            title="HPCs that one site or patient supplies",
            caption="Each mark is an HPC, placed by the source that comes nearest to owning it. "
            "On the solid line, that source gives the HPC no more than its share of all tiles. "
            "On or above the dashed line it owns the HPC, which is then numbered, and may reflect "
            "that source's staining or scanner rather than a kind of tissue.",
        )


def draw_ownership(shares: pl.DataFrame, *, heading: Heading) -> Figure:
    sheet = Sheet(heading)
    shared, owned = dot(BLUE, size=4.5), dot(RED, "D", size=5)
    even: Style = {"color": GREY, "lw": 0.9}
    lines = [("Limit of ownership", dashed(RED)), ("Even share", even)]
    sheet.key([("Not owned", shared), ("Owned", owned), *lines])
    parts = shares.partition_by("source_kind")
    titles = [
        f"Owned by a {part['source_kind'][0]}: {part['is_owned'].sum()} of "
        f"{counted(len(part), 'HPC')}"
        for part in parts
    ]
    for axes, part in zip(sheet.panels(titles, 3.4), parts, strict=True):
        kind, widest = part["source_kind"][0], min(1.2 * part["overall_share"].to_numpy().max(), 1)
        axes.plot([0, 1], [0, 1], **even)
        axes.plot([0, 1], [0.5, 1], **dashed(RED))
        for style, rows in (
            (shared, part.filter(is_owned=False)),
            (owned, part.filter("is_owned")),
        ):
            axes.plot(rows["overall_share"], rows["share"], alpha=0.7, clip_on=False, **style)
        axes.set(xlim=(0, widest), xlabel=f"The {kind}'s share of all tiles")
        axes.set(ylim=(0, 1.03), ylabel=f"The {kind}'s share of the HPC")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
        _name_owned(sheet, axes, part.sort("is_owned", descending=True, maintain_order=True))
    return sheet.finish()


def _name_owned(sheet: Sheet, axes: Axes, hpcs: pl.DataFrame) -> None:
    owned = hpcs.filter("is_owned")
    labels = [
        f"{hpc}: {shortened(source, 1.1, SMALL)}" if len(owned) <= _MOST_NAMED_SOURCES else str(hpc)
        for hpc, source in owned["hpc", "source"].rows()
    ]
    points = sheet.place_of(axes, hpcs["overall_share", "share"].to_numpy())
    label_points(sheet, points, labels, sheet.box_of(axes), 0.06)
