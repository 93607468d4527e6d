"""Clearing Dagster's history, whose previews, plots, checks and logs show patients."""

import sqlite3
import time
from contextlib import closing

import dagster as dg

from hpc_assets.defs.instance import dagster_home, open_instance
from hpc_assets.errors import StudyError
from hpc_assets.lake.store import Lake
from hpc_assets.progress import progress

_ENDED = [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]
_BUSY_SECONDS = 60


def clear_history(lake: Lake) -> int:
    """Returns the number of runs. One that has not ended is waiting for the lake, and stays."""
    if not (lake.root / "dagster").exists():
        return 0
    with open_instance(lake) as instance:
        ended = instance.get_runs(dg.RunsFilter(statuses=_ENDED))
        # The assets' index holds a copy of each one's latest materialisation and its checks.
        instance.wipe_assets(instance.all_asset_keys())
        for run in progress(ended, len(ended), "Deleting Dagster's runs"):
            instance.compute_log_manager.delete_logs(prefix=[run.run_id])
            instance.delete_run(run.run_id)
        for state in instance.all_instigator_state():
            instance.purge_ticks(state.instigator_origin_id, state.selector_id, time.time())
        # Dagster keeps a deleted run's own SQLite file.
        own_files = list((dagster_home(lake) / "history" / "runs").glob("*-*.db*"))
        waiting = set(instance.get_run_ids())
    for file in own_files:
        if file.name.partition(".")[0] not in waiting:
            file.unlink(missing_ok=True)
    _empty_free_pages(lake)
    return len(ended)


def _empty_free_pages(lake: Lake) -> None:
    """SQLite leaves deleted rows in the file, and in its log."""
    for file in dagster_home(lake).rglob("*.db"):
        with closing(sqlite3.connect(file, timeout=_BUSY_SECONDS, isolation_level=None)) as db:
            try:
                db.execute("VACUUM")
                is_busy, *_ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            except sqlite3.OperationalError as error:
                raise StudyError(f"Cannot compact {file}: {error}. Stop `hpc ui`.") from error
        if is_busy:
            raise StudyError(f"{file} is in use. Stop `hpc ui`, and repeat the command.")
