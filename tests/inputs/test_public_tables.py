"""Published TCGA tables, read through mappings."""

import pytest

from hpc_assets.errors import StudyError
from hpc_assets.inputs.clinical import read_clinical
from hpc_assets.inputs.manifest import read_manifest
from hpc_assets.inputs.matching import match_slides
from hpc_assets.study.model import TableSource

CDR = "TCGA-CDR-SupplementalTableS1.xlsx"
GDC = "gdc_COAD_clinical.tsv"
XENA = "xena_TCGA-COAD.survival.tsv"
CBIO_DOWNLOAD = "cbioportal_coadread_pancan_492patients.tsv"
CBIO_STUDY = "cbioportal_KIRC_format_only_data_clinical_patient.txt"


def events(clinical, endpoint):
    return clinical.outcomes.filter(endpoint=endpoint)["event"].sum()


def test_cdr_workbook(data):
    source = TableSource(
        path=data(f"tables/clinical/{CDR}"),
        sheet="TCGA-CDR",
        where={"type": "COAD"},
        time_unit="days",
        columns={"patient_id": "bcr_patient_barcode", "os_event": "OS", "pfi_event": "PFI"},
    )
    clinical = read_clinical(source)
    assert clinical.patients.height == 459
    assert clinical.outcomes.filter(endpoint="os").height == 458
    assert (events(clinical, "os"), events(clinical, "pfi")) == (102, 123)
    assert sum("os outcome is left out" in p.message for p in clinical.problems) == 1


@pytest.mark.parametrize(
    ("name", "columns", "patients", "deaths"),
    [
        (XENA, {"patient_id": "_PATIENT", "os_event": "OS", "os_days": "OS.time"}, 437, 95),
        (CBIO_STUDY, {"os_event": "OS_STATUS"}, 512, 170),
        (
            CBIO_DOWNLOAD,
            {"os_event": "Overall Survival Status", "os_months": "Overall Survival (Months)"},
            492,
            102,
        ),
    ],
)
def test_mapped_exports(data, name, columns, patients, deaths):
    clinical = read_clinical(TableSource(path=data(f"tables/clinical/{name}"), columns=columns))
    assert (clinical.patients.height, events(clinical, "os")) == (patients, deaths)


@pytest.mark.parametrize("name", [CDR, GDC, XENA, CBIO_DOWNLOAD, CBIO_STUDY])
def test_an_unmapped_export_asks_for_a_mapping(data, name):
    with pytest.raises(StudyError, match="`columns: "):
        read_clinical(TableSource(path=data(f"tables/clinical/{name}")))


def test_a_stamp_slide_table_agrees_with_the_barcodes(data):
    source = TableSource(
        path=data("tables/slides/stamp_TCGA-CRC-DX_SLIDE.csv"),
        columns={"slide_id": "FILENAME", "patient_id": "PATIENT"},
    )
    manifest = read_manifest(source)
    ids = manifest["slide_id"].str.strip_suffix(".h5").to_list()
    matching = match_slides(ids, manifest, None, frozen_sections=False)
    assert matching.problems == []
    assert matching.slides["patient_id"].to_list() == [name[:12] for name in ids]
