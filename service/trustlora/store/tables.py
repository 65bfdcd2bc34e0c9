"""The SQL tables. A change here needs a migration."""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    DateTime,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
)

metadata = MetaData()

# Append-only. A tenant is its last revision, and a null policy marks a deletion.
tenant_revisions = Table(
    "tenant_revisions",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("key", String(64)),
    Column("action", String(32), nullable=False),
    Column("policy", JSON(none_as_null=True)),
)

# Uploads only: a model folder's own adapter is version 1 and has no row.
adapter_versions = Table(
    "adapter_versions",
    metadata,
    Column("base", String(64), primary_key=True),
    Column("name", String(64), primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("previous", Integer),
    Column("active", Boolean, nullable=False),
    Column("digest", String(64), nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("config", LargeBinary, nullable=False),
    Column("weights", LargeBinary, nullable=False),
)

# `images` names a set of calibration images: a model folder's digest of them, or a tenant's token.
calibration_tables = Table(
    "calibration_tables",
    metadata,
    Column("images", String(64), primary_key=True),
    Column("mix", String(64), primary_key=True),
    Column("is_fallback", Boolean, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

tenant_calibrations = Table(
    "tenant_calibrations",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("base", String(64), primary_key=True),
    Column("images", String(64), nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("image_index", LargeBinary, nullable=False),
)

calibration_views = Table(
    "calibration_views",
    metadata,
    Column("images", String(64), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("pixels", LargeBinary, nullable=False),
)
