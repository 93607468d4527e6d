"""The slides' scores and calls against their labels, and the variants against each other."""

from collections.abc import Iterator, Sequence

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline.subtypes.accuracy_tables import (
    SUBTYPE_CLASS_EVALUATION,
    SUBTYPE_COMPARISONS,
    SUBTYPE_CONFUSION,
    SUBTYPE_EVALUATION,
    SUBTYPE_ROC,
)
from hpc_assets.pipeline.subtypes.tables import (
    SUBTYPE_CALLS,
    SUBTYPE_CLASSES,
    SUBTYPE_VARIANT_SCORES,
)
from hpc_assets.pipeline.subtypes.training_set import class_names
from hpc_assets.progress import progress
from hpc_assets.subtypes.accuracy import class_aucs, class_recalls, roc_curve
from hpc_assets.subtypes.delong import compare_aucs
from hpc_assets.subtypes.evaluated import (
    IS_CLASSIFIED,
    IS_IN_SAMPLE,
    class_codes,
    fairly_called,
    patient_codes,
    patient_groups,
    score_matrix,
    variant_calls,
)

Row = tuple[object, ...]
Key = tuple[str, str, str]
"""Cohort, variant and group of patients."""

_CHECK = "subtypes_can_be_evaluated"
_ABSENT = (None, None, None)


@Step(
    group="subtypes",
    writes=(
        *(SUBTYPE_EVALUATION, SUBTYPE_CLASS_EVALUATION, SUBTYPE_ROC),
        *(SUBTYPE_CONFUSION, SUBTYPE_COMPARISONS),
    ),
    reads=(SUBTYPE_CLASSES, SUBTYPE_CALLS, SUBTYPE_VARIANT_SCORES),
    settings=("seed", "survival.bootstrap_draws"),
    checks={_CHECK: "Every labelled cohort has enough patients for an AUC and DeLong's test."},
)
def subtype_evaluation(work: Work) -> None:
    """AUC, ROC curves, confusion and average accuracy by group of patients, and DeLong's test."""
    classes = class_names(work)
    slides = variant_calls(work.read(SUBTYPE_CALLS), work.read(SUBTYPE_VARIANT_SCORES), classes)
    labelled = slides.filter(IS_CLASSIFIED)
    groups = list(_groups(labelled))
    found = [
        _evaluate(work, key, rows, classes)
        for key, rows in progress(groups, len(groups), "Evaluating subtypes")
    ]
    by_class = [row for _, rows in found for row in rows]
    work.write(SUBTYPE_EVALUATION, SUBTYPE_EVALUATION.from_rows([row for row, _ in found]))
    work.write(SUBTYPE_CLASS_EVALUATION, SUBTYPE_CLASS_EVALUATION.from_rows(by_class))
    curves = [point for key, rows in groups for point in _roc_points(key, rows, classes)]
    work.write(SUBTYPE_ROC, SUBTYPE_ROC.from_rows(curves))
    work.write(SUBTYPE_CONFUSION, SUBTYPE_CONFUSION.from_rows(list(_confusion(slides))))
    work.write(
        SUBTYPE_COMPARISONS, SUBTYPE_COMPARISONS.from_rows(_compare(work, labelled, classes))
    )


def _groups(slides: pl.DataFrame) -> Iterator[tuple[Key, pl.DataFrame]]:
    for cohort, variant in slides["cohort", "variant"].unique().sort(pl.all()).rows():
        for group, rows in patient_groups(slides.filter(cohort=cohort, variant=variant)):
            yield (cohort, variant, group), rows


def _counts(slides: pl.DataFrame) -> tuple[int, int]:
    return slides.height, slides["patient_id"].n_unique()


def _evaluate(
    work: Work, key: Key, slides: pl.DataFrame, classes: Sequence[str]
) -> tuple[Row, list[Row]]:
    bootstrap = (work.study.seed, work.study.survival.bootstrap_draws)
    scores, labels = score_matrix(slides["scores"], classes), class_codes(slides["label"], classes)
    aucs = class_aucs(scores, labels, patient_codes(slides), *bootstrap)
    called = fairly_called(key[2], slides)
    calls, truth = (class_codes(called[name], classes) for name in ("call", "label"))
    recalls = class_recalls(calls, truth, patient_codes(called), *bootstrap)
    if aucs.mean is None and slides["is_main"][0]:
        message = (
            f"No AUC for the `{key[2]}` patients: all {_counts(slides)[1]} with a label are "
            f"'{slides['label'][0]}'. Add labelled patients of another class."
        )
        work.report(_CHECK, Problem(key[0], message))
    whole = (
        *(*key, slides["is_main"][0], *_counts(slides), len(aucs.classes), *(aucs.mean or _ABSENT)),
        "forest" if "forest" in called["called_by"] else "majority",
        *(called.height, len(recalls.classes), *(recalls.mean or _ABSENT)),
        called.select(IS_IN_SAMPLE.any()).item(),
    )
    return whole, [
        (*key, name, *_counts(own), *aucs.classes.get(k, _ABSENT), *recalls.classes.get(k, _ABSENT))
        for k, name in enumerate(classes)
        if (own := slides.filter(label=name)).height
    ]


def _roc_points(key: Key, slides: pl.DataFrame, classes: Sequence[str]) -> Iterator[Row]:
    for name, scores in zip(classes, score_matrix(slides["scores"], classes).T, strict=True):
        is_positive = (slides["label"] == name).to_numpy()
        if is_positive.any() and not is_positive.all():
            points = zip(*(part.tolist() for part in roc_curve(scores, is_positive)), strict=True)
            yield from ((*key, name, *point) for point in points)


def _confusion(slides: pl.DataFrame) -> Iterator[Row]:
    known = slides.filter(IS_CLASSIFIED | (pl.col("label_status") == "unclassified"))
    for key, rows in _groups(known.with_columns(label=pl.when(IS_CLASSIFIED).then("label"))):
        cells = fairly_called(key[2], rows).group_by("label", "call").len()
        yield from ((*key, *cell) for cell in cells.rows())


def _compare(work: Work, labelled: pl.DataFrame, classes: Sequence[str]) -> list[Row]:
    mains = labelled.filter(is_main=True).select("cohort", "slide_id", main_scores="scores")
    pairs = labelled.filter(is_main=False).join(
        mains, on=("cohort", "slide_id"), maintain_order="left"
    )
    rows: list[Row] = []
    for (cohort, other, group), slides in _groups(pairs):
        with work.attempt(_CHECK, f"{cohort}, {group} patients, against {other}"):
            found = compare_aucs(
                score_matrix(slides["main_scores"], classes),
                score_matrix(slides["scores"], classes),
                class_codes(slides["label"], classes),
                patient_codes(slides),
            )
            key, counts = (cohort, slides["main"][0], group, other), _counts(slides)
            rows.append((*key, None, *counts, len(found.classes), *found.macro))
            rows += [(*key, classes[k], *counts, 1, *each) for k, each in found.classes.items()]
    return rows
