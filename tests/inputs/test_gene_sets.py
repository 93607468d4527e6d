import gzip

import pytest

from hpc_assets.errors import StudyError
from hpc_assets.inputs.gene_sets import read_gmt

CLEAN = "Wnt up\thttp://x\tMYC\tAPC\nP53\tna\tBAX\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        gzip.compress(CLEAN.encode(), mtime=0),
        "Wnt up\t\tMYC,1.0\tAPC,0.5\t\nP53\t\tBAX\tBAX\t\n",
        '\ufeff# sets\r\n"Wnt up"\t\tMYC \tAPC\r\n\r\nP53\t\tBAX\t\t',
    ],
)
def test_dialects(table, content):
    sets = read_gmt(table(content).path)
    assert sets.members.rows() == [("P53", "BAX"), ("Wnt up", "APC"), ("Wnt up", "MYC")]
    assert sets.problems == []


@pytest.mark.parametrize(
    ("content", "message"),
    [(CLEAN + "Empty\tna\n", "left out: 'Empty'"), ("a\tX\tY\nb\tY\tX\n", "looks like genes")],
)
def test_doubtful_lines_are_reported(table, content, message):
    (problem,) = read_gmt(table(content).path).problems
    assert message in problem.message


@pytest.mark.parametrize(
    ("content", "message"),
    [(CLEAN.replace("\t", ","), "holds no gene set"), (CLEAN + "P53\t\tFAS\n", "row 3: .* twice")],
)
def test_errors(table, content, message):
    with pytest.raises(StudyError, match=message):
        read_gmt(table(content).path)
