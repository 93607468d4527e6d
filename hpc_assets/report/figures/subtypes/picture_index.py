"""The picture figures by asset, in the report's order."""

from collections.abc import Callable, Iterator

from hpc_assets.report.results import Drawing, Results

DRAWINGS: dict[str, Callable[[Results], Iterator[Drawing]]] = {}
