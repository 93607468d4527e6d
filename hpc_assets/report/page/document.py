"""Fills the templates, which hold the wording, with what the other modules work out."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from importlib.metadata import version
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from hpc_assets.report.figures.colours import hpc_colour
from hpc_assets.report.figures.labels import MARK_MEANINGS, marks_in_use
from hpc_assets.report.figures.robustness import STABLE_ABOVE, with_marks
from hpc_assets.report.figures.subtypes.index import DRAWINGS as SUBTYPE_DRAWINGS
from hpc_assets.report.page import formats, images, mosaics
from hpc_assets.report.page.absences import absences
from hpc_assets.report.page.artefacts import artefact_pass
from hpc_assets.report.page.biology import gsea_runs, immune_runs
from hpc_assets.report.page.cards import hpc_cards
from hpc_assets.report.page.characteristics import characteristics, uncertain_scores
from hpc_assets.report.page.drift import drift_checks
from hpc_assets.report.page.flow import study_flow
from hpc_assets.report.page.methods import values_used
from hpc_assets.report.page.notes import checks
from hpc_assets.report.page.review import hpc_review
from hpc_assets.report.page.subtype_accuracy import subtype_accuracy
from hpc_assets.report.page.subtype_association import subtype_association
from hpc_assets.report.page.subtype_models import subtype_models
from hpc_assets.report.page.subtype_picture import subtype_picture
from hpc_assets.report.page.survival import survival_tables
from hpc_assets.report.page.verdict import verdict
from hpc_assets.report.results import Drawing, Results
from hpc_assets.report.super_clusters import super_clusters

PLACED_ASSETS = (
    *("patient_flow", "encoder", "artefacts", "model_selection", "umap", "paga", "hpc_gallery"),
    *("hpc_review", "hpc_stability", "hpc_ownership", "slide_drift", "evaluation", "kaplan_meier"),
    *("hazard_ratios", "time_auc", "calibration", "arm_interactions", "shap_values"),
    *("immune_correlations", "gsea_results"),
    *SUBTYPE_DRAWINGS,
)
"""The assets whose figures a template asks for. All other figures go under `other`."""


class _Figure(NamedTuple):
    number: int
    title: str
    caption: str
    png: bytes


def report_html(results: Results, pictures: Sequence[tuple[str, Drawing, bytes]]) -> str:
    """`pictures` has each figure's asset, drawing and PNG, in the order of their numbers."""
    results = with_marks(results.with_labels())
    template = _environment().get_template("report.html")
    return template.render(
        study=results.study,
        rows=lambda table: results.read(table).to_dicts(),
        mosaic=partial(mosaics.mosaic, results.tiles),
        figures=_by_place(pictures),
        used=values_used(results),
        version=version("hpc-assets"),
        verdict=verdict(results),
        patients=characteristics(results),
        uncertain=uncertain_scores(results),
        flow=study_flow(results),
        artefacts=artefact_pass(results),
        drift=drift_checks(results),
        survival=survival_tables(results),
        immune=immune_runs(results),
        gsea=gsea_runs(results),
        subtype_models=subtype_models(results),
        subtype_accuracy=subtype_accuracy(results),
        subtype_association=subtype_association(results),
        subtype_picture=subtype_picture(results),
        cards=hpc_cards(results),
        labels=results.labels,
        marks=results.marks,
        mark_meanings=MARK_MEANINGS,
        marks_in_use=partial(marks_in_use, results.marks),
        super_clusters=super_clusters(results),
        review=hpc_review(results),
        checks=checks(results),
        absent=absences(results),
        stable_above=STABLE_ABOVE,
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("hpc_assets.report.page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    filters = (*formats.FILTERS, images.jpeg_uri, images.figure_uri, hpc_colour)
    environment.filters |= {each.__name__: each for each in filters}
    return environment


def _by_place(pictures: Sequence[tuple[str, Drawing, bytes]]) -> dict[str, list[_Figure]]:
    places = defaultdict(list)
    for number, (asset, drawing, png) in enumerate(pictures, 1):
        place = asset if asset in PLACED_ASSETS else "other"
        places[place].append(_Figure(number, drawing.title, drawing.caption, png))
    return {place: places[place] for place in (*PLACED_ASSETS, "other")}
