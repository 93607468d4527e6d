"""The catalog's tables about the lake itself: its commits and their problems."""

import json
from collections.abc import Mapping

import polars as pl

from hpc_assets.lake.commit import Commit
from hpc_assets.lake.schema import Column, Table

_ADDRESS = (
    Column("asset", "VARCHAR", "The asset."),
    Column("cohort", "VARCHAR", "The partition's cohort, if it has one.", True),
    Column("fold", "VARCHAR", "The partition's fold, if it has one.", True),
)
COMMITS = Table(
    "commits",
    "Where each partition in the catalog came from.",
    (
        *_ADDRESS,
        Column("data_version", "VARCHAR", "Digest of the content, as shown in Dagster."),
        Column("settings", "VARCHAR", "The settings used, as JSON."),
        Column("reads", "VARCHAR", "Content keys of the tables read, as JSON."),
        Column("writes", "VARCHAR", "Content keys of the tables written, as JSON."),
        Column("committed_at", "VARCHAR", "When it was computed, in ISO 8601."),
        Column("is_latest", "BOOLEAN", "False while a newer commit waits for later assets."),
    ),
    key=("asset", "cohort", "fold"),
)
PROBLEMS = Table(
    "problems",
    "All that the checks found when each partition was last computed.",
    (
        *_ADDRESS,
        Column("check_name", "VARCHAR", "The asset check."),
        Column("subject", "VARCHAR", "The slide, patient, cohort or file concerned."),
        Column("message", "VARCHAR", "The cause and the next step."),
    ),
    key=("asset", "cohort", "fold", "check_name", "subject", "message"),
)
RECORD_TABLES = (COMMITS, PROBLEMS)


def records(served: Mapping[str, Commit], heads: Mapping[str, Commit]) -> dict[Table, pl.DataFrame]:
    commits = [
        (
            *commit.address,
            commit.data_version,
            json.dumps(commit.settings),
            json.dumps(commit.reads),
            json.dumps({name: stored.key for name, stored in commit.tables.items()}),
            commit.committed_at.isoformat(timespec="seconds"),
            heads.get(address) == commit,
        )
        for address, commit in served.items()
    ]
    problems = [
        (*commit.address, check, problem.subject, problem.message)
        for commit in heads.values()
        for check, found in commit.problems.items()
        for problem in dict.fromkeys(found)
    ]
    return {
        COMMITS: COMMITS.from_rows(commits),
        PROBLEMS: PROBLEMS.from_rows(problems),
    }
