"""Deploys deploy/ray/serve.yaml's options, and reopens the replicas for each line of settings."""

import json
import sys
from pathlib import Path

import ray
import yaml
from ray import serve

from trustlora import ray_serve


class Reopening(ray_serve.Replica):
    """A new process for every test would spend minutes importing torch."""

    async def reopen(self, settings):
        """Async, so that no health check falls between the two."""
        self._opened.close()
        ray_serve.Replica.__init__(self, settings)

    def __serve_build_asgi_app__(self):
        async def current(scope, receive, send):
            if scope["type"] == "http":
                await self._app(scope, receive, send)

        return current


def main():
    (shipped,) = yaml.safe_load(Path("deploy/ray/serve.yaml").read_text())["applications"]
    deployment = ray_serve.as_deployment(Reopening).options(**shipped["deployments"][0])
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
    handle = serve.run(deployment.bind(json.loads(input())))
    print("ready", flush=True)
    for line in sys.stdin:
        assert len(handle.broadcast("reopen", json.loads(line)).results()) == 2
        print("ready", flush=True)
    ray.shutdown()


if __name__ == "__main__":
    main()
