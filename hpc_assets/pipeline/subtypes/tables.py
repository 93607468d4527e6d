"""The tables that lead from labels to calls, which every subtype analysis reads."""

from dataclasses import replace

from hpc_assets.lake.releases import RELEASE
from hpc_assets.lake.schema import Column, Table
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.drift.tables import BESIDE_SCORES

SUBTYPE = Column("subtype", "VARCHAR", "A class of `subtype_classes`.")
VARIANT = Column(
    "variant", "VARCHAR", "The ensemble, by its scale and training, as in `2um_adversarial`."
)
TILE_MPP = Column("tile_mpp", "DOUBLE", "The scale of the tiles, as `subtyping.mpp` gives it.")
ROLE = Column(
    "role",
    "VARCHAR",
    "`out_of_fold`: a training patient, scored by the one model that left them out. `unseen`: no "
    "model saw them. `adaptation`: training saw their tiles, unlabelled. `calibration`: the forest "
    "may have seen their label. `shared`: a training patient in another cohort, or merged "
    "with one of another fold; never evaluated.",
)
_SCORE = Column("score", "DOUBLE", "Share of the tiles that are of this class.")
_CALL = (
    c.N_TILES,
    Column("call", "VARCHAR", "The class with most tiles, or else the forest's."),
    Column(
        "secondary_call",
        "VARCHAR",
        "The best other class, if its score reaches `subtyping.secondary_share`.",
        True,
    ),
    Column("entropy", "DOUBLE", "Of the scores, in bits: 0 when all tiles agree."),
    Column("called_by", "VARCHAR", "`majority` or `forest`."),
    VARIANT,
    ROLE,
    Column("label", "VARCHAR", "The patient's subtype in the label table, such as RNA's.", True),
    Column(
        "label_status",
        "VARCHAR",
        "`classified`; `unclassified` in the table; `absent` from it; or `other`, a class that "
        "was not learnt.",
    ),
)

SUBTYPE_CLASSES = Table(
    "subtype_classes",
    "The classes that are learnt. It is empty when there is no subtype model.",
    (
        replace(SUBTYPE, description="The class, as the discovery cohort's labels spell it."),
        Column("position", "INTEGER", "Its place in lists of probabilities, from 1, as in SQL."),
        replace(c.N_PATIENTS, description="Discovery patients that it is learnt from."),
    ),
    key=("subtype",),
)
SUBTYPE_TILING = Table(
    "subtype_tiling",
    "How the cutting of each usable slide's subtype tiles went, at each scale.",
    (c.COHORT, c.SLIDE_ID, TILE_MPP, c.STATUS, c.REASON, c.N_TILES.or_null(), c.PACK.or_null()),
    key=("cohort", "slide_id", "tile_mpp"),
)
SUBTYPE_TILES = Table(
    "subtype_tiles",
    "Each subtype tile's class. These tiles overlap, and their ids are not those of `tiles`.",
    (
        c.COHORT,
        c.SLIDE_ID,
        c.TILE_ID,
        *c.TILE_BOX,
        Column("grid_row", "INTEGER", "Its row in the grid of overlapping tiles, from 0."),
        Column("grid_column", "INTEGER", "Its column."),
        replace(SUBTYPE, description="The most probable class."),
        Column("confidence", "FLOAT", "That class's probability."),
        Column("probabilities", "FLOAT[]", "Of every class, in the order of `subtype_classes`."),
    ),
    key=("cohort", "slide_id", "tile_id"),
)
SUBTYPE_SLIDES = Table(
    "subtype_slides",
    "What gave each slide's rows of `subtype_tiles`.",
    (
        c.COHORT,
        c.SLIDE_ID,
        c.PATIENT_ID,
        VARIANT,
        ROLE,
        replace(
            c.HELD_OUT_FOLD, description="The one model that scored it; null for the ensemble."
        ).or_null(),
        c.N_TILES,
        c.PACK,
    ),
    key=("cohort", "slide_id"),
)
SUBTYPE_VARIANT_SCORES = Table(
    "subtype_variant_scores",
    "Each slide's scores under every ensemble that is applied to its cohort.",
    (
        c.COHORT,
        VARIANT,
        c.SLIDE_ID,
        SUBTYPE,
        _SCORE,
        Column("mean_probability", "DOUBLE", "The class's mean probability, which breaks ties."),
    ),
    key=("cohort", "variant", "slide_id", "subtype"),
)
SUBTYPE_SCORES = Table(
    "subtype_scores",
    "Each slide's score for each class. A training patient's are out-of-fold.",
    (c.COHORT, c.SLIDE_ID, SUBTYPE, _SCORE),
    key=("cohort", "slide_id", "subtype"),
    added=(RELEASE,),
)
SUBTYPE_CALLS = Table(
    "subtype_calls",
    "Each slide's subtype. Slides without a label are called too.",
    (
        c.COHORT,
        c.SLIDE_ID,
        c.PATIENT_ID,
        Column("section", "INTEGER", "Its place among the patient's slides, by id, from 1."),
        *_CALL,
    ),
    key=("cohort", "slide_id"),
    added=(RELEASE, *BESIDE_SCORES),
)
PATIENT_SUBTYPE_SCORES = Table(
    "patient_subtype_scores",
    "Each patient's score for each class, over the tiles of all their slides.",
    (c.COHORT, c.PATIENT_ID, SUBTYPE, _SCORE),
    key=("cohort", "patient_id", "subtype"),
)
PATIENT_SUBTYPES = Table(
    "patient_subtypes",
    "Each patient's subtype, from those scores.",
    (c.COHORT, c.PATIENT_ID, Column("n_slides", "INTEGER", "Slides with tiles."), *_CALL),
    key=("cohort", "patient_id"),
    added=(RELEASE, *BESIDE_SCORES),
)
