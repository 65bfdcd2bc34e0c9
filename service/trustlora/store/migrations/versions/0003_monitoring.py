"""The signing secret, labels, recalibrations, activity and TRUST references."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "secrets",
        sa.Column("name", sa.String(64), primary_key=True),
        sa.Column("value", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "feedback",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("nonce", sa.String(32), primary_key=True),
        sa.Column("issued_at", sa.Double, nullable=False),
        sa.Column("scale", sa.String(16), nullable=False),
        sa.Column("promise", sa.String(16), nullable=False),
        sa.Column("predicted", sa.Integer, nullable=False),
        sa.Column("score", sa.Double, nullable=False),
        sa.Column("confidence", sa.Double, nullable=False),
        sa.Column("accepted", sa.Boolean, nullable=False),
        sa.Column("audit", sa.Boolean, nullable=False),
        sa.Column("image", sa.BigInteger, nullable=False),
        sa.Column("series", sa.BigInteger, nullable=False),
        sa.Column("accepted_so_far", sa.Integer, nullable=False),
        sa.Column("rejected_so_far", sa.Integer, nullable=False),
        sa.Column("label", sa.Text),
        sa.Column("wrong", sa.Boolean, nullable=False),
        sa.Column("used", sa.Boolean, nullable=False),
    )
    op.create_index("feedback_by_promise", "feedback", ["tenant", "promise", "audit", "issued_at"])
    op.create_table(
        "recalibrations",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("base", sa.String(64), primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "recalibration_tries",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("scale", sa.String(16), primary_key=True),
        sa.Column("question", sa.String(16), primary_key=True),
        sa.Column("number", sa.Integer, nullable=False),
    )
    op.create_table(
        "activity",
        sa.Column("tenant", sa.String(64), primary_key=True),
        sa.Column("step", sa.Integer, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("writer", sa.String(16), primary_key=True),
        sa.Column("counts", sa.JSON, nullable=False),
    )
    op.create_index("activity_by_age", "activity", ["step", "start"])
    op.create_table(
        "trust_references",
        sa.Column("images", sa.String(64), primary_key=True),
        sa.Column("mix", sa.String(64), primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
