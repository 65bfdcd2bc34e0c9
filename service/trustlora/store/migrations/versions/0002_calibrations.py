"""Calibration tables, and tenants' own calibration images."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "calibration_tables",
        sa.Column("images", sa.String(64), primary_key=True),
        sa.Column("mix", sa.String(64), primary_key=True),
        sa.Column("is_fallback", sa.Boolean, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "tenant_calibrations",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("base", sa.String(64), primary_key=True),
        sa.Column("images", sa.String(64), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("image_index", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "calibration_views",
        sa.Column("images", sa.String(64), primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("pixels", sa.LargeBinary, nullable=False),
    )
