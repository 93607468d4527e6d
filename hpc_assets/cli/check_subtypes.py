"""What `hpc check` says of subtype labels and tumour outlines."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from hpc_assets.errors import Problem
from hpc_assets.inputs.spelling import folded, listed
from hpc_assets.study.model import Study
from hpc_assets.subtypes.patients import learnable_classes

_PATIENT = ("cohort", "patient_id")


@dataclass(frozen=True)
class SubtypeInputs:
    """The tables of all cohorts, with only the usable slides."""

    study: Study
    slides: pl.DataFrame
    labels: pl.DataFrame
    outlines: pl.DataFrame

    def describe(self, cohort: str) -> Iterator[str]:
        if cohort in self.labels["cohort"]:
            counts = self._patients(cohort, self.slides)
            unclassified = counts.pop(None, 0)
            parts = [f"{name} {count:,}" for name, count in counts.items()]
            parts.append(f"unclassified {unclassified:,}")
            yield f"  Patients with a usable slide, by subtype: {', '.join(parts)}."
        if (outlines := self.outlines.filter(cohort=cohort)).height:
            found = outlines["outline"].count()
            yield f"  {found:,} of {outlines.height:,} usable slides have a tumour outline."

    def problems(self) -> Iterator[Problem]:
        discovery, least = self.study.discovery, self.study.subtyping.min_patients
        if discovery not in self.labels["cohort"]:
            return
        if self.study.rests_on_features:
            yield Problem(discovery, "Subtypes are learnt from slides, and it has feature files.")
            return
        without = self.outlines.filter(pl.col("outline").is_null())
        slides = self.slides.join(without, on=("cohort", "slide_id"), how="anti")
        labelled = self.labels.filter(cohort=discovery).join(slides, on=_PATIENT, how="semi")
        yield from learnable_classes(labelled, least)[1]
        counts = {name: n for name, n in self._patients(discovery, slides).items() if name}
        for name in (name for name, count in counts.items() if not count):
            yield Problem(
                name,
                "No slide can get this class, since none of its discovery patients has a usable "
                "slide with a region. Check their slides and outlines.",
            )
        known = set(map(folded, counts))
        for (cohort,), rows in self.labels.drop_nulls().group_by("cohort", maintain_order=True):
            if odd := sorted({name for name in rows["subtype"] if folded(name) not in known}):
                yield Problem(
                    str(cohort),
                    f"The discovery cohort has no class {listed(odd)}, so these labels are not "
                    f"evaluated. If they mean one of {listed(counts)}, spell them so.",
                )

    def _patients(self, cohort: str, slides: pl.DataFrame) -> dict[str | None, int]:
        """Those with one of `slides`, by class. A class without any still has its count."""
        labels = self.labels.filter(cohort=cohort)
        counts = Counter(labels.join(slides, on=_PATIENT, how="semi")["subtype"])
        return {name: counts[name] for name in labels["subtype"].unique().sort()}
