"""The kinds of export. Any other name is that of a table or a ready query."""

from collections.abc import Callable
from typing import NamedTuple

from hpc_assets.export.features import export_features
from hpc_assets.export.qupath import export_qupath
from hpc_assets.export.release import export_release
from hpc_assets.export.request import Request
from hpc_assets.export.reviews import export_reviews
from hpc_assets.export.tiles import export_anndata
from hpc_assets.lake.graph import Graph
from hpc_assets.lake.store import Lake


class Kind(NamedTuple):
    write: Callable[[Lake, Graph, Request], None]
    options: tuple[str, ...]


KINDS = {
    "anndata": Kind(export_anndata, ("--cohort",)),
    "features": Kind(export_features, ("--cohort",)),
    "qupath": Kind(export_qupath, ("--cohort",)),
    "release": Kind(export_release, ("--release",)),
    "reviews": Kind(export_reviews, ("--assessor",)),
}
