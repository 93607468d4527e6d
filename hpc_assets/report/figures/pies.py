"""The described HPCs on a map: pies of their tissues, and a list of their labels."""

from collections.abc import Mapping

import polars as pl

from hpc_assets.report.figures.colours import MUTED, tissue_colours
from hpc_assets.report.figures.fonts import SMALL, shortened
from hpc_assets.report.figures.sheet import LEFT, RIGHT, Sheet, Style, dot
from hpc_assets.report.results import Results

_COLUMNS, _LINE = 3, 0.19


def tissue_slices(results: Results) -> pl.DataFrame:
    """`hpc`, `tissue`, `share` and `colour`, in the order of the study's tissues."""
    if not results.labels:
        return pl.DataFrame()
    shares, listed = results.reviewed("hpc_tissues"), results.study.review.tissues
    # An answer may name a tissue that has since been taken off the list.
    order = [*listed, *sorted(set(shares["tissue"]) - set(listed))]
    tissue = pl.col("tissue")
    coloured = shares.with_columns(colour=tissue.replace(tissue_colours(order)))
    return coloured.sort(tissue.cast(pl.Enum(order)), "hpc")


def tissue_key(slices: pl.DataFrame) -> list[tuple[str, Style]]:
    shown = dict(slices["tissue", "colour"].rows())
    return [(tissue, dot(colour, "s", size=9)) for tissue, colour in shown.items()]


def draw_pie(
    sheet: Sheet, centre: tuple[float, float], diameter: float, slices: pl.DataFrame
) -> None:
    """Clockwise from the top, as the sheet's y runs downwards."""
    from matplotlib.patches import Circle, Wedge

    style: Style = {"transform": sheet.inches, "zorder": 2.5}
    start = -90.0
    for share, colour in slices["share", "colour"].rows():
        end, seam = start + 360 * share, 0.4 if len(slices) > 1 else 0
        wedge = Wedge(centre, diameter / 2, start, end, fc=colour, ec="white", lw=seam, **style)
        sheet.figure.add_artist(wedge)
        start = end
    sheet.figure.add_artist(Circle(centre, diameter / 2, fill=False, ec=MUTED, lw=0.5, **style))


def draw_label_list(sheet: Sheet, labels: Mapping[int, str], fills: Mapping[int, str]) -> None:
    rows, pitch, size = -(-len(labels) // _COLUMNS), (RIGHT - LEFT) / _COLUMNS, SMALL + 0.5
    for at, hpc in enumerate(sorted(labels)):
        column, row = divmod(at, rows)
        x, y = LEFT + column * pitch, sheet.y + 0.2 + row * _LINE
        sheet.plot(x + 0.06, y, dot(fills[hpc]))
        sheet.text(x + 0.4, y, str(hpc), size=size, ha="right", bold=True)
        label = shortened(labels[hpc], pitch - 0.6, size, at_end=True)
        sheet.text(x + 0.48, y, label, size=size)
    sheet.y += 0.15 + rows * _LINE
