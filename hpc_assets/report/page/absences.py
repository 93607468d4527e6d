"""Why an analysis has no results: an input that was not given, or what its check reported."""

from hpc_assets.report.page.formats import listed
from hpc_assets.report.page.frames import cohort_names, first_row
from hpc_assets.report.page.notes import messages
from hpc_assets.report.results import Results

_MOST_MESSAGES = 3
_UNKNOWN = "This analysis gave no results, and its checks reported no cause."
_NO_MODEL = "This needs a survival model, and the summary says why there is none."
_NO_BASELINE_HAZARD = (
    "Calibration curves and Brier scores need the training patients' event times, which a bundle "
    "does not hold."
)
_NO_OUTCOMES = (
    "The patients were scored, and `hpc sql patient_risk` lists them. The scores were not "
    "evaluated, because no cohort has a `clinical` table with outcomes."
)
_OF_SCORES = ("evaluation", "kaplan_meier", "hazard_ratios", "time_auc", "calibration")


def absences(results: Results) -> dict[str, list[str]]:
    """Sentences by analysis. There are none for one that has all its results."""
    return {
        "model": _model(results),
        "artefacts": _artefacts(results),
        "atlas": _if_empty(results, "atlas", messages(results, "atlas")),
        **{asset: _of_scores(results, asset) for asset in _OF_SCORES},
        "arm_interactions": _interactions(results),
        "shap": _if_empty(results, "hpc_importance", _without_model(results)),
        "immune": _of_cohorts(results, "immune_correlations", "immune", "immune_features"),
        "gsea": _of_cohorts(results, "gsea_results", "expression", "expression"),
    }


def _if_empty(results: Results, table: str, causes: list[str]) -> list[str]:
    return [] if results.read(table).height else causes[:_MOST_MESSAGES] or [_UNKNOWN]


def _model(results: Results) -> list[str]:
    study, chosen = results.study, first_row(results.read("chosen_model"))
    if chosen and chosen["alpha"] is not None:
        return messages(results, "cox_model") if results.read("cox_model").is_empty() else []
    if study.bundle:
        return ["The bundle has no survival model, so there are no risk scores."]
    if study.cohorts[study.discovery].clinical is None:
        key = f"cohorts.{study.discovery}.clinical"
        return [f"There is no survival model, because study.yaml has no `{key}`."]
    return [(chosen and chosen["reason"]) or "There is no survival model."]


def _without_model(results: Results) -> list[str]:
    return [_NO_MODEL] if _model(results) else []


def _artefacts(results: Results) -> list[str]:
    if not results.study.artefacts.enabled:
        return ["No tile was removed, because `artefacts.enabled` is false in study.yaml."]
    if results.study.rests_on_features and results.read("artefacts").is_empty():
        return [
            "No tile was removed, because artefacts are found in pixels, and features have none."
        ]
    return _if_empty(results, "artefacts", messages(results, "artefact_clusters"))


def _of_scores(results: Results, asset: str) -> list[str]:
    if results.study.bundle and not _model(results):
        if asset == "calibration":
            return [_NO_BASELINE_HAZARD]
        if results.read("evaluation").is_empty():
            return [_NO_OUTCOMES]
    causes = messages(results, asset) or messages(results, "nested_scores")
    return _if_empty(results, asset, causes or _without_model(results))


def _interactions(results: Results) -> list[str]:
    if not results.study.survival.separate_arms:
        return ["Arms were not compared, because study.yaml has no `survival.separate_arms`."]
    causes = messages(results, "arm_interactions") or messages(results, "arm_models")
    return _if_empty(results, "arm_interactions", causes)


def _of_cohorts(results: Results, asset: str, key: str, intake: str) -> list[str]:
    study, found = results.study, results.read(asset)
    tested = found.drop_nulls("rho") if "rho" in found.columns else found
    lacking = [name for name in cohort_names(study) if name not in tested["cohort"]]
    not_given = [name for name in lacking if getattr(study.cohorts[name], key) is None]
    sentences = []
    for name in (name for name in lacking if name not in not_given):
        causes = messages(results, asset, name) or messages(results, intake, name) or [_UNKNOWN]
        sentences.append(f"No results for {name}. {causes[0]}")
    if not_given:
        cohort = not_given[0] if len(not_given) == 1 else "<name>"
        sentences.append(
            f"Not run for {listed(not_given)}, because study.yaml has no `cohorts.{cohort}.{key}`."
        )
    return sentences
