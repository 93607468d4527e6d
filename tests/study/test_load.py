import re
from importlib.resources import files
from pathlib import Path

import pytest

from hpc_assets.errors import StudyError
from hpc_assets.study.load import MAX_BYTES, load_study, study_path

LEAST = "discovery: a\ncohorts:\n  a:\n    slides: scans\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        path = tmp_path / "study.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_study(path)

    return write_and_load


def test_the_least_study_has_the_papers_values(load):
    study = load(LEAST)
    assert (study.preset, study.tiling.tile_px, study.tiling.mpp) == ("paper", 224, 1.0)
    assert study.fold_names == ["0", "1", "2", "3", "4", "all"]


def test_the_template_loads(load):
    study = load(files("hpc_assets.study").joinpath("template.yaml").read_bytes())
    assert list(study.cohorts) == [study.discovery]


def test_a_setting_overrides_only_itself_in_a_preset(load):
    study = load(LEAST + "preset: small\ntiling: {mpp: 4}\n")
    assert (study.tiling.mpp, study.tiling.tile_px, study.encoder.network) == (4, 64, "small")


def test_paths_are_relative_to_the_study(load, tmp_path):
    study = load(LEAST + "    manifest: m.csv\n    clinical: {path: /data/c.csv}\n")
    cohort = study.cohorts["a"]
    assert (cohort.slides, cohort.manifest.path) == (tmp_path / "scans", tmp_path / "m.csv")
    assert cohort.clinical.path == Path("/data/c.csv")
    assert study.lake == tmp_path.resolve() / "lake"


def test_names_stay_text(load):
    study = load(
        "discovery: 007\n"
        "cohorts: {007: {slides: s, clinical: {path: c, sheet: 2024, where: {arm: [no, 01]}}}}\n"
        "survival: {endpoint: PFI, validation_arms: [no]}\n"
    )
    clinical = study.cohorts["007"].clinical
    assert (clinical.sheet, clinical.where) == ("2024", {"arm": ("no", "01")})
    assert (study.survival.endpoint, study.survival.validation_arms) == ("pfi", ("no",))


def test_a_file_saved_on_windows(load):
    assert load("\ufeff" + LEAST.replace("\n", "\r\n")) == load(LEAST)


def test_an_empty_section_means_its_defaults(load):
    assert load(LEAST + "preset: small\ntiling:\n").tiling.tile_px == 64


def test_null_lifts_a_presets_limit_and_a_quoted_null_is_text(load):
    study = load(LEAST + "preset: small\nencoder: {max_steps: null}\ngene_sets: 'null'\n")
    assert (study.encoder.max_steps, study.gene_sets) == (None, "null")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LEAST + "  b:\n", "cohorts.b: has no value"),
        (LEAST + "  b...c: {slides: s}\n", "single dots"),
        (LEAST + "tilling: {mpp: 1}\n", "tilling: unknown key; did you mean 'tiling'"),
        (LEAST + "    clinicl: c.csv\n", "cohorts.a.clinicl: unknown key; .* 'clinical'"),
        (LEAST + "manifest: m.csv\n", "manifest: this key belongs in another section"),
        (LEAST + "    slides: other\n", "'slides' is set twice"),
        (LEAST + "preset: tiny\n", "preset: .*'paper' or 'small'"),
        (LEAST + "tiling: {mpp: 0}\n", "tiling.mpp"),
        (LEAST + "preset: small\ntiling: 3\n", "tiling: "),
        (LEAST + "survival: {validation_arms: control}\n", "should be a list"),
        (LEAST.replace("discovery: a", "discovery: b"), "must be one of: a"),
        (LEAST.replace("  a:", "  a|b:"), "a name takes up to 64"),
        ("cohorts: {a: {slides: s}}\n", "discovery: Field required"),
        ("discovery: [a\n", "not valid YAML"),
        ("discovery: Zürich\n".encode("cp1252"), "not valid YAML"),
        ("# nothing\n", "holds no settings"),
        pytest.param("#" * (MAX_BYTES + 1), "is over 1,000,000 bytes", id="too large"),
    ],
)
def test_faults_are_named(load, content, message):
    with pytest.raises(StudyError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            LEAST + "tiling:\n  mpp: 1\n  tiles: 9\n",
            "line 7: tiling.tiles: .*encoder.tiles or atlas",
        ),
        (LEAST + "atlas:\n  tile: 9\n", "line 6: atlas.tile: unknown key; did you mean 'tiles'"),
        (LEAST + "tiling:\n  tile: 9\n", "line 6: tiling.tile: .* did you mean 'tile_px'"),
        (LEAST + "folds: {epochz: 3}\n", "line 5: .* encoder.epochs, in another section"),
        (LEAST + "manifest: m\n", r"line 5: manifest: .*\(cohorts.NAME.manifest\)"),
        (LEAST + "    clinical: {pth: c}\n", "line 5: cohorts.a.clinical.pth: .* mean 'path'"),
        (LEAST.replace("discovery", "discovry"), "line 1: discovry: .* mean 'discovery'"),
        (LEAST.replace("slides", "Slides"), "line 4: cohorts.a.Slides: .* mean 'slides'"),
        ("cohorts:\n  a:\n    slides: s\n    discovery: a\n", "line 4: .*the top level"),
        (LEAST + "subtyping:\n  compare:\n  - mpp: 1\n  - mp: 1\n", "line 8: .*1.mp: .*'mpp'"),
        (LEAST + "preset: smal\n", "line 5: preset: .* did you mean 'small'"),
        (LEAST + "synthetic: ture\n", "line 5: synthetic: .* did you mean 'true'"),
        (LEAST + "subtyping: {region: tisue}\n", "line 5: .* did you mean 'tissue'"),
        (LEAST + "compute: {cluster: slrum}\n", "line 5: .* did you mean 'slurm'"),
        (LEAST + "encoder:\n  network: smal\n", "line 6: state the pixel size .* mean 'small'"),
        (LEAST + "    clinical:\n      path: c\n      where: {a: {b: c}}\n", "line 7: .*where.a: "),
        (LEAST + "  b: {features: f}\n", "line 5: the cohort 'b' has `features`"),
        ("# x\ndiscovery: coda\ncohorts: {coad: {slides: s}}\n", "line 2: .* mean 'coad'"),
    ],
)
def test_one_mistake_gives_one_message_with_its_line(load, content, expected):
    with pytest.raises(StudyError) as error:
        load(content)
    _, message = str(error.value).splitlines()
    assert re.search(expected, message), message


def test_mistakes_come_in_the_files_order(load):
    with pytest.raises(StudyError, match=r"line 1: folds.count.*\n.*line 6: seed"):
        load("folds: {count: 1}\n" + LEAST + "seed: x\n")


@pytest.mark.parametrize("last", ["# Zürich".encode("cp1252"), b"# \x07", b"seed: 1: 2"])
def test_text_that_is_no_yaml_has_its_line(load, last):
    with pytest.raises(StudyError, match="line 6"):
        load(f"# {'é' * 40}\n{LEAST}".encode() + last + b"\n" * 50)


def test_a_missing_study_says_how_to_get_one(tmp_path):
    with pytest.raises(StudyError, match="hpc init"):
        load_study(tmp_path / "study.yaml")


def test_the_study_is_the_given_one_then_the_environments_then_the_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HPC_STUDY", raising=False)
    assert study_path() == Path.cwd() / "study.yaml"
    monkeypatch.setenv("HPC_STUDY", "other.yaml")
    assert study_path() == Path.cwd() / "other.yaml"
    assert study_path(tmp_path) == tmp_path / "study.yaml"
