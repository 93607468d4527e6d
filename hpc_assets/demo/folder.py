"""The demo's folder, which must never be someone's real study."""

from pathlib import Path

from filelock import FileLock

from hpc_assets.errors import StudyError
from hpc_assets.progress import log

_MARKER = ".hpc-demo"


def demo_study(folder: Path) -> Path:
    """The demo's study.yaml, drawn first if the folder is new."""
    marker, study = folder / _MARKER, folder / "study.yaml"
    if folder.exists() and not marker.exists() and (folder.is_file() or any(folder.iterdir())):
        raise StudyError(f"{folder} holds other files. Name a new or empty folder for the demo.")
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    with FileLock(folder / f"{_MARKER}.lock"):
        if not study.exists():
            from hpc_assets.demo.study import write_demo

            log.info(f"Drawing a synthetic study in {folder}")
            write_demo(folder)
    return study
