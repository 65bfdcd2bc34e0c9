"""PostgreSQL as people run it: hung, in old encodings, and under several addresses."""

import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import make_url

from tests.support.pictures import samples
from tests.support.running import assert_refused, eventually, serving
from trustlora.errors import InvalidInput, Unavailable
from trustlora.store.drivers import connect
from trustlora.store.location import locate, name_of
from trustlora.store.opening import open_database

(IMAGE,) = samples(1)


def test_while_it_hangs_writes_get_503_and_are_never_stored(postgres, model_folder, tmp_path):
    url = postgres.new_database()
    with serving(model_folder, tmp_path, database_url=url, database_timeout=3) as client:
        before = client.policy("shop", alpha=0.25)

        def patch(alpha):
            return client.patch("/v1/tenants/shop", json={"alpha": alpha})

        with postgres.stopped(), ThreadPoolExecutor() as pool:
            replies = pool.map(patch, (0, 0.5, 1))
            assert client.predict(IMAGE, tenant="shop")["alpha"] == 0.25
            for reply in replies:
                assert_refused(reply, 503, "database")
            eventually(lambda: client.series()["trustlora_database_up",] == 0)
            assert client.get("/readyz").is_success
        eventually(lambda: client.series()["trustlora_database_up",] == 1)
        assert client.policy("shop", alpha=0.75)["revision"] == before["revision"] + 1


def test_a_transaction_that_it_hangs_in_is_rolled_back_and_unlocks(postgres, caplog):
    with open_database(locate(None, postgres.new_database()), timeout=2) as database:

        def write_into_a_hang():
            with database.turn(), database.transaction() as sql:
                sql.exec_driver_sql("UPDATE alembic_version SET version_num = 'lost'")
                with postgres.stopped():
                    sql.exec_driver_sql("SELECT 1")

        with pytest.raises(Unavailable):
            write_into_a_hang()
        assert "--database-timeout" in caplog.text
        with database.turn(), database.transaction() as sql:
            assert sql.exec_driver_sql("SELECT * FROM alembic_version").scalar() != "lost"
            # Longer than the deadline, but never silent for so long.
            slow = "SELECT repeat('x', 99999), pg_sleep(0.25) FROM generate_series(1, 10)"
            assert len(sql.exec_driver_sql(slow).all()) == 10


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_text_comes_back_whole_or_is_refused_by_name(postgres, model_folder, tmp_path, encoding):
    url = postgres.new_database(f"ENCODING {encoding} LOCALE 'C' TEMPLATE template0")
    with serving(model_folder, tmp_path, database_url=url) as client:
        keys = "/v1/tenants/default/keys"
        assert client.post(keys, json={"name": "Zoë"}).is_success
        reply, stored = client.post(keys, json={"name": "東京"}), {"Zoë"}
        if encoding == "LATIN1":
            assert_refused(reply, 422, "LATIN1", "UTF8")
        else:
            stored.add("東京")
        assert {key["name"] for key in client.get(keys).json()["keys"]} == stored


def test_of_several_hosts_it_takes_the_one_that_can_write(postgres):
    url = make_url(postgres.new_database())
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        hosts = f"127.0.0.1:{unused.getsockname()[1]},127.0.0.1:{url.port}"
        location = locate(None, f"postgresql://tests:secret@{hosts}/{url.database}")
        with open_database(location) as database, database.reading() as sql:
            assert sql.exec_driver_sql("SELECT inet_server_port()").scalar() == url.port
        assert name_of(location) == f"postgresql://tests:***@127.0.0.1,127.0.0.1/{url.database}"
        with psycopg.connect(str(url), autocommit=True) as own:
            own.execute(f"ALTER DATABASE {url.database} SET default_transaction_read_only = on")
        with pytest.raises(InvalidInput, match="session is read-only"):
            open_database(location).__enter__()


_HOSTS = st.sampled_from(["one", "db-2.example", "10.0.0.1", "[::1]", "%2Frun%2Fpostgresql"])
_PLACES = st.tuples(_HOSTS, st.sampled_from(["", ":5432", ":6432"])).map("".join)


@given(st.lists(_PLACES, min_size=1, max_size=3), st.text("a,:/@%", min_size=1, max_size=4))
def test_a_url_names_the_places_that_libpq_reads_in_it(places, password):
    url = f"postgresql://me:{quote(password, safe='')}@{','.join(places)}/db?sslmode=require"
    engine = connect(locate(None, url))
    _, ours = engine.dialect.create_connect_args(engine.url)
    theirs = conninfo_to_dict(url)
    assert {name: str(ours[name]) for name in theirs} == theirs
    assert ("port" in ours) == ("port" in theirs)
