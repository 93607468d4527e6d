"""Gene sets, from a GMT file or an Enrichr library."""

import io
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from hpc_assets.errors import Problem, StudyError
from hpc_assets.inputs import limits
from hpc_assets.inputs.delimited import decode, parse
from hpc_assets.inputs.rows import read_bytes, reading
from hpc_assets.inputs.spelling import listed, quoted
from hpc_assets.inputs.table import is_missing, trimmed

SCHEMA = pl.Schema({"gene_set": pl.String, "gene": pl.String})


@dataclass(frozen=True)
class GeneSets:
    members: pl.DataFrame
    """gene_set, gene; sorted."""
    problems: list[Problem]


def read_gmt(path: Path) -> GeneSets:
    """A line is a name, a description and the genes. Enrichr's descriptions are empty."""
    with reading(path):
        lines = io.StringIO(decode(path, read_bytes(path)), newline="")
    sets: dict[str, set[str]] = {}
    descriptions, bare = [], []
    for number, row in parse(path, lines, 0, "\t"):
        name, *rest = [" ".join(trimmed(cell).split()) for cell in row] or [""]
        # Enrichr may add a weight, as in `TP53,1.0`.
        genes = {cell.partition(",")[0] for cell in rest[1:] if not is_missing(cell)}
        if name.startswith("#") or not (name or genes):
            continue
        if not (name and genes):
            bare.append(name or f"row {number}")
        elif sets.setdefault(name, genes) != genes:
            raise StudyError(
                f"{path}, row {number}: {quoted(name)} is defined twice, with different genes. "
                "Rename or delete one."
            )
        descriptions += rest[:1]
    if not sets:
        raise StudyError(
            f"{path} holds no gene set. Each line of a GMT file has a name, a description and "
            "the genes, with tabs between them. Check the file, and save it with tabs."
        )
    rows = [(name, gene) for name in sorted(sets) for gene in sorted(sets[name])]
    members = pl.DataFrame(rows, SCHEMA, orient="row")
    return GeneSets(members, _problems(path, bare, descriptions, set(members["gene"])))


def download_library(name: str) -> str:
    """The text of a GMT file. gseapy asks for a name only if Enrichr's own list has it."""
    import gseapy

    try:
        sets = gseapy.get_library(name, max_size=limits.MAX_ROWS)
    except Exception as error:  # gseapy raises bare Exceptions.
        raise StudyError(
            f"`gene_sets` is '{name}', which is no file beside study.yaml, and Enrichr's library "
            f"of that name could not be downloaded: {quoted(error)}. Check the name, or download "
            "the GMT file from maayanlab.cloud/Enrichr or MSigDB and give its path as `gene_sets`."
        ) from error
    return "".join("\t".join([title, "", *genes]) + "\n" for title, genes in sets.items())


def _problems(
    path: Path, bare: list[str], descriptions: list[str], genes: set[str]
) -> list[Problem]:
    messages = []
    if bare:
        messages.append(
            f"Lines without a name or without genes are left out: {listed(bare)}. If they are "
            "sets, put tabs between the name, the description and each gene."
        )
    if 2 * sum(description in genes for description in descriptions) > len(descriptions):
        messages.append(
            "The second column is read as descriptions, but looks like genes. If it is, insert "
            "an empty column before it."
        )
    return [Problem(path.name, message) for message in messages]
