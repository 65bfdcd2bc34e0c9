"""Models, their versions with their files, and what a shadow version answered."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("feedback", sa.Column("answer", sa.Text))
    op.create_table(
        "models",
        sa.Column("name", sa.String(64), primary_key=True),
        sa.Column("live", sa.Integer, nullable=False),
        sa.Column("earlier", sa.JSON, nullable=False),
        sa.Column("is_promoted", sa.Boolean, nullable=False),
    )
    op.create_table(
        "model_versions",
        sa.Column("model", sa.String(64), primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("content", sa.String(64), nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("base", sa.String(64), nullable=False),
        sa.Column("trunk", sa.String(64), nullable=False),
        sa.Column("adapter_set", sa.String(64), nullable=False),
        sa.Column("label_set", sa.String(16), nullable=False),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("backbone", sa.Text, nullable=False),
        sa.Column("files", sa.JSON),
    )
    op.create_table(
        "model_chunks",
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "model_events",
        sa.Column("model", sa.String(64), primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("key", sa.String(64)),
        sa.Column("action", sa.String(32), nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("cause", sa.Text, nullable=False),
        sa.Column("forced", sa.Boolean, nullable=False),
        sa.Column("hurt", sa.JSON, nullable=False),
    )
    op.create_table(
        "shadow_answers",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("scale", sa.String(16), primary_key=True),
        sa.Column("nonce", sa.String(32), primary_key=True),
        sa.Column("issued_at", sa.Double, nullable=False),
        sa.Column("image", sa.BigInteger, nullable=False),
        sa.Column("audit", sa.Boolean, nullable=False),
        sa.Column("answer", sa.Text, nullable=False),
        sa.Column("score", sa.Double, nullable=False),
    )
    op.create_index("shadow_answers_by_age", "shadow_answers", ["tenant", "audit", "issued_at"])
