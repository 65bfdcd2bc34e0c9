"""`trustlora serve`."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trustlora import garbage_collection
from trustlora.api.tls import server_context
from trustlora.cli.options import build, option
from trustlora.logs import logging_as
from trustlora.settings import Backend, Decoder, Device, LogFormat, Precision, Settings

if TYPE_CHECKING:
    from trustlora.api.server import HttpServer

_log = logging.getLogger(__name__)


def _setting(name: str, text: str) -> Any:
    """A setting's option, None when not given, so that `Settings` alone holds the defaults."""
    field = Settings.model_fields[name.replace("-", "_")]
    has_default = field.default_factory is None and field.default is not None
    return option(name, f"{text} Default: {field.default}." if has_default else text)


def serve(
    model: Annotated[Path | None, _setting("model", "Model folder. Default: the starter.")] = None,
    state_dir: Annotated[Path | None, _setting("state-dir", "Folder for the database.")] = None,
    database_url: Annotated[
        str | None, _setting("database-url", "postgresql:// or sqlite:///, instead of --state-dir.")
    ] = None,
    host: Annotated[
        str | None, _setting("host", "Beyond loopback needs TRUSTLORA_ADMIN_KEY.")
    ] = None,
    port: Annotated[int | None, _setting("port", "0 picks a free one.")] = None,
    grpc_port: Annotated[
        int | None, _setting("grpc-port", "Also serve the Open Inference Protocol over gRPC.")
    ] = None,
    root_path: Annotated[
        str | None, option("root-path", "The prefix under which a proxy serves it, as /vision.")
    ] = None,
    auth_proxy: Annotated[
        str | None, _setting("auth-proxy", "The URL of a proxy that checks callers, with no key.")
    ] = None,
    ssl_certfile: Annotated[
        Path | None, _setting("ssl-certfile", "Serve HTTPS, with this certificate chain in PEM.")
    ] = None,
    ssl_keyfile: Annotated[
        Path | None, _setting("ssl-keyfile", "Its key, unless that is in the same file.")
    ] = None,
    device: Annotated[Device | None, _setting("device", "auto is CUDA if there is one.")] = None,
    backend: Annotated[Backend | None, _setting("backend", "auto takes the quicker.")] = None,
    precision: Annotated[Precision | None, _setting("precision", "auto takes the quicker.")] = None,
    decoder: Annotated[Decoder | None, _setting("decoder", "How JPEGs are decoded.")] = None,
    cuda_graphs: Annotated[
        bool | None,
        typer.Option("--cuda-graphs/--no-cuda-graphs", help="On by default.", show_default=False),
    ] = None,
    front_ends: Annotated[
        str | None, _setting("front-ends", "Processes for requests: auto, or a number.")
    ] = None,
    max_batch_size: Annotated[int | None, _setting("max-batch-size", "Images a batch.")] = None,
    queue_size: Annotated[int | None, _setting("queue-size", "Images waiting, before 429.")] = None,
    trust_queue_size: Annotated[
        int | None, _setting("trust-queue-size", "The same, for TRUST.")
    ] = None,
    cache_bytes: Annotated[int | None, _setting("cache-bytes", "For merged weights.")] = None,
    batches_before_background: Annotated[
        int | None, _setting("batches-before-background", "Of tenants', for each of calibration.")
    ] = None,
    overlapped_batches: Annotated[
        int | None, _setting("overlapped-batches", "In a row on a GPU, before other work.")
    ] = None,
    trust_share: Annotated[
        float | None, _setting("trust-share", "Of the time, that TRUST keeps under load.")
    ] = None,
    max_image_bytes: Annotated[int | None, _setting("max-image-bytes", "Per image.")] = None,
    max_image_pixels: Annotated[int | None, _setting("max-image-pixels", "Per image.")] = None,
    max_request_images: Annotated[
        int | None, _setting("max-request-images", "Per request.")
    ] = None,
    max_request_bytes: Annotated[int | None, _setting("max-request-bytes", "Per request.")] = None,
    max_adapter_bytes: Annotated[int | None, _setting("max-adapter-bytes", "Per upload.")] = None,
    max_model_bytes: Annotated[
        int | None, _setting("max-model-bytes", "Per upload, packed or unpacked.")
    ] = None,
    max_models: Annotated[int | None, _setting("max-models", "In all.")] = None,
    max_loaded_versions: Annotated[
        int | None, _setting("max-loaded-versions", "Beyond these, idle ones are unloaded.")
    ] = None,
    max_tenants: Annotated[int | None, _setting("max-tenants", "In all.")] = None,
    max_buffered_bytes: Annotated[
        int | None,
        _setting("max-buffered-bytes", "Of all bodies held. The largest allowed always fits."),
    ] = None,
    max_decoding_pixels: Annotated[
        int | None, _setting("max-decoding-pixels", "Of all images being decoded.")
    ] = None,
    max_pending_tables: Annotated[
        int | None, _setting("max-pending-tables", "Calibration work waiting.")
    ] = None,
    max_tenant_calls: Annotated[
        int | None, _setting("max-tenant-calls", "At once, besides predictions.")
    ] = None,
    rate_limit: Annotated[
        float | None, _setting("rate-limit", "Images a second, for each tenant.")
    ] = None,
    max_kept_images: Annotated[
        int | None, _setting("max-kept-images", "For review, of each tenant.")
    ] = None,
    max_kept_bytes: Annotated[int | None, _setting("max-kept-bytes", "Of those.")] = None,
    keep_images_days: Annotated[
        float | None, _setting("keep-images-days", "Delete older kept images.")
    ] = None,
    keep_labels_days: Annotated[
        float | None, _setting("keep-labels-days", "Delete older labels. Default: never.")
    ] = None,
    keep_history_days: Annotated[
        float | None, _setting("keep-history-days", "Delete older history. Default: never.")
    ] = None,
    keep_unused_tables_days: Annotated[
        float | None, _setting("keep-unused-tables-days", "For background tables. 0 is for ever.")
    ] = None,
    body_timeout: Annotated[
        float | None, _setting("body-timeout", "Longest pause in a body, in seconds.")
    ] = None,
    request_timeout: Annotated[
        float | None, _setting("request-timeout", "Seconds for an upload or an answer.")
    ] = None,
    keep_alive_timeout: Annotated[
        int | None, _setting("keep-alive-timeout", "Seconds until an idle connection is closed.")
    ] = None,
    database_timeout: Annotated[
        float | None, _setting("database-timeout", "Seconds until PostgreSQL counts as hung.")
    ] = None,
    worker_timeout: Annotated[
        float | None, _setting("worker-timeout", "Seconds until a batch counts as hung.")
    ] = None,
    unload_seconds: Annotated[
        float | None, _setting("unload-seconds", "Until an idle version with no tenant goes.")
    ] = None,
    drain_seconds: Annotated[
        int | None, _setting("drain-seconds", "Of serving on after SIGTERM.")
    ] = None,
    log_format: Annotated[
        LogFormat | None, _setting("log-format", "auto is text on a terminal.")
    ] = None,
    access_log: Annotated[
        bool | None, typer.Option("--access-log", help="Log every request, not only changes.")
    ] = None,
) -> None:
    """Serve a model over HTTP."""
    given = dict(locals())
    settings = build(Settings, {name: value for name, value in given.items() if value is not None})
    with logging_as(settings.log_format), listening(settings) as server:
        from trustlora.cli.banner import banner

        text = banner(server.service, server.address, server.grpc_address, server.front_end_count)
        server.serve_until_stopped(on_started=lambda: print(text, flush=True))


@contextmanager
def listening(settings: Settings) -> Iterator["HttpServer"]:
    if settings.ssl_certfile:  # So that a bad file fails before the model loads.
        server_context(settings.ssl_certfile, settings.ssl_keyfile)
    _log.info("Loading %s ...", settings.model)
    with ExitStack() as opened:
        with garbage_collection.loading():
            from trustlora.api.server import HttpServer, bind, reserve_grpc_port
            from trustlora.app import open_service

            listener = opened.enter_context(bind(settings.host, settings.port))
            grpc_placeholder = opened.enter_context(reserve_grpc_port(settings))
            service = opened.enter_context(open_service(settings))
        server = HttpServer(service, listener, grpc_placeholder)
        server.take_over_process()
        yield server
