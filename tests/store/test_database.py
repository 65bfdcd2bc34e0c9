import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from trustlora.errors import Conflict, InvalidInput
from trustlora.store.database import database_path, open_database
from trustlora.store.tables import metadata


def test_the_migrations_build_the_tables_that_the_code_uses(tmp_path):
    with open_database(tmp_path / "a?b%c" / "state.db") as database, database.transaction() as sql:
        assert compare_metadata(MigrationContext.configure(sql), metadata) == []


def test_a_second_process_is_refused(tmp_path):
    with open_database(tmp_path / "db"), pytest.raises(Conflict, match="Another"):
        open_database(tmp_path / "db").__enter__()


def test_a_newer_releases_database_is_refused(tmp_path):
    with open_database(tmp_path / "db") as database, database.transaction() as sql:
        sql.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InvalidInput, match="newer release"):
        open_database(tmp_path / "db").__enter__()


def test_a_damaged_database_is_named_and_left_alone(tmp_path):
    (tmp_path / "db").write_text("not a database" * 100)
    with pytest.raises(InvalidInput, match="db cannot be opened"):
        open_database(tmp_path / "db").__enter__()
    assert (tmp_path / "db").read_text() == "not a database" * 100


def test_a_url_must_name_a_sqlite_file(tmp_path):
    assert database_path(tmp_path, f"sqlite:///{tmp_path}/other.db") == tmp_path / "other.db"
    for url in ("sqlite://", "nonsense", "mysql://user:secret@localhost/db"):
        with pytest.raises(InvalidInput, match="SQLite file") as refusal:
            database_path(tmp_path, url)
        assert "secret" not in str(refusal.value)
