"""`trustlora demo`."""

import logging
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from trustlora.cli.options import DeviceOption, Unknown, UnknownClass, build, option
from trustlora.cli.output import printable, say
from trustlora.cli.serve import listening
from trustlora.errors import InvalidInput
from trustlora.settings import Settings

if TYPE_CHECKING:
    from trustlora.cli.demo_traffic import Pictures


def demo(
    data: Annotated[
        Path | None, option("data", "Labelled images. Default: crops of a photo of a cat.")
    ] = None,
    unknown: Unknown = None,
    unknown_class: UnknownClass = None,
    model: Annotated[Path | None, option("model", "Model folder. Default: the starter.")] = None,
    port: Annotated[int | None, option("port", "Default: 8000, or else a free one.")] = None,
    interval: Annotated[
        float, option("interval", "Seconds between rounds of requests.", min=0, max=3600)
    ] = 0.8,
    rounds: Annotated[int | None, option("rounds", "Stop after so many.", min=1)] = None,
    device: DeviceOption = "auto",
) -> None:
    """Teach the starter a new class, then serve traffic that drifts. Nothing is kept.

    With --data, --model or --rounds it shows only the drift. Its labels are scripted.
    """
    started = time.monotonic()

    def tell(text: str) -> None:
        print(printable(f"{time.monotonic() - started:4.0f} s  {text}"), flush=True)

    import httpx

    from trustlora.cli.demo_loop import Interrupted, Loop
    from trustlora.cli.demo_traffic import Traffic
    from trustlora.client import ServiceError

    with tempfile.TemporaryDirectory(prefix="trustlora-demo-") as state:
        # Whatever the environment says, the demo must not touch a real service's database.
        own = {"state_dir": state, "database_url": None, "host": "127.0.0.1", "admin_key": None}
        plain: dict[str, object] = {"metrics_key": None, "rate_limit": None, "drain_seconds": 0}
        plain |= {"root_path": "", "auth_proxy": None, "ssl_certfile": None, "ssl_keyfile": None}
        plain |= {"grpc_port": None}
        chosen = {"port": _usual_port() if port is None else port, "device": device} | (
            {"model": model} if model else {}
        )
        settings = build(Settings, {**own, **plain, **chosen})
        pictures = _pictures(settings.model, data, unknown, unknown_class or [])
        say(f"Loading {settings.model} ...")
        with (
            listening(settings) as server,
            httpx.Client(base_url=server.address, timeout=None, trust_env=False) as client,
            ThreadPoolExecutor(1) as pool,
        ):
            tell(f"Open {server.address}/dashboard and watch. Ctrl+C stops the demo.")
            # The demo tells of alarms itself.
            logging.getLogger("trustlora").setLevel(logging.ERROR)
            stop = threading.Event()

            def perform() -> None:
                try:
                    if not (data or model or rounds):
                        Loop(server.address, tell, stop).run(settings.model)
                except Interrupted:
                    return
                except ServiceError as error:  # The visitor may have changed something.
                    tell(f"The loop ends here: {error.message}")
                Traffic(client, pictures, tell).send(rounds, interval, stop)

            sending = pool.submit(perform)
            sending.add_done_callback(lambda _: server.stop())
            try:
                server.serve_until_stopped()
            finally:
                stop.set()
            # A request that was under way when the service stopped is no failure.
            if (error := sending.exception()) and not isinstance(error, httpx.TransportError):
                raise error


def _usual_port() -> int:
    """The service's default port, or 0 if that is taken."""
    try:
        with socket.create_server(("127.0.0.1", port := Settings.model_fields["port"].default)):
            return port
    except OSError:
        return 0


def _pictures(
    model: Path, data: Path | None, unknown: Path | None, unknown_classes: list[str]
) -> "Pictures":
    from trustlora.calibration.new_images import list_new_images
    from trustlora.cli.demo_traffic import Pictures
    from trustlora.datasets.listing import list_unlabelled
    from trustlora.model.manifest import read_manifest

    manifest = read_manifest(model)
    if data is None:
        if "cat" not in manifest.labels or unknown_classes:
            raise InvalidInput(
                "Pass labelled images with --data. Those that the demo has itself are all of a cat."
            )
        strangers = [entry.path for entry in list_unlabelled(unknown)] if unknown else []
        return Pictures([], strangers, manifest.preprocessing)
    listed = list_new_images(manifest, data, unknown, unknown_classes, "test", say)
    labels = {name: manifest.labels[number] for name, number in listed.labels.items()}
    known = [(entry.path, labels[entry.label]) for entry in listed.data if entry.label in labels]
    if not known:
        raise InvalidInput(f"{data} has no images of the model's classes.")
    others = [entry for entry in listed.data if entry.label not in labels] + listed.unknown
    return Pictures(known, [entry.path for entry in others], manifest.preprocessing)
