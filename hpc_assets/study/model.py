"""A study: its cohorts, their files, and the settings."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from hpc_assets.study.presets import PRESETS
from hpc_assets.study.settings import (
    Artefacts,
    Atlas,
    Biology,
    Compute,
    Encoder,
    Folds,
    Maps,
    Section,
    Survival,
    Tiling,
)


def _from_study_folder(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path.expanduser()


StudyPath = Annotated[Path, AfterValidator(_from_study_folder)]
# Dagster reserves | , [ ] and ... in partition keys, and the name is also part of file names.
CohortName = Annotated[str, Field(pattern=r"^\w(\.?[\w -])*\.?$", max_length=64)]


class TableSource(Section):
    path: StudyPath
    """CSV or TSV (also gzipped), Excel or Parquet."""
    sheet: str | None = None
    """Sheet of an Excel file. By default, the first."""
    columns: dict[str, str] = Field({})
    """Our column names mapped to the file's, as in `{patient_id: case}`."""
    where: dict[str, str | tuple[str, ...]] = Field({})
    """Keep rows whose column has this value, or one of these."""
    time_unit: Literal["days", "months", "years"] | None = None
    """Unit of `<endpoint>_time` columns."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value


class ExpressionSource(TableSource):
    values: Literal["auto", "counts", "normalised"] = "auto"
    """`counts` are scaled to counts per million, and `normalised` values are left as they are."""


class Cohort(Section):
    slides: StudyPath
    """Folder of slides, searched recursively."""
    manifest: TableSource | None = None
    """Table of `slide_id` and `patient_id`, with optional `site` and `mpp`."""
    clinical: TableSource | None = None
    """Table of patients and outcomes."""
    frozen_sections: bool = False
    """Also use slides that their TCGA barcode marks as frozen sections."""
    expression: ExpressionSource | None = None
    """Table of gene expression, with patients in rows or in columns."""
    immune: TableSource | None = None
    """Table of immune or other numeric features, with patients in rows or in columns."""
    subtypes: TableSource | None = None
    """Table of `patient_id` and `subtype`, or the CMS labels. Read, but not yet modelled."""
    rna_scores: TableSource | None = None
    """Accepted, but not analysed by this version."""
    annotations: StudyPath | None = None
    """Accepted, but not analysed by this version."""


class Subtyping(Section):
    tile_px: int = Field(512, ge=32, le=2048)
    mpp: float = Field(2.0, ge=0.1, le=16)
    region: Literal["outlines", "tissue"] | tuple[int, ...] = "outlines"


class Study(Section):
    preset: Literal["paper", "small"] = "paper"
    """`paper` for the paper's values, or `small` for a laptop's CPU."""
    discovery: str
    """The cohort that every model is fitted on."""
    cohorts: dict[CohortName, Cohort] = Field(min_length=1, max_length=100)
    """Cohorts by name."""
    lake: StudyPath = Path("lake")
    """Folder for all results and for Dagster's run history."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seed of every random choice."""
    synthetic: bool = False
    """Mark the data as synthetic on the command line, in the UI and in the catalog."""
    gene_sets: str | Path | None = None
    """A GMT file, or the name of an Enrichr library, which is downloaded once."""
    artefact_reviews: TableSource | None = None
    """Table of people's decisions to keep or drop artefact clusters. A refit applies it."""
    subtyping: Subtyping | None = None
    """Accepted, but not analysed by this version."""
    tiling: Tiling = Tiling()
    encoder: Encoder = Encoder()
    folds: Folds = Folds()
    artefacts: Artefacts = Artefacts()
    atlas: Atlas = Atlas()
    survival: Survival = Survival()
    biology: Biology = Biology()
    maps: Maps = Maps()
    compute: Compute = Compute()

    @model_validator(mode="before")
    @classmethod
    def _lay_over_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        # A section whose lines are all commented out is no section.
        sections = (name for name, f in cls.model_fields.items() if isinstance(f.default, Section))
        given = given | {name: {} for name in sections if given.get(name) is None}
        preset = PRESETS.get(str(given.get("preset")), {})
        return given | {
            name: defaults | given.get(name, {})
            for name, defaults in preset.items()
            if isinstance(given.get(name, {}), dict)
        }

    @field_validator("lake")
    @classmethod
    def _one_spelling(cls, path: Path) -> Path:
        return path.resolve()

    @field_validator("gene_sets")
    @classmethod
    def _file_or_library(cls, given: str | Path | None, info: ValidationInfo) -> str | Path | None:
        """Only a bare word that names no file stays text, and may be sent out as a library."""
        if given is None:
            return None
        path = _from_study_folder(Path(given), info)
        is_word = isinstance(given, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", given)
        return given if is_word and not path.exists() else path

    @model_validator(mode="after")
    def _discovery_is_a_cohort(self) -> Self:
        if self.discovery not in self.cohorts:
            raise ValueError(
                f"discovery is '{self.discovery}', but must be one of: {', '.join(self.cohorts)}"
            )
        return self

    @property
    def fold_names(self) -> list[str]:
        return [*map(str, range(self.folds.count)), "all"]

    @property
    def named_inputs(self) -> list[str]:
        """Which inputs there are, without the paths, which change when a study moves."""
        keys = [
            f"{name}.{key}"
            for name, cohort in self.cohorts.items()
            for key, value in cohort
            if value
        ]
        return [*keys, *self.unused_keys(), Path(self.gene_sets or "").name]

    def unused_keys(self) -> list[str]:
        """Keys that are set, for analyses that this version does not have."""
        given: dict[str, object] = {"subtyping": self.subtyping}
        for name, cohort in self.cohorts.items():
            for key in ("rna_scores", "annotations"):
                given[f"cohorts.{name}.{key}"] = getattr(cohort, key)
        return [key for key, value in given.items() if value]
