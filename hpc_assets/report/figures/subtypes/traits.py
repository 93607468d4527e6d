"""Molecular traits of the classified and the reclassified patients of each class."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from hpc_assets.report.figures.colours import BAND, FAINT, INK, MUTED
from hpc_assets.report.figures.fonts import SMALL, width_of
from hpc_assets.report.figures.listing import by_cohort, drawing
from hpc_assets.report.figures.numbers import MISSING, count, counted
from hpc_assets.report.figures.sheet import LEFT, RIGHT, Heading, Sheet, dot
from hpc_assets.report.figures.subtypes.survival import colours_of
from hpc_assets.report.results import Drawing, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MARKED_Q = 0.05
_MOST_ROWS = 24
_ACROSS = 4
_ROW = 0.22
_WIDEST_LABEL = 2.4
_CELL = ("name", "subtype", "is_share", "classified", "reclassified", "q")


def trait_drawings(results: Results) -> Iterator[Drawing]:
    for cohort, rows in by_cohort(results, results.read("subtype_traits")):
        cells = telling_levels(rows).with_columns(
            name=pl.format("{}: {}", "trait", pl.col("level").fill_null("median")),
            is_share=pl.col("level").is_not_null(),
        )
        least = cells.group_by("name").agg(pl.min("p")).sort("p", "name", nulls_last=True)
        caption = (
            "For each class, the patients who have its label beside the unclassified patients whom "
            "the image calls that class: the share with each level, or the two medians. A trait "
            f"may be known for fewer patients than the heading gives. A star marks q < {MARKED_Q}."
        )
        if len(least) > _MOST_ROWS:
            caption += f" Only the {_MOST_ROWS} of {len(least)} rows with the least p are shown."
        cells = cells.join(least.head(_MOST_ROWS), on="name", how="semi")
        sizes = rows.group_by("subtype").agg(pl.max("n_classified", "n_reclassified"))
        yield drawing(
            results,
            partial(
                draw_traits,
                cells.sort("is_share", "name", "subtype").select(_CELL),
                sizes.sort("subtype"),
                colours_of(results),
            ),
            name=f"subtype_traits_{cohort}",
            title=f"Traits of classified and reclassified patients in {cohort}",
            subtitle=counted(rows["trait"].n_unique(), "trait"),
            caption=caption,
        )


def telling_levels(rows: pl.DataFrame) -> pl.DataFrame:
    """One cohort's rows without the commoner of two levels, which only mirrors the other."""
    patients = sum(
        (pl.col(group) * pl.col(f"n_{group}")).fill_null(0).round()
        for group in ("classified", "reclassified")
    )
    mirrors = (
        rows.with_columns(patients=patients)
        .group_by("trait", "level")
        .agg(pl.sum("patients"))
        .filter(pl.len().over("trait") == 2)
        .sort("patients", "level")
        .unique("trait", keep="last")
    )
    return rows.join(mirrors, on=["trait", "level"], how="anti")


def draw_traits(
    cells: pl.DataFrame, sizes: pl.DataFrame, colours: Mapping[str, str], *, heading: Heading
) -> Figure:
    sheet = Sheet(heading)
    sheet.key([("Classified", dot(MUTED)), ("Reclassified by the image", dot(MUTED, "D", True, 5))])
    names = cells["name"].unique(maintain_order=True).to_list()
    classes = [name for name in colours if name in sizes["subtype"]]
    left = LEFT + min(max(map(width_of, names)), _WIDEST_LABEL) + 0.25
    pitch = (RIGHT - left) / min(len(classes), _ACROSS)
    for first in range(0, len(classes), _ACROSS):
        top = sheet.y + 0.5
        for at, name in enumerate(names):
            if at % 2 == 0:
                sheet.box(LEFT, top + at * _ROW, RIGHT - LEFT, _ROW, BAND)
            sheet.text(LEFT + 0.05, top + (at + 0.5) * _ROW, name, room=_WIDEST_LABEL)
        for column, subtype in enumerate(classes[first : first + _ACROSS]):
            x, width = left + column * pitch + 0.1, pitch - 0.5
            _, *groups = sizes.filter(subtype=subtype).row(0)
            sheet.text(x, top - 0.33, subtype, bold=True, room=width + 0.3)
            text = " and ".join(map(count, groups)) + " patients"
            sheet.text(x, top - 0.14, text, size=SMALL, colour=MUTED)
            _panel(sheet, (x, top, width), names, cells.filter(subtype=subtype), colours[subtype])
        sheet.y = top + len(names) * _ROW + 0.25
    return sheet.finish()


def _panel(
    sheet: Sheet,
    place: tuple[float, float, float],
    names: Sequence[str],
    cells: pl.DataFrame,
    colour: str,
) -> None:
    left, top, width = place
    if cells["is_share"].any():
        first = min(map(names.index, cells.filter("is_share")["name"]))
        ends = (top + first * _ROW, top + len(names) * _ROW)
        ticks = {left + share * width: f"{share:.0%}" for share in (0, 0.5, 1)}
        sheet.lines([[(x, y) for y in ends] for x in ticks], FAINT, 0.8)
        for x, label in ticks.items():
            sheet.text(x, ends[1] + 0.12, label, size=SMALL, ha="center")
    for name, _, is_share, classified, reclassified, q in cells.rows():
        y, values = top + (names.index(name) + 0.5) * _ROW, (classified, reclassified)
        if is_share:
            places = [left + value * width for value in values if value is not None]
            sheet.plot(places, [y] * len(places), {"color": colour, "lw": 1})
            for value, style in zip(values, (dot(colour), dot(colour, "D", True, 4)), strict=True):
                if value is not None:
                    sheet.plot(left + value * width, y, style)
        else:
            text = " and ".join(MISSING if value is None else f"{value:.4g}" for value in values)
            sheet.text(left + width / 2, y, text, size=SMALL + 0.5, ha="center")
        if q is not None and q < MARKED_Q:
            sheet.plot(left + width + 0.16, y, dot(INK, "*", size=6))
