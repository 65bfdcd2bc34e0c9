"""Alarms, what each label was promised, the impact of changes, and when tables were last used."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

# Of the labels for one picture under one promise, the latest counts.
_MARK_REPEATS = """
    UPDATE feedback SET repeated = TRUE WHERE audit AND (tenant, nonce) IN (
        SELECT tenant, nonce FROM (
            SELECT tenant, nonce, row_number() OVER (
                PARTITION BY tenant, promise, image, accepted ORDER BY issued_at DESC, nonce DESC
            ) AS place FROM feedback WHERE audit
        ) AS ranked WHERE place > 1
    )
"""


def upgrade() -> None:
    op.add_column("feedback", sa.Column("reference", sa.String(16)))
    op.add_column("feedback", sa.Column("max_risk", sa.Double))
    for name in ("withheld", "repeated"):
        flag = sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())
        op.add_column("feedback", flag)
    op.execute(_MARK_REPEATS)
    op.create_index("feedback_by_reference", "feedback", ["tenant", "reference", "issued_at"])
    op.create_index("feedback_by_scale", "feedback", ["tenant", "scale", "issued_at"])
    op.create_index("feedback_by_image", "feedback", ["tenant", "image"])

    op.add_column("tenant_revisions", sa.Column("cause", sa.Text))
    op.add_column("tenant_revisions", sa.Column("impact", sa.JSON))
    op.create_table(
        "tenant_events",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("revision", sa.Integer, primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("key", sa.String(64)),
        sa.Column("action", sa.String(32), nullable=False),
        sa.Column("cause", sa.Text, nullable=False),
        sa.Column("impact", sa.JSON, nullable=False),
    )
    op.create_index("tenant_events_by_number", "tenant_events", ["number"])
    op.create_table(
        "alarms",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("content", sa.JSON, nullable=False),
    )
    op.create_table(
        "table_uses",
        sa.Column("images", sa.String(64), primary_key=True),
        sa.Column("mix", sa.String(64), primary_key=True),
        sa.Column("used_at", sa.Double, nullable=False),
    )
