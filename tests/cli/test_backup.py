import pytest

from tests.support.pictures import samples
from tests.support.running import bearer, run_cli, serving
from tests.support.traffic import Stream

PATHS = ("/v1/tenants", "/v1/adapters", "/v1/tenants/shop/history", "/v1/tenants/shop/limits")


@pytest.mark.parametrize("target", ["sqlite", "postgres"])
@pytest.mark.parametrize("source", ["sqlite", "postgres"])
def test_a_backup_of_a_running_service_restores_it_whole(
    source, target, model_folder, uploads, tmp_path, request
):
    old, new = (
        f"sqlite:///{tmp_path}/{name}.db"
        if kind == "sqlite"
        else request.getfixturevalue("postgres").new_database()
        for name, kind in (("old", source), ("new", target))
    )
    file = tmp_path / "backup"
    with serving(model_folder, tmp_path, database_url=old) as client:
        for files in uploads[:2]:
            client.upload("night", files)
        client.policy("shop", weights={"night": 1}, coverage=0.8, audit_rate=1)
        client.put("/v1/tenants/shop/limits", json={"images_per_second": 1e6})
        key, results = client.issue("shop")["key"], Stream(client, "shop").send(11)
        Stream(client, "shop").label(results[:10])
        replies = [client.get(path).json() for path in PATHS]
        scores = client.scores(*samples(3), tenant="shop")
        assert run_cli("backup", file, "--database-url", old).code == 0
    assert file.stat().st_mode & 0o077 == 0
    assert run_cli("restore", file, "--database-url", new).code == 0
    with serving(model_folder, tmp_path, database_url=new) as client:
        assert [client.get(path).json() for path in PATHS] == replies
        assert client.scores(*samples(3), tenant="shop") == pytest.approx(scores, abs=0.05)
        assert client.get("/v1/whoami", headers=bearer(key)).json()["tenant"] == "shop"
        assert Stream(client, "shop").label(results[10:])["labels"] == 11
        client.post("/v1/adapters/night/rollback").raise_for_status()
        client.upload("night", uploads[2])
        assert client.policy("shop")["revision"] == 2


def test_nothing_is_overwritten_and_a_wrong_file_is_named(model_folder, tmp_path):
    state, file, new = tmp_path / "state", tmp_path / "backup", tmp_path / "new"
    with serving(model_folder, state):
        pass
    assert run_cli("backup", file, "--state-dir", state).code == 0
    (tmp_path / "notes").write_text("not a database " * 100)
    (tmp_path / "empty").touch()
    for command, path, folder, words in (
        ("backup", file, state, "exists"),
        ("backup", tmp_path / "no/such", state, "no folder"),
        ("backup", tmp_path / "other", new, str(new)),
        ("restore", file, state, "already has tenants"),
        ("restore", tmp_path / "missing", new, "no backup"),
        ("restore", tmp_path / "notes", new, "not a database"),
        ("restore", tmp_path / "empty", new, "not a trustlora backup"),
    ):
        finished = run_cli(command, path, "--state-dir", folder)
        assert (finished.code, words in finished.err) == (1, True), finished.err
    assert not new.exists()
