"""A patient's trace, for a reader."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_json

from hpc_assets.cli.formats import wrapped, write_table
from hpc_assets.study.pinned import flattened
from hpc_assets.study.subtyping import CohortPlan

Row = dict[str, Any]

_CAUTIONS = (
    "An HPC with a caution may not be a kind of tissue. An unstable one is not found again when "
    "some patients are left out. One that comes mostly from one site or one patient may show a "
    "stain or a scanner."
)


def print_patient(trace: Row, assets: Sequence[str]) -> None:
    """`assets` are in running order."""
    releases = {row["release"] for row in (*trace["scores"], *trace["subtype"])} - {None}
    release = "".join(f", release {name}" for name in releases)
    print(f"\nPatient {trace['patient_id']}, cohort {trace['cohort']}{release}")
    if trace["why_unscored"]:
        print(wrapped(f"No HPC score. {trace['why_unscored']}"))
    _print_scores(trace["scores"])
    _print_subtype(trace["subtype"])
    _print_hpcs(trace["hpcs"])
    _print_tiles(trace["tiles"])
    _print_slides(trace["slides"])
    place = {asset: position for position, asset in enumerate(assets)}
    stages = sorted(filter(_is_reported, trace["stages"]), key=lambda s: place.get(s["asset"], 0))
    _table("Models", (stage for stage in stages if stage["model_key"]), "address", "model_key")
    _print_parameters(stages, trace["cohort"])
    _print_runs(stages)


def _table(title: str, rows: Iterable[Row], *names: str) -> None:
    """The HPCs' cautions and labels come last, where any row has one."""
    rows = list(rows)
    names += tuple(name for name in ("caution", "label") if any(row.get(name) for row in rows))
    if cells := [[row[name] for name in names] for row in rows]:
        print(f"\n{title}")
        write_table(names, cells)


def _print_scores(scores: list[Row]) -> None:
    _table("Scores", scores, "model", "log_hazard", "high_risk_above", "risk_group", "is_training")
    _warn_if_uncertain(scores, "is_uncertain", "risk group")
    for score in scores[:1]:
        if score["is_unusual"]:
            print(f"Warning: a slide of theirs is unlike the training slides in {score['drift']}.")
        elif score["is_unusual"] is None:
            print("Their slides have not been checked for drift.")
        else:
            print("No slide of theirs is flagged as unlike the training slides.")
        if score["batch_shift"]:
            print(f"Warning: a slide of theirs came in a batch shifted in {score['batch_shift']}.")
    _print_nested([score for score in scores if score["is_training"]])


def _print_nested(fitted: list[Row]) -> None:
    if not fitted:
        return
    nested = [score for score in fitted if score["nested_log_hazard"] is not None]
    text = (
        "Where is_training is true, the model was fitted on this patient's outcome, so do not "
        "compare that score with the outcome."
    )
    if without := [score["model"] for score in fitted if score not in nested]:
        text += (
            f" They have no nested score to use in its place under {', '.join(without)}. If "
            "`hpc run` has finished, `hpc sql problems` says why."
        )
    print(wrapped(text))
    title = "Nested scores, from models fitted without their fold. Compare these with the outcome"
    _table(title, nested, "model", "nested_log_hazard", "nested_risk_group", "held_out_fold")
    _warn_if_uncertain(nested, "nested_is_uncertain", "nested risk group")


def _warn_if_uncertain(scores: list[Row], flag: str, group: str) -> None:
    if models := ", ".join(score["model"] for score in scores if score[flag]):
        text = (
            "Warning: their score is too near the threshold, for their number of tiles, to be sure "
            f"of the {group} under {models}."
        )
        print(wrapped(text))


def _print_subtype(classes: list[Row]) -> None:
    for call in classes[:1]:
        scores = ", ".join(f"{row['subtype']} {row['score']:.2f}" for row in classes)
        label = f" The label is {call['label']}." if call["label"] else ""
        source = f"by {call['called_by']} from {call['n_tiles']:,} tiles ({call['variant']})"
        print("\n" + wrapped(f"Subtype {call['call']}, {source}: {scores}.{label}"))


def _print_hpcs(terms: list[Row]) -> None:
    by_model: dict[str, list[Row]] = defaultdict(list)
    for term in terms:
        by_model[term["model"]].append(term)
    for model, own in by_model.items():
        title = f"Model {model}: each HPC contributes beta * (clr - mean) / sd"
        # The CLR is of the votes wherever the atlas counts them.
        share = "fraction" if own[0]["vote_fraction"] is None else "vote_fraction"
        _table(title, own, "hpc", "n_tiles", share, "clr", "mean", "sd", "beta", "contribution")
        print(f"Their sum is the log hazard, {sum(term['contribution'] for term in own):.4g}.")
    if any(term["caution"] for term in terms):
        print(wrapped(_CAUTIONS))


def _print_tiles(groups: list[Row]) -> None:
    rows = (
        group | group["example"] | ({"hpc": "artefact"} if group["is_artefact"] else {})
        for group in groups
    )
    title = "Tiles, with an example of each kind in level-0 pixels. `hpc sql trace_tiles` has all"
    _table(title, rows, "slide_id", "hpc", "n_tiles", "tile_id", "x", "y", "size")


def _print_slides(slides: list[Row]) -> None:
    if slides:
        print("\nSlide files, in the cohort's folder")
    for slide in slides:
        facts = [slide["status"]]
        if slide["n_tiles"]:
            facts.append(f"{slide['n_tiles']:,} tiles from {slide['mpp']:g} um/px")
        if slide["is_unusual"]:
            facts.append(f"unusual in {slide['drift']}")
        if slide["subtype"]:
            facts.append(f"called {slide['subtype']}")
        print(wrapped(f"{slide['path']}: {'; '.join(facts)}. {slide['reason'] or ''}", 2, 2))
        if slide["sha256"]:
            print(f"    SHA-256 {slide['sha256']}")


def _is_reported(stage: Row) -> bool:
    """The other folds only helped to choose the model, but the subtype ensemble is its folds."""
    if stage["asset"] == "subtype_model":
        return bool(stage["fold"] != "all")
    return stage["fold"] in (None, "all")


def _print_parameters(stages: list[Row], cohort: str) -> None:
    used = {name: value for stage in stages for name, value in stage["settings"].items()}
    if plan := used.pop("subtype_plans", {}).get(cohort):
        own = dict(zip(CohortPlan._fields, plan, strict=False))
        used |= {"subtyping.region": own["region"], "subtyping.tumour": own["tumour"]}
    sections: dict[str, list[str]] = defaultdict(list)
    for name, value in sorted(flattened(used).items()):
        section, _, key = name.rpartition(".")
        text = value if isinstance(value, str) else to_json(value).decode()
        sections[section or "study"].append(f"{key}={text}")
    if sections:
        print("\nParameters")
    for section, values in sorted(sections.items()):
        print(wrapped(f"{section}: {' '.join(values)}", 2, 2))


def _print_runs(stages: list[Row]) -> None:
    runs: dict[str | None, list[Row]] = defaultdict(list)
    for stage in stages:
        runs[stage["run_id"]].append(stage)
    if runs:
        print("\nThe Dagster run that last computed each stage")
    for run_id, own in runs.items():
        print(f"  {run_id or 'No run is recorded'}, {max(stage['committed_at'] for stage in own)}")
        print(wrapped(", ".join(stage["address"] for stage in own), 6))
