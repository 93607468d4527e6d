"""The record of withdrawn patients. It holds salted hashes, and no id."""

import hmac
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, Field

from hpc_assets.errors import Problem
from hpc_assets.inputs.barcodes import parse_barcode
from hpc_assets.inputs.slide_names import slide_id_in, without_folder
from hpc_assets.inputs.spelling import folded
from hpc_assets.lake.files import digest, write_atomically
from hpc_assets.lake.store import Lake, read_manifest

_FILE = "withdrawals.json"
_QUOTED = re.compile(r"(?<!\w)'(.+?)'(?!\w)")


def person(patient_id: str) -> str:
    """The same for every spelling of an id, and for every barcode of a TCGA patient."""
    barcode = parse_barcode(patient_id.strip())
    return folded(barcode.patient_id if barcode else patient_id)


class Withdrawal(BaseModel, frozen=True):
    withdrawn_at: datetime
    ids: frozenset[str]
    """They count in every cohort, so that renaming a cohort brings no one back."""
    namesakes: frozenset[str]
    """Other people with such an id, by cohort and exact spelling."""
    slide_ids: frozenset[str]
    contents: frozenset[str]
    trained: tuple[str, ...]
    """The releases that had been trained on them."""
    has_ids_as_shown: bool = False
    """False in records from before workbooks' ids kept the zeros that their format shows."""


class Register(BaseModel, frozen=True):
    salt: str = Field(default_factory=lambda: secrets.token_hex(16))
    entries: tuple[Withdrawal, ...] = ()

    def entry_of(self, cohort: str, patient_id: str) -> Withdrawal | None:
        if not self.entries:
            return None
        id_, exact = self._hash(person(patient_id)), self._hash(cohort, patient_id)
        unpadded = self._hash(re.sub(r"^0+(?=\d+$)", "", patient_id))
        for entry in self.entries:
            is_theirs = id_ in entry.ids or (unpadded in entry.ids and not entry.has_ids_as_shown)
            if is_theirs and exact not in entry.namesakes:
                return entry
        return None

    def has_patient(self, cohort: str, patient_id: str | None) -> bool:
        return patient_id is not None and self.entry_of(cohort, patient_id) is not None

    def has_slide_id(self, cohort: str, slide_id: str) -> bool:
        return any(self._hash(cohort, folded(slide_id)) in e.slide_ids for e in self.entries)

    def has_content(self, sha256: str | None) -> bool:
        return bool(self.entries) and self.has_fingerprint(digest(sha256))

    def has_fingerprint(self, fingerprint: str) -> bool:
        """For a slide that is known only by the digest of its SHA-256."""
        return any(self._hash(fingerprint) in entry.contents for entry in self.entries)

    def adding(
        self,
        at: datetime,
        patients: Iterable[tuple[str, str]],
        namesakes: Iterable[tuple[str, str]],
        slides: Iterable[tuple[str, str]],
        contents: Iterable[str],
        trained: Iterable[str] = (),
    ) -> "Register":
        """The pairs are of a cohort and an id."""
        entry = Withdrawal(
            withdrawn_at=at,
            ids=frozenset(self._hash(person(id_)) for _, id_ in patients),
            namesakes=frozenset(self._hash(*pair) for pair in namesakes),
            slide_ids=frozenset(self._hash(cohort, folded(id_)) for cohort, id_ in slides),
            contents=frozenset(self._hash(digest(sha256)) for sha256 in contents),
            trained=tuple(trained),
            has_ids_as_shown=True,
        )
        return self.model_copy(update={"entries": (*self.entries, entry)})

    def with_heir(self, release: str, of: set[str]) -> "Register":
        """`release` counts as trained on whomever one of those releases was."""
        entries = tuple(
            entry.model_copy(update={"trained": (*entry.trained, release)})
            if of.intersection(entry.trained) and release not in entry.trained
            else entry
            for entry in self.entries
        )
        return self.model_copy(update={"entries": entries})

    def scrubbed(
        self, cohort: str, problems: Mapping[str, list[Problem]]
    ) -> dict[str, list[Problem]]:
        """The user's files may still hold them, and so the readers' remarks may name them."""
        if not self.entries:
            return dict(problems)

        def is_theirs(name: str) -> bool:
            stem = Path(without_folder(name)).stem
            return self.has_patient(cohort, name) or any(
                self.has_slide_id(cohort, each) for each in (name, stem, slide_id_in(stem))
            )

        def unnamed(quote: re.Match[str]) -> str:
            return "(withdrawn)" if is_theirs(quote[1]) else quote[0]

        return {
            check: [
                Problem(problem.subject, _QUOTED.sub(unnamed, problem.message))
                for problem in found
                if not is_theirs(problem.subject)
            ]
            for check, found in problems.items()
        }

    def _hash(self, *parts: str) -> str:
        return hmac.digest(self.salt.encode(), json.dumps(parts).encode(), "sha256").hex()[:32]


def read_register(lake: Lake) -> Register:
    return read_manifest(lake.root / _FILE, Register) or Register()


def save_register(lake: Lake, register: Register) -> None:
    write_atomically(lake.root / _FILE, register.model_dump_json(indent=1))
