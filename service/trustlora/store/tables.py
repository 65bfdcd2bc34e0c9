"""The SQL tables. A change here needs a migration."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    false,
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
    Column("cause", Text),
    Column("impact", JSON(none_as_null=True)),
)

# What affected a tenant and left its policy as it was, such as a hot swap.
tenant_events = Table(
    "tenant_events",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("key", String(64)),
    Column("action", String(32), nullable=False),
    Column("cause", Text, nullable=False),
    Column("impact", JSON, nullable=False),
    Index("tenant_events_by_number", "number"),
)

alarms = Table(
    "alarms",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("content", JSON, nullable=False),
)

models = Table(
    "models",
    metadata,
    Column("name", String(64), primary_key=True),
    Column("live", Integer, nullable=False),
    Column("earlier", JSON, nullable=False),
    Column("is_promoted", Boolean, nullable=False),
)

# A deleted version keeps its row, without `files`, so that its answers can still be labelled.
model_versions = Table(
    "model_versions",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("content", String(64), nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("base", String(64), nullable=False),
    Column("trunk", String(64), nullable=False),
    Column("adapter_set", String(64), nullable=False),
    Column("label_set", String(16), nullable=False),
    Column("labels", JSON, nullable=False),
    Column("backbone", Text, nullable=False),
    Column("files", JSON(none_as_null=True)),
)

# Pieces of versions' files, by their SHA-256, so that what versions have in common is stored once.
model_chunks = Table(
    "model_chunks",
    metadata,
    Column("digest", String(64), primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

model_events = Table(
    "model_events",
    metadata,
    Column("model", String(64), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("key", String(64)),
    Column("action", String(32), nullable=False),
    Column("version", Integer, nullable=False),
    Column("cause", Text, nullable=False),
    Column("forced", Boolean, nullable=False),
    Column("hurt", JSON, nullable=False),
)

# What each of two versions made of one prediction's image. `nonce` is the prediction's.
shadow_answers = Table(
    "shadow_answers",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("scale", String(16), primary_key=True),
    Column("nonce", String(32), primary_key=True),
    Column("issued_at", Double, nullable=False),
    Column("image", BigInteger, nullable=False),
    Column("audit", Boolean, nullable=False),
    Column("answer", Text, nullable=False),
    Column("score", Double, nullable=False),
    Index("shadow_answers_by_age", "tenant", "audit", "issued_at"),
)

# Uploads only: a model folder's own adapter is version 1 and has no row. `base` is the
# `adapter_set` of the model versions that it serves.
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

table_uses = Table(
    "table_uses",
    metadata,
    Column("images", String(64), primary_key=True),
    Column("mix", String(64), primary_key=True),
    Column("used_at", Double, nullable=False),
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

trust_references = Table(
    "trust_references",
    metadata,
    Column("images", String(64), primary_key=True),
    Column("mix", String(64), primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

secrets = Table(
    "secrets",
    metadata,
    Column("name", String(64), primary_key=True),
    Column("value", LargeBinary, nullable=False),
)

# What a prediction's id held, and the last label given for it. A null label is an unknown class.
feedback = Table(
    "feedback",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("nonce", String(32), primary_key=True),
    Column("issued_at", Double, nullable=False),
    Column("scale", String(16), nullable=False),
    Column("promise", String(16), nullable=False),
    Column("predicted", Integer, nullable=False),
    Column("score", Double, nullable=False),
    Column("confidence", Double, nullable=False),
    Column("accepted", Boolean, nullable=False),
    Column("audit", Boolean, nullable=False),
    Column("image", BigInteger, nullable=False),
    Column("series", BigInteger, nullable=False),
    Column("accepted_so_far", Integer, nullable=False),
    Column("rejected_so_far", Integer, nullable=False),
    Column("label", Text),
    Column("wrong", Boolean, nullable=False),
    Column("used", Boolean, nullable=False),
    # Both are null for the ids of a release that did not record them.
    Column("reference", String(16)),
    Column("max_risk", Double),
    # Rejected only because an alarm was up.
    Column("withheld", Boolean, nullable=False, server_default=false()),
    # Another label for the same picture counts in its place.
    Column("repeated", Boolean, nullable=False, server_default=false()),
    # The name of `predicted`, whose number differs between versions. Null in older rows.
    Column("answer", Text),
    # The rest is for `GET /v1/feedback`. An earlier release's rows have only `arrival`, as 0.
    Column("arrival", BigInteger, nullable=False, server_default="0"),
    Column("labelled_at", Double),
    Column("token", Text),
    Column("caller_reference", Text),
    Column("position", Integer),
    Column("key", String(64)),
    # The label names a class that the model lacked.
    Column("is_new_class", Boolean, nullable=False, server_default=false()),
    Index("feedback_by_arrival", "tenant", "arrival", "nonce"),
    Index("feedback_by_new_class", "tenant", "is_new_class", "label"),
    Index("feedback_by_promise", "tenant", "promise", "audit", "issued_at"),
    Index("feedback_by_reference", "tenant", "reference", "issued_at"),
    Index("feedback_by_scale", "tenant", "scale", "issued_at"),
    Index("feedback_by_image", "tenant", "image"),
)

recalibrations = Table(
    "recalibrations",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("base", String(64), primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# Tries since the last recalibration. `question` identifies the labels and the rule of each.
recalibration_tries = Table(
    "recalibration_tries",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("scale", String(16), primary_key=True),
    Column("question", String(16), primary_key=True),
    Column("number", Integer, nullable=False),
)

# One row for each kept answer. An erased one that was audited stays, with nothing of its picture.
kept_pictures = Table(
    "kept_pictures",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("nonce", String(32), primary_key=True),
    Column("issued_at", Double, nullable=False),
    Column("token", Text),
    Column("image", BigInteger, nullable=False),
    Column("audit", Boolean, nullable=False),
    Column("reason", String(16)),
    Column("answer", Text),
    Column("version", Integer, nullable=False),
    Column("size", Integer, nullable=False),
    Column("status", String(16), nullable=False),
    Column("label", Text),
    # Both are set once, when the picture is first exported, trained on or tested on.
    Column("role", String(16)),
    Column("picture", BigInteger),
    Column("reviewer", String(64)),
    Column("leased_until", Double, nullable=False),
    Index("kept_pictures_by_age", "tenant", "issued_at"),
    Index("kept_pictures_by_status", "tenant", "status", "issued_at", "nonce"),
    Index("kept_pictures_by_audit", "tenant", "audit", "status", "issued_at"),
    Index("kept_pictures_by_image", "tenant", "image"),
)

# Apart from the rows above, so that the queue's queries and updates never touch a large row.
kept_files = Table(
    "kept_files",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("nonce", String(32), primary_key=True),
    Column("thumbnail", LargeBinary, nullable=False),
    # Features are comparable only on one trunk.
    Column("trunk", String(64), nullable=False),
    Column("features", LargeBinary),
    Column("novelty", Double, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

kept_totals = Table(
    "kept_totals",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("pictures", BigInteger, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("dropped", BigInteger, nullable=False),
)

# It outlasts the pictures, so that a later near-copy of one can never certify.
training_thumbnails = Table(
    "training_thumbnails",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("image", BigInteger, primary_key=True),
    Column("thumbnail", LargeBinary, nullable=False),
)

# Each test of a version on a tenant's kept pictures, with the share of the 5% that it took.
certificate_tests = Table(
    "certificate_tests",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("question", String(16), primary_key=True),
    Column("created_at", Double, nullable=False),
    Column("model", String(64), nullable=False),
    Column("version", Integer, nullable=False),
    Column("last_picture_at", Double, nullable=False),
    Column("failure_chance", Double, nullable=False),
    Column("is_certified", Boolean, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("created_at", Double, nullable=False),
    Column("kind", String(16), nullable=False),
    Column("model", String(64), nullable=False),
    Column("tenants", JSON(none_as_null=True)),
    Column("quick", Boolean),
    Column("key", String(64)),
    Column("state", String(16), nullable=False),
    Column("progress", Double, nullable=False),
    Column("step", Text),
    Column("version", Integer),
    Column("error", Text),
    Column("notes", JSON, nullable=False),
    Column("certificates", JSON, nullable=False),
    Column("attempts", Integer, nullable=False),
    # A running job's replica raises `beat`, which tells the others that it lives.
    Column("replica", String(16)),
    Column("beat", BigInteger, nullable=False),
    Index("jobs_by_state", "state"),
)

# Each process writes only its own rows, so a repeated write is harmless and a reader adds them up.
activity = Table(
    "activity",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("step", Integer, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("writer", String(16), primary_key=True),
    Column("counts", JSON, nullable=False),
    Index("activity_by_age", "step", "start"),
)

keys = Table(
    "keys",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("tenant", String(64), nullable=False),
    Column("scope", String(16), nullable=False),
    Column("digest", String(64), nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("name", Text),
    Index("keys_by_tenant", "tenant"),
)

rate_limits = Table(
    "rate_limits",
    metadata,
    Column("tenant", String(64), primary_key=True),
    Column("images_per_second", Double, nullable=False),
)

# Only the last change of each thing, which is all that a follower needs.
changes = Table(
    "changes",
    metadata,
    Column("kind", String(16), primary_key=True),
    Column("name", String(64), primary_key=True),
    Column("number", BigInteger, nullable=False),
    Index("changes_by_number", "number"),
)

replicas = Table(
    "replicas",
    metadata,
    Column("id", String(16), primary_key=True),
    Column("seen", BigInteger, nullable=False),
    Column("seen_at", Double, nullable=False),
)
