import pytest

from hpc_assets.errors import StudyError
from hpc_assets.inputs.subtypes import read_subtypes

HEADER = "patient_id,subtype\n"


def test_any_class_names_in_the_cohorts_spelling(table):
    content = HEADER + "A,Basal\nb,BASAL\nc,NOLBL\nd,\nx,1\nx,2\n"
    subtypes = read_subtypes(table(content), list("abcde"))
    assert subtypes.labels.rows() == [("a", "Basal"), ("b", "Basal"), ("c", None), ("d", None)]
    strangers, absent = (problem.message for problem in subtypes.problems)
    assert "left out: 'x'" in strangers
    assert "no sample here: 'e'" in absent


def test_normal_tissue_gives_no_label(table):
    content = HEADER + "TCGA.AA.0001.01A,CMS1\nTCGA-AA-0001-11A,CMS4\nTCGA-AA-0002-11A,CMS4\n"
    assert read_subtypes(table(content)).labels.rows() == [("TCGA-AA-0001", "CMS1")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("007,CMS1\n007,CMS2\n", "row 3: '007' has 'CMS2' here but 'CMS1'"),
        ("7,CMS1\n", "none of the cohort's patients.* Is it '007'"),
    ],
)
def test_errors(table, rows, message):
    with pytest.raises(StudyError, match=message):
        read_subtypes(table(HEADER + rows), ["007"])
