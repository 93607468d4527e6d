"""Columns that mean the same in every table."""

from hpc_assets.lake.schema import Column

COHORT = Column("cohort", "VARCHAR", "The cohort's name in study.yaml.")
FOLD = Column("fold", "VARCHAR", "`all`, or the fold whose patients the model was fitted without.")
RESOLUTION = Column("resolution", "DOUBLE", "Leiden resolution.")
PATIENT_ID = Column("patient_id", "VARCHAR", "The patient, as the clinical table spells them.")
SLIDE_ID = Column("slide_id", "VARCHAR", "The slide's file name without its extension.")
TILE_ID = Column("tile_id", "INTEGER", "The tile's place in its slide's grid, row by row.")
HPC = Column("hpc", "INTEGER", "The cluster, from 0 by falling size, in this fold and resolution.")
SITE = Column("site", "VARCHAR", "The contributing site.", is_nullable=True)
SHA256 = Column("sha256", "VARCHAR", "SHA-256 of the slide's content.")
MPP = Column("mpp", "DOUBLE", "Level-0 pixel size in micrometres.")
STATUS = Column("status", "VARCHAR", "`pending`, `done`, `empty`, `quarantined` or `excluded`.")
REASON = Column("reason", "VARCHAR", "Why the slide has no tiles, and what to do.", True)
N_TILES = Column("n_tiles", "BIGINT", "Number of tiles.")
ALPHA = Column("alpha", "DOUBLE", "Ridge penalty, on lifelines' scale.")
ENDPOINT = Column("endpoint", "VARCHAR", "The outcome, such as `os` or `pfi`.")
MODEL = Column("model", "VARCHAR", "`hpc`, the ridge Cox model on HPC compositions.")
LOG_HAZARD = Column("log_hazard", "DOUBLE", "Log hazard ratio to the mean training patient.")
