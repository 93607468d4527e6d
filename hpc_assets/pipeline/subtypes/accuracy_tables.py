"""The tables that hold the calls and scores against the labels."""

from dataclasses import replace

from hpc_assets.lake.schema import Column, Table
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.subtypes.tables import SUBTYPE, VARIANT

_PATIENT_GROUP = Column(
    "patient_group",
    "VARCHAR",
    "A `role` of `subtype_calls`, or `all` where a cohort has several. `shared` is in none.",
)
_GROUP = (c.COHORT, VARIANT, _PATIENT_GROUP)
_KEY = ("cohort", "variant", "patient_group")
_COUNTS = (
    Column("n_slides", "INTEGER", "Slides whose label is a learnt class."),
    replace(c.N_PATIENTS, description="Their patients."),
)
_AUC_INTERVAL = (
    Column(
        "auc_low",
        "DOUBLE",
        "Start of the 95% interval, by a bootstrap of patients. Null if a class has fewer than 5.",
        True,
    ),
    Column("auc_high", "DOUBLE", "Its end.", True),
)
_ACCURACY_INTERVAL = (replace(c.LOW, name="accuracy_low"), replace(c.HIGH, name="accuracy_high"))

SUBTYPE_EVALUATION = Table(
    "subtype_evaluation",
    "How well each ensemble's slide scores and calls match the labels, in each group of patients.",
    (
        *_GROUP,
        Column("is_main", "BOOLEAN", "This variant makes the cohort's calls."),
        *_COUNTS,
        Column("n_classes", "INTEGER", "Classes that have an AUC: those with patients here."),
        Column("macro_auc", "DOUBLE", "The mean of their one-vs-rest AUCs.", True),
        *_AUC_INTERVAL,
        Column("called_by", "VARCHAR", "`majority`, or `forest` if it made any of the calls."),
        Column(
            "n_accuracy_slides",
            "INTEGER",
            "Slides behind the accuracy. `all` leaves out a forest's calibration patients.",
        ),
        Column("n_accuracy_classes", "INTEGER", "Classes among those slides."),
        Column(
            "average_accuracy",
            "DOUBLE",
            "The mean, over those classes, of the share of slides that are called right.",
        ),
        *_ACCURACY_INTERVAL,
        Column(
            "is_in_sample",
            "BOOLEAN",
            "The forest was fitted on these patients, so the accuracy is optimistic.",
        ),
    ),
    key=_KEY,
)
SUBTYPE_CLASS_EVALUATION = Table(
    "subtype_class_evaluation",
    "The same for each class that has patients in the group.",
    (
        *_GROUP,
        SUBTYPE,
        replace(_COUNTS[0], description="Slides with this label."),
        _COUNTS[1],
        Column("auc", "DOUBLE", "Of the class's score, against all other classes.", True),
        *_AUC_INTERVAL,
        Column("accuracy", "DOUBLE", "Share of its slides that are called right.", True),
        *_ACCURACY_INTERVAL,
    ),
    key=(*_KEY, "subtype"),
)
SUBTYPE_ROC = Table(
    "subtype_roc",
    "The points of each class's ROC curve, which starts at (0, 0).",
    (
        *_GROUP,
        SUBTYPE,
        Column("threshold", "DOUBLE", "A score of this class."),
        Column("false_positive_rate", "DOUBLE", "Share of other classes' slides that reach it."),
        Column("true_positive_rate", "DOUBLE", "Share of this class's slides that reach it."),
    ),
    key=(*_KEY, "subtype", "threshold"),
)
SUBTYPE_CONFUSION = Table(
    "subtype_confusion",
    "Slides by label and call. `all` leaves out a forest's calibration patients.",
    (
        *_GROUP,
        Column("label", "VARCHAR", "A learnt class; null for the unclassified samples.", True),
        Column("call", "VARCHAR", "The image's call."),
        Column("n_slides", "INTEGER", "Number of slides. A pair without any has no row."),
    ),
    key=(*_KEY, "label", "call"),
)
SUBTYPE_COMPARISONS = Table(
    "subtype_comparisons",
    "DeLong's test of the cohort's main variant against each other one, on the same slides.",
    (
        *_GROUP,
        Column("other_variant", "VARCHAR", "The ensemble that it is compared with."),
        replace(SUBTYPE, description="The class; null for the macro AUC.").or_null(),
        *_COUNTS,
        Column("n_classes", "INTEGER", "Classes in the AUC. Each needs 5 patients here."),
        Column("auc", "DOUBLE", "The main variant's AUC on these slides and classes."),
        Column("other_auc", "DOUBLE", "The other's."),
        Column("difference", "DOUBLE", "Above 0, the main variant ranks better."),
        c.LOW,
        c.HIGH,
        Column("p", "DOUBLE", "Two-sided, with a patient's slides as one cluster.", True),
    ),
    key=(*_KEY, "other_variant", "subtype"),
)
