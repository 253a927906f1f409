"""Everything that an operator can set. Each field is a flag and a `TILEMUL_*` variable."""

from pathlib import Path

import platformdirs
from pydantic import ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict


class NodeSettings(BaseSettings):
    """What `tilemul serve` and `tilemul worker` share: one machine's part in the cluster."""

    model_config = SettingsConfigDict(env_prefix="TILEMUL_", env_ignore_empty=True, frozen=True)

    workers: int | None = Field(None, ge=1, description="Worker processes on this node.")
    threads: int | None = Field(None, ge=1, description="Native threads in each worker.")
    cache_bytes: ByteSize | None = Field(None, description="This node's budget for prepacked operands.")
    object_store_bytes: ByteSize | None = Field(None, description="This node's shared memory.")
    ray_address: str | None = Field(None, description="HOST:PORT of the cluster's head.")
    node_ip: str | None = Field(None, description="The address at which other nodes reach this one.")


class Settings(NodeSettings):
    """The server's settings."""

    host: str = Field("127.0.0.1", description="The address to listen on.")
    http_port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    data_dir: Path = Field(
        default_factory=lambda: platformdirs.user_data_path("tilemul"),
        description="Where stored matrices, jobs and results live.",
    )
    api_key: SecretStr | None = Field(None, description="The key that every request must carry.")
    head: bool = Field(False, description="Head a cluster that `tilemul worker` can join.")
    max_result_bytes: ByteSize = Field(ByteSize(64 << 30), description="The largest result.")
