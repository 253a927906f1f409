"""Everything that an operator can set. Each field is a flag and a `TILEMUL_*` variable."""

import re
from pathlib import Path
from typing import Any, Literal, Self

import platformdirs
from pydantic import ByteSize, Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from tilemul._contract.locations import Location

_DAY = 24 * 60 * 60
PATH_PREFIX = r"^(/[A-Za-z0-9._~%@:+=-]+)+/?$"  # never `//host`, which would lead elsewhere


def _roots(text: str | None) -> list[Location]:
    """The locations in a list. Only a comma before another location separates, since a path may hold one."""
    return [Location.parse(root) for root in re.split(r",\s*(?=\w+://)", text)] if text else []


class _Variables(EnvSettingsSource):
    """The environment, less what Kubernetes adds: a Service `tilemul-http` sets TILEMUL_HTTP_PORT=tcp://..."""

    def __call__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super().__call__().items()
            if not (name.endswith("_port") and re.match("(tcp|udp|sctp)://", str(value)))
        }


class NodeSettings(BaseSettings):
    """What `tilemul serve` and `tilemul worker` share: one machine's part in the cluster."""

    model_config = SettingsConfigDict(env_prefix="TILEMUL_", env_ignore_empty=True, frozen=True)

    workers: int | None = Field(None, ge=1, description="Worker processes on this node.")
    threads: int | None = Field(None, ge=1, description="Native threads in each worker.")
    cache_bytes: ByteSize | None = Field(None, description="This node's budget for prepacked operands.")
    object_store_bytes: ByteSize | None = Field(None, description="This node's shared memory.")
    gpus: int = Field(0, ge=0, le=64, description="How many of this node's GPUs to use.")
    gpu_cache_bytes: ByteSize | None = Field(None, description="Each GPU's budget for prepacked operands.")
    ray_address: str | None = Field(None, description="HOST:PORT of the cluster's head.")
    node_ip: str | None = Field(None, description="The address at which other nodes reach this one.")
    ray_port: int = Field(6379, ge=1, le=65400, description="The first of a cluster node's 100 ports.")
    hung_worker_seconds: float = Field(
        15, gt=0, description="How long past its expected time a tile may take before its worker is replaced."
    )

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, _Variables(settings_cls)


class Settings(NodeSettings):
    """The server's settings."""

    host: str = Field("127.0.0.1", description="The address to listen on.")
    http_port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    root_path: str | None = Field(
        None, pattern=PATH_PREFIX, description="The path under which a proxy serves it, such as /tilemul."
    )
    data_dir: Path = Field(
        default_factory=lambda: platformdirs.user_data_path("tilemul"),
        description="Where stored matrices, jobs and results live.",
    )
    api_key: SecretStr | None = Field(None, description="The key that every request must carry.")
    read_key: SecretStr | None = Field(None, description="A second key, which may multiply but not store.")
    head: bool = Field(False, description="Head a cluster that `tilemul worker` can join.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least severe lines to log; `info` has one for each request."
    )

    storage_root: str | None = Field(
        None,
        description="An s3:// or file:// prefix under which products may read and write. It may repeat.",
        json_schema_extra={"repeats": True},
    )
    memory_bytes: ByteSize = Field(
        ByteSize(512 << 20), ge=1 << 20, description="What each worker may hold of a product over locations."
    )

    max_body_bytes: ByteSize = Field(ByteSize(64 << 30), description="The largest request body or operand.")
    max_json_bytes: ByteSize = Field(ByteSize(64 << 20), description="The largest JSON body.")
    max_json_depth: int = Field(40, ge=4, le=64, description="The deepest nesting in a JSON body.")
    max_result_bytes: ByteSize = Field(ByteSize(64 << 30), description="The largest result.")
    max_requests: int = Field(4096, ge=1, description="The most requests in progress at once.")
    max_jobs: int = Field(1000, ge=1, description="The most unfinished jobs.")
    disk_quota_bytes: ByteSize | None = Field(
        None, description="The most that matrices, jobs and uploads may take; without it, the whole disk."
    )

    client_timeout_seconds: int = Field(75, gt=0, description="How long an idle or stalled client may stay.")
    deadline_seconds: float = Field(_DAY, gt=0, description="How long one product may take.")
    drain_seconds: float = Field(25, ge=0, description="How long SIGTERM waits for work in progress.")
    result_ttl_seconds: float = Field(_DAY, gt=0, description="How long a job's result is kept.")
    job_ttl_seconds: float = Field(7 * _DAY, gt=0, description="How long a finished job's record is kept.")
    grace_seconds: float = Field(
        _DAY, ge=0, description="How long content whose last name moved away is kept unused."
    )

    @property
    def storage_roots(self) -> list[Location]:
        return _roots(self.storage_root)

    @field_validator("storage_root")
    @classmethod
    def _lists_locations(cls, text: str | None) -> str | None:
        _roots(text)
        return text

    @field_validator("api_key", "read_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not re.fullmatch(r"[!-~]([ -~]*[!-~])?", key.get_secret_value()):
            raise ValueError("a key is printable ASCII, not empty, and without spaces at its ends")
        return key

    @model_validator(mode="after")
    def _read_key_is_second(self) -> Self:
        if self.read_key is not None and self.api_key in (None, self.read_key):
            raise ValueError("a read key needs an API key that differs from it; set TILEMUL_API_KEY")
        return self
