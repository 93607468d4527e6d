"""The ways of sorting a cohort's patients into classes, whose survival is set side by side."""

import polars as pl

from hpc_assets.survival.inference import LEAST_EVENTS

GROUPINGS = {
    "label": "Label",
    "image": "Image, labelled patients",
    "image_all": "Image, all patients",
    "first_section": "Image, first section",
    "second_section": "Image, second section",
}
"""Their names for a reader. The first two have the same patients, and so have the last two."""
SECTIONS = {"first_section": 1, "second_section": 2}


def group_patients(patients: pl.DataFrame, slides: pl.DataFrame) -> pl.DataFrame:
    """patient_id, grouping and subtype.

    `patients` has patient_id, call, label and label_status; `slides` patient_id, section and call.
    """
    classified = patients.filter(label_status="classified")
    recut = patients.join(slides.filter(section=2), on="patient_id", how="semi")
    sections = slides.join(recut, on="patient_id", how="semi")
    parts = {
        "label": classified.with_columns(call="label"),
        "image": classified,
        "image_all": patients,
        **{name: sections.filter(section=section) for name, section in SECTIONS.items()},
    }
    return pl.concat(
        part.select("patient_id", subtype="call").with_columns(grouping=pl.lit(name))
        for name, part in parts.items()
    )


def reference_class(followed: pl.DataFrame) -> str:
    """The commonest label or, without labels, call. `followed` adds `endpoint` and `event`.

    No ratio against a class without events is finite, so a class that has events in more of the
    models comes first. The sections have few patients, and no say.
    """
    rows = followed.filter(~pl.col("grouping").is_in(list(SECTIONS)))
    model = ("endpoint", "grouping")
    is_fitted_event = pl.col("event") & (pl.col("event").sum().over(model) >= LEAST_EVENTS)

    def patients(grouping: str) -> pl.Expr:
        return pl.col("patient_id").filter(pl.col("grouping") == grouping).n_unique()

    ranks = (
        rows.with_columns(event=is_fitted_event)
        .group_by("subtype")
        .agg(
            models=pl.struct(model).filter("event").n_unique(),
            labels=patients("label"),
            calls=patients("image_all"),
        )
        .sort("models", "labels", "calls", "subtype", descending=[True, True, True, False])
    )
    return str(ranks["subtype"][0])
