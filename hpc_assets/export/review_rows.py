"""What an assessor's workbook holds: today's clusters, with the answers that they may see."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpc_assets.assessment.answers import Decision, Description, Entry, Log, standing
from hpc_assets.assessment.labels import ranked
from hpc_assets.inputs.review_sheets import TEXTS, tissue_title
from hpc_assets.review.shown import Row, Shown

Cells = dict[str, str | float | None]
"""By title."""


class Line(NamedTuple):
    number: int
    gallery: list[Row]
    to_fill: Cells
    to_read: Cells
    """Of these, only `kind`, `clustering`, `assessor` and `answer_id` are read back."""


def sheets_for(shown: Shown, log: Log, assessor: str) -> dict[str, list[Line]]:
    """By the kind of answer."""
    sheets = {"artefact": list(_decisions(shown, log, assessor))}
    described = standing(log.of(Description, shown.clustering))
    kinds = ["description"] + ["consensus"] * (not log.is_blind(assessor, shown.clustering))
    sheets |= {kind: list(_descriptions(shown, described, assessor, kind)) for kind in kinds}
    return {kind: lines for kind, lines in sheets.items() if lines}


def _decisions(shown: Shown, log: Log, assessor: str) -> Iterator[Line]:
    decided = {(e.answer.clustering, e.answer.cluster): e for e in log.of(Decision)}
    for number, row in shown.clusters.items():
        entry = decided.get((row["clustering"], number))
        to_read: Cells = {
            "suggestion": f"drop, for {row['fault']}" if row["fault"] else "keep",
            "in_force": "dropped" if row["is_dropped"] else "kept",
            "decided_by": entry.answer.assessor if entry else None,
            "n_tiles": row["n_tiles"],
            "faulty_share": round(row["faulty_share"], 2),
            **{f"{name}_score": round(row[name], 2) for name in ("blur", "pen", "background")},
            "clustering": row["clustering"],
            "assessor": assessor,
            "answer_id": entry.answer_id if entry else None,
        }
        decision = ("drop" if entry.answer.is_dropped else "keep") if entry else None
        yield Line(number, shown.cluster_gallery(number), {"decision": decision}, to_read)


def _descriptions(
    shown: Shown, described: Sequence[Entry[Description]], assessor: str, kind: str
) -> Iterator[Line]:
    given = {
        e.answer.hpc: e
        for e in described
        if e.answer.kind == kind and (kind == "consensus" or e.answer.assessor == assessor)
    }
    used = (tissue for entry in given.values() for tissue in entry.answer.shares)
    tissues = dict.fromkeys([*(" ".join(t.split()) for t in shown.study.review.tissues), *used])
    for hpc in shown.hpcs:
        entry = given.get(hpc.number)
        percents = entry.answer.percents if entry else {}
        to_fill: Cells = {tissue_title(t): percents.get(t) or None for t in tissues}
        to_fill |= {name: getattr(entry.answer, name) if entry else None for name in TEXTS}
        to_read: Cells = {"graph_proposes": hpc.super_cluster}
        if kind == "consensus":
            own = (e.answer for e in described if e.answer.kind == "description")
            to_read["descriptions"] = "\n".join(_summary(d) for d in own if d.hpc == hpc.number)
        to_read |= {"kind": kind, "clustering": shown.clustering, "assessor": assessor}
        to_read["answer_id"] = entry.answer_id if entry else None
        gallery = next(filter(None, shown.galleries(hpc.number).values()), [])
        yield Line(hpc.number, gallery, to_fill, to_read)


def _summary(each: Description) -> str:
    shares = ", ".join(f"{tissue} {each.shares[tissue]:.0%}" for tissue in ranked(each.shares))
    return f"{each.assessor}: {each.short_label} ({shares})"
