"""The lake and the answers as they are now, for all of the server's threads."""

import threading
from pathlib import Path

from hpc_assets.assessment.answers import Answer, Log
from hpc_assets.errors import StudyError
from hpc_assets.lake.catalog import refresh_live
from hpc_assets.pipeline.opening import open_study
from hpc_assets.pipeline.reviews.journal import read_answers, save_answers
from hpc_assets.pipeline.served import Served
from hpc_assets.progress import log
from hpc_assets.review.shown import Shown

_CATALOG_DELAY_SECONDS = 2


class State:
    def __init__(self, study_file: Path) -> None:
        self._study_file, self._lock = study_file, threading.Lock()
        self.lake, self._graph = open_study(study_file)
        self._shown: tuple[object, Shown] | None = None
        self._answers: list[tuple[int, str, Answer]] = []
        self._log = Log()
        self._refreshing: threading.Timer | None = None

    def shown(self) -> Shown:
        """It follows a run, a refit or a withdrawal in another terminal."""
        if self.lake.unfinished_withdrawal.exists() and self.lake.has_live_run():
            raise StudyError("A patient is being withdrawn from the study. Try again shortly.")
        self.lake.refuse_during_withdrawal()
        with self._lock:
            if self._shown is None or self._shown[0] != self._stamp():
                stamp = self._stamp()
                self.lake, self._graph = open_study(self._study_file)
                self._shown = stamp, Shown(Served(self.lake, self._graph))
            return self._shown[1]

    def log(self) -> Log:
        """With what other servers, and spreadsheets, have added."""
        with self._lock:
            if new := read_answers(self.lake.root, self._answers[-1][0] if self._answers else 0):
                self._answers += new
                self._log = Log(self._answers)
            return self._log

    def save(self, *answers: Answer) -> None:
        """They are on the disk when this returns. The catalog follows without anyone waiting."""
        save_answers(self.lake.root, *answers)
        with self._lock:
            if self._refreshing is None:
                self._refreshing = threading.Timer(_CATALOG_DELAY_SECONDS, self._refresh)
                self._refreshing.start()

    def _refresh(self) -> None:
        with self._lock:
            self._refreshing = None
        try:
            refresh_live(self.lake, self._graph)
        except (StudyError, OSError) as error:
            log.warning(
                f"The answers are saved, but the catalog lacks them until `hpc sql`. {error}"
            )

    def _stamp(self) -> list[int]:
        files = (self._study_file, self.lake.root / "published.json")
        return [file.stat().st_ctime_ns for file in files if file.exists()]
