import numpy as np
import pytest

from hpc_assets.errors import StudyError
from hpc_assets.lake.packs import Pack

COLOURS = {5: (200, 40, 120), 2: (20, 180, 240)}


@pytest.fixture(params=[1, 1024], ids=["in parts", "whole"])
def pack(tmp_path, request, monkeypatch):
    monkeypatch.setattr("hpc_assets.lake.packs._ROWS_AS_OBJECTS", request.param)
    pack = Pack(tmp_path, "abcd")
    tiles = (
        ({"tile_id": id_}, np.full((32, 32, 3), rgb, np.uint8)) for id_, rgb in COLOURS.items()
    )
    assert pack.write(tiles, quality=92) == 2
    return pack


def test_tiles_come_back_in_id_order_with_their_colours(pack):
    assert pack.index()["tile_id"].to_list() == [2, 5]
    for tile_id, offset, length in pack.index().rows():
        assert np.abs(pack.read(offset, length) - np.array(COLOURS[tile_id])).max() <= 2


def test_a_pack_cut_short_is_named(pack):
    pack.path("jpegs").write_bytes(pack.path("jpegs").read_bytes()[:-10])
    with pytest.raises(StudyError, match=r"abcd\.jpegs is damaged"):
        pack.read(*pack.index().row(0)[1:])


def test_a_failed_write_leaves_no_file(tmp_path):
    def tiles():
        yield {"tile_id": 0}, np.zeros((32, 32, 3), np.uint8)
        raise RuntimeError("stop")

    with pytest.raises(RuntimeError, match="stop"):
        Pack(tmp_path, "abcd").write(tiles(), quality=92)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_hole_in_a_tile_is_named(tmp_path):
    pack, noise = Pack(tmp_path, "abcd"), np.random.default_rng(0).integers(256, size=(64, 64, 3))
    pack.write([({"tile_id": 0}, noise.astype(np.uint8))], quality=92)
    whole = pack.path("jpegs").read_bytes()
    pack.path("jpegs").write_bytes(whole[:2048] + bytes(4096) + whole[6144:])
    with pytest.raises(StudyError, match=r"abcd\.jpegs is damaged"):
        pack.read(0, len(whole))
