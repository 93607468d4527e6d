"""What `subtype_association.html` shows."""

from typing import Any

import polars as pl

from hpc_assets.report.figures.listing import endpoint_name
from hpc_assets.report.figures.subtypes.makeup import FEWEST_TILES, has_enough_tiles
from hpc_assets.report.figures.subtypes.survival import by_endpoint
from hpc_assets.report.figures.subtypes.traits import MARKED_Q, telling_levels
from hpc_assets.report.page.formats import listed
from hpc_assets.report.page.frames import Row, cohort_names, rows_by
from hpc_assets.report.results import Results
from hpc_assets.subtypes.groupings import GROUPINGS
from hpc_assets.subtypes.patterns import LEAST_TILES

_MOST_TRAIT_ROWS = 200
_TOP_HPCS = 4
_LEAST_SHARE = 0.01
"""Of a subtype, for an HPC to be named among its most enriched."""
_LEFT_OUT = {
    "shared": "also in the discovery cohort",
    "calibration": "in the forest's calibration set",
    "arm": "outside the validation arms",
    "no_outcome": "without this outcome",
}


def subtype_association(results: Results) -> dict[str, Any]:
    """Empty without subtype calls."""
    calls = results.read("patient_subtypes")
    cohorts = [name for name in cohort_names(results.study) if name in calls["cohort"]]
    if not cohorts:
        return {}

    def by_cohort(table: str) -> dict[str, pl.DataFrame]:
        parts = {name: results.read(table).filter(cohort=name) for name in cohorts}
        return {name: rows for name, rows in parts.items() if len(rows)}

    traits, makeup = by_cohort("subtype_traits"), by_cohort("subtype_hpcs")
    curves, patterns = by_cohort("subtype_kaplan_meier"), by_cohort("subtype_patterns")
    return {
        "traits": {name: _traits(rows) for name, rows in traits.items()},
        "no_traits": _absence(results, [name for name in cohorts if name not in traits], "traits"),
        "marked_q": MARKED_Q,
        "survival": _survival(results),
        "no_survival": _absence(
            results, [name for name in cohorts if name not in curves], "clinical"
        ),
        "groupings": GROUPINGS,
        "makeup": {name: _top_hpcs(rows) for name, rows in makeup.items()},
        "no_makeup": [name for name in cohorts if name not in makeup],
        "patterns": [row for rows in patterns.values() for row in rows.to_dicts()],
        "least_tiles": LEAST_TILES,
        "least_share": _LEAST_SHARE,
        "fewest_tiles": FEWEST_TILES,
    }


def _absence(results: Results, cohorts: list[str], key: str) -> list[str]:
    not_given = [name for name in cohorts if getattr(results.study.cohorts[name], key) is None]
    cause = {
        "traits": "It needs called patients with traits, some classified and some left "
        "unclassified by the `subtypes` table.",
        "clinical": "No called patient who may be evaluated has an outcome; `subtype_follow_up` "
        "and the `clinical` table show why.",
    }[key]
    sentences = []
    if given := [name for name in cohorts if name not in not_given]:
        sentences.append(f"No results for {listed(given)}. {cause}")
    if not_given:
        cohort = not_given[0] if len(not_given) == 1 else "<name>"
        sentences.append(
            f"Not run for {listed(not_given)}, because study.yaml has no `cohorts.{cohort}.{key}`."
        )
    return sentences


def _traits(rows: pl.DataFrame) -> Row:
    telling = telling_levels(rows).sort("p", "subtype", "trait", "level", nulls_last=True)
    return {
        "n_traits": rows["trait"].n_unique(),
        "differing": sorted(set(rows.filter(pl.col("q") < MARKED_Q)["trait"])),
        "is_tested": rows["p"].count() > 0,
        "rows": telling.head(_MOST_TRAIT_ROWS).to_dicts(),
    }


def _survival(results: Results) -> list[Row]:
    place = pl.col("grouping").replace_strict({name: at for at, name in enumerate(GROUPINGS)})
    found = []
    for cohort, endpoint, steps in by_endpoint(results, results.read("subtype_kaplan_meier")):
        tests, terms, patients = (
            results.read(table).filter(cohort=cohort, endpoint=endpoint)
            for table in ("subtype_log_rank", "subtype_hazard_ratios", "subtype_follow_up")
        )
        tests, terms = (each.join(steps, on="grouping", how="semi") for each in (tests, terms))
        counts = dict(patients["left_out"].value_counts().rows())
        found.append(
            {
                "cohort": cohort,
                "endpoint": endpoint_name(results, endpoint),
                "left_out": [
                    f"{counts[key]:,} {why}" for key, why in _LEFT_OUT.items() if key in counts
                ],
                "has_sections": "second_section" in steps["grouping"],
                "overall": tests.filter(pl.col("subtype").is_null()).sort(place).to_dicts(),
                "pairs": tests.drop_nulls("subtype").sort("versus", "subtype", place).to_dicts(),
                "terms": terms.sort("is_adjusted", place, "subtype").to_dicts(),
            }
        )
    return found


def _top_hpcs(rows: pl.DataFrame) -> list[Row]:
    def top(among: pl.DataFrame, column: str) -> dict[str, list[Row]]:
        ranked = among.sort(-pl.col(column), "hpc").group_by("subtype", maintain_order=True)
        return rows_by(ranked.head(_TOP_HPCS), "subtype")

    is_sizeable = has_enough_tiles() & (pl.col("share_of_subtype") >= _LEAST_SHARE)
    largest = top(rows.filter(pl.col("amount") > 0), "share_of_subtype")
    enriched = top(rows.filter(is_sizeable, pl.col("enrichment") > 1), "enrichment")
    amounts = rows.group_by("subtype").agg(pl.sum("amount")).sort("subtype")
    return [
        {
            "subtype": name,
            "tiles": round(amount),
            "largest": largest[name],
            "enriched": enriched[name],
        }
        for name, amount in amounts.rows()
    ]
