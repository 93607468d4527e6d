"""A table of gene expression, with raw counts scaled by library size."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs.grid import Floats
from hpc_assets.inputs.matrix import Matrix, Profiles, combine, read_matrix
from hpc_assets.inputs.spelling import listed
from hpc_assets.inputs.table import is_missing
from hpc_assets.study.tables import ExpressionSource

# HTSeq's and STAR's tallies of the reads that belong to no gene.
_TALLY = re.compile(r"__\w+|N_(unmapped|multimapping|noFeature|ambiguous)")
_DATE = re.compile(r"\d\d?-(Mar|Sep|Dec|Oct)|(Mar|Sep|Dec|Oct)-\d\d?|\d{4}-\d\d-\d\d.*")
_ACCESSION = re.compile(r"\d+|ENS[A-Z]*G\d+(\.\d+)?")
_JUDGED_SAMPLES = 200
_HIGHEST_LOG = 30
_LEAST_WHOLE_SHARE = 0.3
_FEWEST_GENES_FOR_A_LIBRARY = 5_000


@dataclass(frozen=True)
class Expression:
    profiles: Profiles
    is_scaled: bool
    """The file held raw counts, and the profiles are counts per million."""
    reason: str


def read_expression_table(source: ExpressionSource, patients: Collection[str]) -> Expression:
    file = source.path.name
    matrix = _without_tallies(read_matrix(source, patients, np.float32), file)
    if source.values == "auto":
        is_counts, reason = _judge(matrix.values[:_JUDGED_SAMPLES])
    else:
        is_counts, reason = source.values == "counts", f"`values` is {source.values}"
    if is_counts:
        _scale_to_millions(source, matrix.values)
    profiles = combine(matrix, list(map(_symbol, matrix.features)), file)
    problems = profiles.problems + [Problem(file, m) for m in _doubts(matrix, is_counts)]
    return Expression(replace(profiles, problems=problems), is_counts, reason)


def _symbol(gene_id: str) -> str | None:
    """Firehose writes `TP53|7157`, and `?|100130426` for a gene without a symbol."""
    symbol = gene_id.partition("|")[0].strip()
    return None if is_missing(symbol) else symbol


def _without_tallies(matrix: Matrix, file: str) -> Matrix:
    tallies = [name for name in matrix.features if _TALLY.fullmatch(name)]
    if not tallies:
        return matrix
    genes = [index for index, name in enumerate(matrix.features) if name not in tallies]
    note = Problem(file, f"Left out as tallies of unassigned reads: {listed(tallies)}.")
    names = [matrix.features[index] for index in genes]
    return Matrix(names, matrix.values[:, genes], matrix.rows_by_patient, [*matrix.problems, note])


def _judge(values: Floats) -> tuple[bool, str]:
    """Whether these are raw counts, and the evidence."""
    positive = values[values > 0]
    if (values < 0).any():
        return False, "some values are negative"
    if not positive.size:
        return False, "no value is positive"
    whole = float(np.mean(positive == np.round(positive)))
    if whole < 1 and positive.max() <= _HIGHEST_LOG:
        return False, f"no value is above {_HIGHEST_LOG}"
    # RSEM shares out only the reads that fit several genes, so many of its counts stay whole.
    if whole >= _LEAST_WHOLE_SHARE:
        return True, f"{whole:.0%} of the positive values are whole numbers"
    # TPM and CPM add up to a million, and FPKM to less.
    total = float(np.median(np.nansum(values, axis=1, dtype=np.float64)))
    if total <= 2e6:
        return False, f"the values are fractional, and a sample adds up to about {total:,.0f}"
    quartiles = [np.quantile(row[row > 0], 0.75) for row in values if (row > 0).any()]
    if np.std(quartiles) < 0.05 * np.mean(quartiles):
        return False, "the values are fractional, and the samples' upper quartiles are equal"
    return True, f"a sample adds up to about {total:,.0f}, and the upper quartiles differ"


def _scale_to_millions(source: ExpressionSource, counts: Floats) -> None:
    """In place. A sample without reads is left without values."""
    if (counts < 0).any():
        raise StudyError(
            f"{source.path} has negative values, so they are not counts. Remove `values: counts` "
            "in study.yaml, or correct the file."
        )
    totals = counts.sum(axis=1, dtype=np.float64, where=~np.isnan(counts), keepdims=True)
    counts *= 1e6 / np.where(totals > 0, totals, np.nan)


def _doubts(matrix: Matrix, is_scaled: bool) -> list[str]:
    genes, doubts = matrix.features, []
    if is_scaled and len(genes) < _FEWEST_GENES_FOR_A_LIBRARY:
        doubts.append(
            f"The values are scaled as raw counts, by the sum of only {len(genes):,} genes. Give "
            "all genes or, if they are scaled already, set `values: normalised` in study.yaml."
        )
    if 2 * len(list(filter(_ACCESSION.fullmatch, genes))) > len(genes):
        doubts.append(
            f"The genes are named by ids, such as {listed(genes, 2)}, so the gene sets must be "
            "too. To use a column of symbols, map it with `columns: {gene: ITS NAME}`."
        )
    if dates := list(filter(_DATE.fullmatch, genes)):
        doubts.append(
            f"A spreadsheet has turned genes into dates: {listed(dates, 5)}. They match no gene "
            "set. Use the file as it was downloaded."
        )
    return doubts
