import numpy as np
import pytest

from hpc_assets.errors import StudyError
from hpc_assets.inputs.expression import read_expression_table
from hpc_assets.study.tables import ExpressionSource

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(RNG.lognormal(8, 1.5, (600, 1)) * [1, 2, 4]) + 1.0
TPM = COUNTS / COUNTS.sum(axis=0) * 1e6
SHARED_READS = RNG.random(COUNTS.shape)


@pytest.fixture
def read(table):
    def read(content, **options):
        source = ExpressionSource(path=table(content).path, **options)
        return read_expression_table(source, ["a", "b", "c"])

    return read


def text(values):
    rows = (f"G{i:03},{','.join(map(str, row))}\n" for i, row in enumerate(values))
    return "gene,a,b,c\n" + "".join(rows)


@pytest.mark.parametrize(
    ("values", "is_counts"),
    [
        pytest.param(COUNTS, True, id="counts"),
        pytest.param(COUNTS[:20], True, id="a few genes"),
        pytest.param(COUNTS + SHARED_READS * (SHARED_READS < 0.4), True, id="rsem"),
        pytest.param(COUNTS + SHARED_READS, True, id="all fractional"),
        pytest.param(TPM.round(2), False, id="tpm"),
        pytest.param((TPM / 3)[:50].round(1), False, id="fpkm"),
        pytest.param(COUNTS / np.quantile(COUNTS, 0.75, axis=0) * 1e4, False, id="upper quartile"),
        pytest.param(np.log2(COUNTS), False, id="log"),
        pytest.param(COUNTS - 3000, False, id="centred"),
    ],
)
def test_only_raw_counts_are_scaled(read, values, is_counts):
    table = read(text(values))
    expected = values / values.sum(axis=0) * 1e6 if is_counts else values
    assert (table.is_scaled, table.profiles.values.dtype) == (is_counts, np.float32)
    np.testing.assert_allclose(table.profiles.values, expected.T, rtol=1e-5)


def test_the_setting_overrides_the_guess(read):
    assert read(text(COUNTS), values="normalised").profiles.values.tolist() == COUNTS.T.tolist()
    scaled = read(text(TPM / 3), values="counts").profiles.values
    np.testing.assert_allclose(scaled, TPM.T, rtol=1e-5)
    with pytest.raises(StudyError, match="negative values, so they are not counts"):
        read(text(-COUNTS), values="counts")


def test_the_library_has_nameless_genes_but_no_tallies(read):
    profiles = read(
        "gene_id,a,b,c\nTP53|7157,10,,0\nTP53|1,30,10,0\n?|99,50,30,0\n2-Sep,10,60,0\n"
        "__no_feature,900,900,900\n"
    ).profiles
    assert (profiles.patient_ids, profiles.features) == (["a", "b"], ["2-Sep", "TP53"])
    assert profiles.values.tolist() == [[1e5, 2e5], [6e5, 1e5]]
    told = " ".join(problem.message for problem in profiles.problems)
    for part in ("name: '?|99'", "'__no_feature'", "value: 'c'", "dates: '2-Sep'", "only 4 genes"):
        assert part in told


def test_symbols_are_preferred_to_ids(read):
    content = "gene_id,gene_name,a\nENSG01.2,TP53,1.5\nENSG02.1,APC,2.5\n"
    assert read(content).profiles.features == ["APC", "TP53"]
    by_id = read(content, columns={"gene": "gene_id"}).profiles
    assert "named by ids" in by_id.problems[-1].message
