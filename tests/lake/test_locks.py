from concurrent.futures import ThreadPoolExecutor

from filelock import FileLock, Timeout

from hpc_assets.lake.store import Lake


def test_a_step_that_holds_the_device_may_ask_for_it_again_and_still_excludes_others(tmp_path):
    def is_free():
        try:
            with FileLock(tmp_path / "locks/device.lock", is_singleton=True).acquire(timeout=0):
                return True
        except Timeout:
            return False

    lake = Lake(tmp_path)
    with ThreadPoolExecutor(1) as other:
        with lake.lock("device"):
            with Lake(tmp_path).lock("device"):
                assert not other.submit(is_free).result()
            assert not other.submit(is_free).result()
        assert other.submit(is_free).result()
