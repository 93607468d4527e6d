import sqlite3
from contextlib import closing

import pytest

from hpc_assets.errors import StudyError
from hpc_assets.lake.journal import Journal


def test_rows_are_added_whole_and_once_and_never_changed(tmp_path):
    journal = Journal(tmp_path)
    assert (journal.read(), journal.last_id(), journal.path.exists()) == ([], 0, False)
    journal.append([("a", None), ("a", None), ("first", "question"), ("second", "question")])
    with pytest.raises(StudyError, match="cannot be used"):
        journal.append([("b", None), (None, None)])
    assert [(id_, content) for id_, _, content in journal.read(after=1)] == [(2, "a"), (3, "first")]
    with closing(sqlite3.connect(journal.path)) as db:
        for statement in ("DELETE FROM answers", "UPDATE answers SET content = ''"):
            with pytest.raises(sqlite3.IntegrityError, match="only ever added"):
                db.execute(statement)


def test_a_damaged_journal_is_named_and_left_as_it_is(tmp_path):
    journal = Journal(tmp_path)
    journal.append([("a", None)])
    journal.path.write_bytes(damaged := b"x" * 100 + journal.path.read_bytes()[100:])
    with pytest.raises(StudyError, match=r"answers\.sqlite.*restore it from a backup"):
        journal.append([("b", None)])
    assert journal.path.read_bytes() == damaged
