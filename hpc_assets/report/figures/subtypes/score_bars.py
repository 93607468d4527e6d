"""Every patient's scores as a stacked bar, in order of entropy, with RNA's above."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hpc_assets.report.figures.colours import BAND, GREY, subtype_colours
from hpc_assets.report.figures.fonts import SMALL
from hpc_assets.report.figures.listing import by_cohort, drawing
from hpc_assets.report.figures.numbers import count, counted
from hpc_assets.report.figures.sheet import LEFT, RIGHT, Heading, Sheet, dot
from hpc_assets.report.figures.subtypes.accuracy_names import classes_of
from hpc_assets.report.results import Drawing, Results
from hpc_assets.subtypes.similarity import respelt

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STRIPS = ("RNA", "First section", "Second section")
_LEFT, _HEIGHT, _GAP, _LEVELS = LEFT + 0.55, 1.15, 0.06, 200


def bar_drawings(results: Results) -> Iterator[Drawing]:
    classes = classes_of(results)
    for cohort, calls in by_cohort(results, results.read("subtype_calls")):
        rna = results.read("rna_scores").filter(cohort=cohort)
        rna = respelt(rna.join(calls, on="patient_id", how="semi"), classes, "subtype")
        ranks = respelt(results.read("rna_calls").filter(cohort=cohort), classes, "rna_call")
        patients = _in_order(calls.filter(section=1), ranks, classes, has_rna=rna.height > 0)
        slides = calls.filter(pl.col("section") <= 2)
        image = results.read("subtype_scores").join(slides, on=("cohort", "slide_id"))
        columns = ("patient_id", "subtype", "score")
        scores = pl.concat(
            [image.select(*columns, strip="section"), rna.select(*columns, strip=pl.lit(0))]
        )
        bars = scores.join(patients, on="patient_id").drop("patient_id").sort(pl.all())
        source = "RNA" if rna.height else "first section's"
        yield drawing(
            results,
            partial(draw_bars, bars, classes),
            name=f"subtype_scores_{cohort}",
            title=f"Scores of each patient in {cohort}",
            subtitle=f"{counted(patients.height, 'patient')}, by the {source} call and then by "
            f"the rising entropy of the {source} scores",
            caption="Each column is a patient, and each colour a class's share of the slide's "
            f"tiles{', or its probability from RNA' * (rna.height > 0)}. Each block runs from pure "
            "to mixed samples, and has its own class at the bottom. A column is blank where the "
            "patient lacks that section or those scores.",
        )


def _in_order(
    firsts: pl.DataFrame, rna_calls: pl.DataFrame, classes: Sequence[str], has_rna: bool
) -> pl.DataFrame:
    """Each patient's block and place. Those without RNA scores come last, in no class's block."""
    both = firsts.join(rna_calls, on="patient_id", how="left", suffix="_rna")
    block = pl.col("rna_call" if has_rna else "call")
    rank = block.replace_strict({name: at for at, name in enumerate(classes)}, default=None)
    keys = (rank, block, "entropy_rna") if has_rna else (rank,)
    ordered = both.sort(*keys, "entropy", "patient_id", nulls_last=True)
    return ordered.select("patient_id", block=block).with_row_index("place")


def draw_bars(bars: pl.DataFrame, classes: Sequence[str], *, heading: Heading) -> Figure:
    sheet = Sheet(heading)
    # RNA may score a class that was not learnt.
    colours = subtype_colours([*classes, *sorted(set(bars["subtype"]) - set(classes))])
    sheet.key([(name, dot(colour, "s", size=8)) for name, colour in colours.items()])
    strips, top = bars["strip"].unique().sort().to_list(), sheet.y + 0.3
    tops = {strip: top + at * (_HEIGHT + 0.18) for at, strip in enumerate(strips)}
    for strip, y in tops.items():
        sheet.text(LEFT + 0.06, y + _HEIGHT / 2, _STRIPS[strip], upright=True)
        for share in (0, 0.5, 1):
            level = y + (1 - share) * _HEIGHT
            sheet.text(_LEFT - 0.05, level, f"{share:g}", size=SMALL, ha="right")
    blocks, left = bars.sort("place").partition_by("block"), _LEFT
    pitch = (RIGHT - _LEFT - _GAP * (len(blocks) - 1)) / bars["place"].n_unique()
    for block in blocks:
        name, patients = block["block"][0], block["place"].n_unique()
        width, stack = patients * pitch, sorted(colours, key=lambda other: other != name)
        if width > 0.3:
            label = f"{name or 'No RNA'} ({count(patients)})"
            sheet.text(left, top - 0.17, label, size=SMALL + 0.5, room=width)
        sheet.box(left, top - 0.07, width, 0.04, colours.get(name, GREY))
        placed = block.with_columns(pl.col("place") - pl.min("place"))
        for strip, y in tops.items():
            shares = _shares(placed.filter(strip=strip), stack, patients)
            axes = sheet.axes(left, width, _HEIGHT, y, bare=True)
            pixels = _stacked(shares, [colours[each] for each in stack])
            axes.imshow(pixels, aspect="auto", origin="lower", interpolation="nearest")
        left += width + _GAP
    sheet.y = max(tops.values()) + _HEIGHT + 0.1
    return sheet.finish()


def _shares(rows: pl.DataFrame, stack: Sequence[str], patients: int) -> NDArray[np.float64]:
    shares, layer = np.zeros((patients, len(stack))), rows["subtype"].cast(pl.Enum(stack))
    shares[rows["place"].to_numpy(), layer.to_physical().to_numpy()] = rows["score"].to_numpy()
    return shares


def _stacked(shares: NDArray[np.float64], colours: Sequence[str]) -> NDArray[np.uint8]:
    """One picture, since thousands of rectangles narrower than a pixel draw slowly and streak."""
    palette = np.array([list(bytes.fromhex(each[1:])) for each in (*colours, BAND)], np.uint8)
    levels = (np.arange(_LEVELS) + 0.5) / _LEVELS
    return np.asarray(palette[(levels[:, None, None] > shares.cumsum(axis=1)).sum(axis=2)])
