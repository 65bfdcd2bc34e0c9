"""Two replicas on a local Ray cluster, behind Ray's own proxy."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.postgres import free_port
from tests.support.running import ADMIN_KEY, Client, bearer


class Cluster:
    def __init__(self, driver, url, model, postgres):
        self._driver, self._url, self._model, self._postgres = driver, url, model, postgres
        self._shared_by = None

    @contextlib.contextmanager
    def serving(self, shared_by=None):
        """On a new database, unless the last test was `shared_by` the same."""
        if shared_by is None or shared_by != self._shared_by:
            url = self._postgres.new_database()
            settings = {"model": str(self._model), "database_url": url, "admin_key": ADMIN_KEY}
            print(json.dumps(settings), file=self._driver.stdin, flush=True)
            assert "ready\n" in self._driver.stdout, "Ray's driver has stopped."
        self._shared_by = shared_by
        headers = bearer(ADMIN_KEY)
        with Client(base_url=self._url, headers=headers, timeout=120, trust_env=False) as client:
            yield client


def environment(home):
    """So that Ray stays on loopback, reports nothing, and asks no cloud's metadata service."""
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    own = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    own["RAY_worker_niceness"] = "0"  # Or the other tests would starve its replicas.
    return os.environ | own | {"HOME": home, "RAY_TMPDIR": home}


@contextlib.contextmanager
def local_cluster(model, postgres):
    port, root = free_port(), Path(__file__).parents[2]
    with (
        tempfile.TemporaryDirectory(prefix="ray-") as home,
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.ray_driver", str(port)],
            cwd=root,
            env=environment(home),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as driver,
    ):
        yield Cluster(driver, f"http://127.0.0.1:{port}", model, postgres)
        driver.communicate()
