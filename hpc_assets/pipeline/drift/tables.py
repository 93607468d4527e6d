"""What the drift checks write, and the flags that the catalog puts beside the scores."""

from hpc_assets.drift.departures import VECTOR_MEASURES
from hpc_assets.lake.schema import Column, Table
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.drift.batches import BATCH

NO_CLEAN_TILES = "no_clean_tiles"

_Z = "As a normal score: 0 is the median training slide, and higher is more unusual."
SCORES = (
    Column("stain_z", "DOUBLE", f"How far the colour is from that of the same HPCs. {_Z}", True),
    Column("distance_z", "DOUBLE", "The same for the tiles' distance from the atlas.", True),
    Column("vote_share_z", "DOUBLE", "The same for how split the tiles' votes are.", True),
    Column("composition_z", "DOUBLE", "The same for how odd the mix of HPCs is.", True),
)
N_COMPARED = Column("n_compared", "INTEGER", "The number of clean tiles that were compared.")
FLAGS = (
    Column(
        "is_unusual",
        "BOOLEAN",
        "The slide, or one of the patient's, is unlike the training slides. Null if not checked.",
        True,
    ),
    Column(
        "drift",
        "VARCHAR",
        f"In what: `stain`, `distance`, `vote_share`, `composition` or `{NO_CLEAN_TILES}`.",
        True,
    ),
)
BESIDE_SCORES = (
    *FLAGS,
    Column("batch_shift", "VARCHAR", "In what the slide's batch, as a whole, is shifted.", True),
)

SLIDE_DRIFT = Table(
    "slide_drift",
    "Each tiled slide against the training slides.",
    (
        c.COHORT,
        c.SLIDE_ID,
        c.PATIENT_ID,
        BATCH,
        Column("is_training", "BOOLEAN", "It is a training slide, so it looks more usual."),
        N_COMPARED,
        *SCORES,
        *FLAGS,
    ),
    key=("cohort", "slide_id"),
)
PATIENT_DRIFT = Table(
    "patient_drift",
    "The flags of each patient's slides, pooled. The catalog puts them beside the scores.",
    (c.COHORT, c.PATIENT_ID, *BESIDE_SCORES),
    key=("cohort", "patient_id"),
)
BATCH_DRIFT = Table(
    "batch_drift",
    "Each batch as a whole against the training slides. Those of its slides that were trained on "
    "are left out, and a batch with fewer than three other patients has no rows.",
    (
        c.COHORT,
        BATCH,
        Column("measure", "VARCHAR", "`stain`, `distance`, `vote_share` or `composition`."),
        Column("n_slides", "INTEGER", "Slides tested."),
        c.N_PATIENTS,
        Column("shift", "DOUBLE", "Its size, roughly in training slides' standard deviations."),
        Column("p", "DOUBLE", "The p-value, not corrected for the four measures."),
        Column("is_shifted", "BOOLEAN", "The shift is significant, and at least 0.5."),
    ),
    key=("cohort", "batch", "measure"),
)
DRIFT_PROFILES = Table(
    "drift_profiles",
    "What was measured on each slide, kept so that its tiles are not read again.",
    (
        c.COHORT,
        c.SLIDE_ID,
        Column("source", "VARCHAR", "Content key of its tiles and of the reference."),
        N_COMPARED,
        *SCORES,
        *(
            Column(name, "FLOAT[]", f"The direction in which its {name} departs.", True)
            for name in VECTOR_MEASURES
        ),
    ),
    key=("cohort", "slide_id"),
)
