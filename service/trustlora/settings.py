"""The service's settings. Each is also read from a TRUSTLORA_* variable."""

import ipaddress
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    HttpUrl,
    PositiveInt,
    SecretStr,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

DEFAULT_TENANT = DEFAULT_MODEL = "default"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
MIB = 1 << 20
MAX_IMAGE_PIXELS = 120_000_000

Device = Literal["auto", "cpu", "cuda"]
Backend = Literal["auto", "torch", "onnx"]
Precision = Literal["auto", "float32", "bfloat16", "float16", "int8"]
Decoder = Literal["auto", "exact", "reduced", "device"]
LogFormat = Literal["auto", "json", "text"]

_Positive = Annotated[float, Field(ge=0.001, le=1e9)]
_Days = Annotated[float, Field(gt=0, le=1e6)]
_FRONT_END_COUNT = TypeAdapter[int](Annotated[int, Field(ge=0, le=64)])
_OWN_SEGMENTS = ("v1", "v2", "dashboard", "docs", "openapi.json", "healthz", "readyz", "metrics")


def starter_folder() -> Path:
    """The starter's folder: beside the source in a checkout, and inside the package in a wheel."""
    package = Path(__file__).resolve().parent
    root = package / "bundled" if (package / "bundled").is_dir() else package.parents[1]
    return root / "models" / "starter"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Settings(BaseSettings):
    """The service's settings. docs/operations.md and docs/faults.md explain each."""

    model_config = SettingsConfigDict(
        env_prefix="TRUSTLORA_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    model: Path = Field(default_factory=starter_folder)
    state_dir: Path = Path(".trustlora")
    database_url: str | None = Field(None, repr=False)
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    grpc_port: int | None = Field(None, ge=0, le=65535)
    root_path: str = ""
    auth_proxy: HttpUrl | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    device: Device = "auto"
    backend: Backend = "auto"
    precision: Precision = "auto"
    decoder: Decoder = "auto"
    cuda_graphs: bool = True
    front_ends: int | Literal["auto"] = "auto"
    admin_key: SecretStr | None = None
    metrics_key: SecretStr | None = None
    log_format: LogFormat = "auto"
    access_log: bool = False

    max_batch_size: PositiveInt = 32
    queue_size: PositiveInt = 512
    trust_queue_size: PositiveInt = 128
    cache_bytes: PositiveInt = 1024 * MIB
    batches_before_background: PositiveInt = 7
    overlapped_batches: PositiveInt = 8
    trust_share: float = Field(0.125, gt=0, lt=1)

    max_image_bytes: PositiveInt = 32 * MIB
    max_image_pixels: PositiveInt = MAX_IMAGE_PIXELS
    max_request_images: PositiveInt = 64
    max_request_bytes: PositiveInt = 128 * MIB
    max_adapter_bytes: PositiveInt = 256 * MIB
    max_model_bytes: PositiveInt = 2048 * MIB
    max_models: PositiveInt = 100
    max_loaded_versions: PositiveInt = 16
    max_tenants: PositiveInt = 10_000
    max_buffered_bytes: PositiveInt = 1024 * MIB
    max_decoding_pixels: PositiveInt = 200_000_000
    max_pending_tables: PositiveInt = 64
    max_tenant_calls: PositiveInt = 8
    rate_limit: _Positive | None = None

    max_kept_images: PositiveInt = 100_000
    max_kept_bytes: PositiveInt = 2048 * MIB
    keep_images_days: _Days = 90
    keep_labels_days: _Days | None = None
    keep_history_days: _Days | None = None
    keep_unused_tables_days: float = Field(30, ge=0, le=1e6)

    body_timeout: _Positive = 30
    request_timeout: _Positive = 300
    keep_alive_timeout: PositiveInt = 75
    database_timeout: _Positive = 15
    worker_timeout: _Positive = 60
    unload_seconds: _Positive = 600
    drain_seconds: int = Field(2, ge=0, le=3600)

    @field_validator("admin_key", "metrics_key")
    @classmethod
    def _trimmed(cls, key: SecretStr | None) -> SecretStr | None:
        """The key without the newline that a file often ends in, which no header can carry."""
        if key is None:
            return None
        if not (text := key.get_secret_value().strip()):
            raise ValueError("The key is blank")
        return SecretStr(text)

    @field_validator("front_ends", mode="before")
    @classmethod
    def _as_count(cls, given: object) -> object:
        """One message for both forms, where the union would give one for each."""
        if given == "auto":
            return given
        with suppress(ValidationError):
            return _FRONT_END_COUNT.validate_python(given)
        raise ValueError("It must be auto, or a number from 0 to 64")

    @field_validator("root_path")
    @classmethod
    def _as_prefix(cls, given: str) -> str:
        """The prefix with a slash before it and none after it, however it was typed."""
        segments = [segment for segment in given.split("/") if segment]
        if not all(re.fullmatch(r"[\w~-][\w.~-]*", own, re.ASCII) for own in segments):
            raise ValueError("It must be a path such as /vision, of letters, digits and -_.~")
        if segments and segments[0] in _OWN_SEGMENTS:
            raise ValueError(f"/{segments[0]} is one of the service's own paths. Choose another")
        return "".join(f"/{segment}" for segment in segments)

    @model_validator(mode="after")
    def _reachable_safely(self) -> Self:
        if self.admin_key is None and not is_loopback(self.host):
            raise ValueError(
                f"Without TRUSTLORA_ADMIN_KEY everyone is the admin, so the service will not "
                f"bind to {self.host}. Set that key, or use --host 127.0.0.1"
            )
        if self.root_path and self.admin_key is None and self.auth_proxy is None:
            raise ValueError(
                "Without TRUSTLORA_ADMIN_KEY everyone who reaches the proxy at --root-path is the "
                "admin. Set that key, or pass --auth-proxy if the proxy checks callers itself"
            )
        if self.auth_proxy and self.admin_key is not None:
            raise ValueError("With TRUSTLORA_ADMIN_KEY every caller needs a key. Drop --auth-proxy")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        return self

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.metrics_key is not None and self.metrics_key == self.admin_key:
            raise ValueError("TRUSTLORA_METRICS_KEY must differ from TRUSTLORA_ADMIN_KEY")
        if self.front_ends not in ("auto", 0) and os.name != "posix":
            raise ValueError("--front-ends needs Linux or macOS")
        if self.queue_size < self.max_request_images:
            raise ValueError(
                f"--queue-size {self.queue_size} cannot hold one request of "
                f"--max-request-images {self.max_request_images}"
            )
        return self


COMMAND_SETTINGS = Settings.model_construct(backend="torch", precision="float32")
"""For a command that only looks at a service. Timing other back ends would take it longer."""
