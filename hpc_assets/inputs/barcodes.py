"""TCGA barcodes, such as TCGA-A6-2682-01Z-00-DX1: site A6, sample type 01, slide DX1."""

import re
from dataclasses import dataclass

_BARCODE = re.compile(
    r"""TCGA(?P<dash>[-.])(?P<site>[A-Z0-9]{2})(?P=dash)(?P<participant>[A-Z0-9]{4})(?![A-Z0-9])
    (?:(?P=dash)(?P<sample>\d\d)[A-Z]?(?![A-Z0-9])
        (?:(?P=dash)[A-Z0-9]{2}(?P=dash)(?P<section>[A-Z]{2}))?
    )?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Barcode:
    patient_id: str
    site: str
    is_normal: bool
    is_frozen: bool


def parse_barcode(name: str) -> Barcode | None:
    """The barcode that `name` starts with, in any letter case. R writes dots for hyphens."""
    parts = _BARCODE.match(name.upper())
    if not parts:
        return None
    return Barcode(
        patient_id=f"TCGA-{parts['site']}-{parts['participant']}",
        site=parts["site"],
        # Sample types 01 to 09 are tumours, and 10 to 19 normal tissue.
        is_normal=(parts["sample"] or "").startswith("1"),
        is_frozen=parts["section"] in ("TS", "BS", "MS"),
    )


def sample_type(name: str) -> int | None:
    """1 is a primary tumour, 2 a recurrence, 6 a metastasis and 11 normal tissue."""
    parts = _BARCODE.match(name.upper())
    return int(parts["sample"]) if parts and parts["sample"] else None
