import h5py
import numpy as np
import pytest

from hpc_assets.errors import StudyError
from hpc_assets.inputs import feature_files
from hpc_assets.inputs.feature_files import (
    find_feature_files,
    read_feature_blocks,
    read_feature_header,
    read_positions,
    scale_of,
)
from hpc_assets.inputs.feature_kind import FeatureKind
from hpc_assets.slides.header import BadSlideError
from hpc_assets.study.features import FeatureSource
from tests.feature_files import grid, write_clam, write_stamp, write_trident

FEATURES = np.random.default_rng(0).normal(size=(20, 6)).astype(np.float16)


def read(path, mpp=None, **stated):
    scale = scale_of(read_feature_header(path), FeatureSource(path=path.parent, **stated), mpp)
    return scale, read_positions(path, scale.mpp), np.concatenate(list(read_feature_blocks(path)))


@pytest.mark.parametrize(
    ("write", "stated"),
    [
        (write_trident, {}),
        (write_clam, {"encoder": "UNI", "tile_px": 512, "mpp": 0.25}),
        (write_clam, {"encoder": "UNI", "tile_um": 128, "mpp": 0.25}),
        (write_stamp, {"mpp": 0.25}),
    ],
)
def test_each_tool_gives_the_same_tiles_in_level_0_pixels(tmp_path, monkeypatch, write, stated):
    monkeypatch.setattr(feature_files, "_VALUES_AT_ONCE", 42)
    scale, positions, features = read(write(tmp_path / "a.h5", FEATURES), **stated)
    assert (scale.mpp, scale.tile_px) == (0.25, 512)
    assert scale.kind.is_like(FeatureKind("MahmoodLab/UNI", 6, 128))
    assert positions[[0, 1, 19]].tolist() == [[1024, 2048], [1024, 2560], [2048, 3584]]
    assert np.array_equal(features, FEATURES)


def test_without_a_pixel_size_stamps_micrometres_are_still_kept(tmp_path):
    scale, positions, _ = read(write_stamp(tmp_path / "a.h5", FEATURES))
    assert (scale.tile_px, scale.kind.tile_um) == (224, pytest.approx(128))
    assert positions * scale.mpp == pytest.approx(grid(20, 512) * 0.25, abs=0.3)


def test_scanners_share_a_scale_but_tile_sizes_and_encoders_do_not(tmp_path):
    def kind(mpp=None, **changes):
        return read(write_trident(tmp_path / "a.h5", FEATURES, **changes), mpp)[0].kind

    assert kind(0.221).is_like(kind(0.5025, power=20))
    assert not kind().is_like(kind(patch_px=224))
    assert not kind().is_like(kind(0.5))
    assert not kind().is_like(kind(encoder="uni_v2"))


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({}, "features.encoder and features.tile_px and features.mpp"),
        ({"encoder": "x", "tile_px": 512}, "State the cohort's features.mpp"),
        ({"encoder": "x", "tile_px": 256, "mpp": 0.25}, "512 level-0 px apart.*256 px wide"),
    ],
)
def test_clams_tile_size_must_be_stated_and_fit_its_positions(tmp_path, stated, message):
    with pytest.raises(BadSlideError, match=message):
        read(write_clam(tmp_path / "a.h5", FEATURES), **stated)


def test_an_empty_slide_has_no_tiles(tmp_path):
    path = write_trident(tmp_path / "a.h5", np.empty(0), np.empty(0))
    assert read_feature_header(path).n_tiles == 0


def _cut_short(path):
    path.write_bytes(write_trident(path, FEATURES).read_bytes()[:900])


def _positions_only(path):
    with h5py.File(write_trident(path, FEATURES), "a") as file:
        del file["features"]


def _linked(path):
    _positions_only(path)
    with h5py.File(path, "a") as file:
        other = write_trident(path.with_name("b.h5"), FEATURES)
        file["features"] = h5py.ExternalLink(other, "features")


def _vast(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", (10**9, 1024), "f4", chunks=True)
        file.create_dataset("coords", (10**9, 2), "i4", chunks=True)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (_cut_short, "cannot be read as HDF5"),
        (_positions_only, "It holds coords, and not both"),
        (_linked, "not both"),
        (_vast, "past the limit of 1,000,000"),
        (lambda path: write_trident(path, np.ones(768), grid(20, 1)), r"shape \(768,\)"),
        (lambda path: write_trident(path, FEATURES, grid(19, 1)), r"positions \(19, 2\)"),
        (lambda path: write_trident(path, FEATURES, grid(20, 0)), "19 tiles repeat"),
        (lambda path: write_trident(path, FEATURES, grid(20, 1) * np.nan), "positions are missing"),
        (lambda path: write_trident(path, [[1, 2], [3, np.inf]]), "Row 1 has a missing"),
        (lambda path: write_stamp(path, FEATURES, unit=None), "micrometres"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, write, message):
    write(tmp_path / "a.h5")
    with pytest.raises(BadSlideError, match=message):
        read(tmp_path / "a.h5")


def test_pickled_features_are_not_opened(tmp_path):
    (tmp_path / "a.pt").write_bytes(b"pickle")
    with pytest.raises(StudyError, match="Name the folder h5_files"):
        find_feature_files(tmp_path)
