"""Kept pictures, jobs, keys' names, and what a caller reads back with a label."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("keys", sa.Column("name", sa.Text))
    for column in (
        sa.Column("arrival", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("labelled_at", sa.Double),
        sa.Column("token", sa.Text),
        sa.Column("caller_reference", sa.Text),
        sa.Column("position", sa.Integer),
        sa.Column("key", sa.String(64)),
        sa.Column("is_new_class", sa.Boolean, nullable=False, server_default=sa.false()),
    ):
        op.add_column("feedback", column)
    op.create_index("feedback_by_arrival", "feedback", ["tenant", "arrival", "nonce"])
    op.create_index("feedback_by_new_class", "feedback", ["tenant", "is_new_class", "label"])
    op.create_table(
        "kept_pictures",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("nonce", sa.String(32), primary_key=True),
        sa.Column("issued_at", sa.Double, nullable=False),
        sa.Column("token", sa.Text),
        sa.Column("image", sa.BigInteger, nullable=False),
        sa.Column("audit", sa.Boolean, nullable=False),
        sa.Column("reason", sa.String(16)),
        sa.Column("answer", sa.Text),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("label", sa.Text),
        sa.Column("role", sa.String(16)),
        sa.Column("picture", sa.BigInteger),
        sa.Column("reviewer", sa.String(64)),
        sa.Column("leased_until", sa.Double, nullable=False),
    )
    op.create_index("kept_pictures_by_age", "kept_pictures", ["tenant", "issued_at"])
    op.create_index(
        "kept_pictures_by_status", "kept_pictures", ["tenant", "status", "issued_at", "nonce"]
    )
    op.create_index(
        "kept_pictures_by_audit", "kept_pictures", ["tenant", "audit", "status", "issued_at"]
    )
    op.create_index("kept_pictures_by_image", "kept_pictures", ["tenant", "image"])
    op.create_table(
        "kept_files",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("nonce", sa.String(32), primary_key=True),
        sa.Column("thumbnail", sa.LargeBinary, nullable=False),
        sa.Column("trunk", sa.String(64), nullable=False),
        sa.Column("features", sa.LargeBinary),
        sa.Column("novelty", sa.Double, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "kept_totals",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("pictures", sa.BigInteger, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("dropped", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "training_thumbnails",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("image", sa.BigInteger, primary_key=True),
        sa.Column("thumbnail", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "certificate_tests",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("question", sa.String(16), primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("model", sa.String(64), nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("last_picture_at", sa.Double, nullable=False),
        sa.Column("failure_chance", sa.Double, nullable=False),
        sa.Column("is_certified", sa.Boolean, nullable=False),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("model", sa.String(64), nullable=False),
        sa.Column("tenants", sa.JSON(none_as_null=True)),
        sa.Column("quick", sa.Boolean),
        sa.Column("key", sa.String(64)),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("progress", sa.Double, nullable=False),
        sa.Column("step", sa.Text),
        sa.Column("version", sa.Integer),
        sa.Column("error", sa.Text),
        sa.Column("notes", sa.JSON, nullable=False),
        sa.Column("certificates", sa.JSON, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("replica", sa.String(16)),
        sa.Column("beat", sa.BigInteger, nullable=False),
    )
    op.create_index("jobs_by_state", "jobs", ["state"])
