BEGIN TRANSACTION;
CREATE TABLE activity (
	tenant VARCHAR(64) NOT NULL, 
	step INTEGER NOT NULL, 
	start BIGINT NOT NULL, 
	writer VARCHAR(16) NOT NULL, 
	counts JSON NOT NULL, 
	PRIMARY KEY (tenant, step, start, writer)
);
CREATE TABLE adapter_versions (
	base VARCHAR(64) NOT NULL, 
	name VARCHAR(64) NOT NULL, 
	version INTEGER NOT NULL, 
	previous INTEGER, 
	active BOOLEAN NOT NULL, 
	digest VARCHAR(64) NOT NULL, 
	created_at DATETIME NOT NULL, 
	config BLOB NOT NULL, 
	weights BLOB NOT NULL, 
	PRIMARY KEY (base, name, version)
);
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0004');
CREATE TABLE calibration_tables (
	images VARCHAR(64) NOT NULL, 
	mix VARCHAR(64) NOT NULL, 
	is_fallback BOOLEAN NOT NULL, 
	content BLOB NOT NULL, 
	PRIMARY KEY (images, mix)
);
CREATE TABLE calibration_views (
	images VARCHAR(64) NOT NULL, 
	position INTEGER NOT NULL, 
	pixels BLOB NOT NULL, 
	PRIMARY KEY (images, position)
);
CREATE TABLE changes (
	kind VARCHAR(16) NOT NULL, 
	name VARCHAR(64) NOT NULL, 
	number BIGINT NOT NULL, 
	PRIMARY KEY (kind, name)
);
INSERT INTO "changes" VALUES('tenant','default',1);
INSERT INTO "changes" VALUES('tenant','dark',2);
CREATE TABLE feedback (
	tenant VARCHAR(64) NOT NULL, 
	nonce VARCHAR(32) NOT NULL, 
	issued_at DOUBLE NOT NULL, 
	scale VARCHAR(16) NOT NULL, 
	promise VARCHAR(16) NOT NULL, 
	predicted INTEGER NOT NULL, 
	score DOUBLE NOT NULL, 
	confidence DOUBLE NOT NULL, 
	accepted BOOLEAN NOT NULL, 
	audit BOOLEAN NOT NULL, 
	image BIGINT NOT NULL, 
	series BIGINT NOT NULL, 
	accepted_so_far INTEGER NOT NULL, 
	rejected_so_far INTEGER NOT NULL, 
	label TEXT, 
	wrong BOOLEAN NOT NULL, 
	used BOOLEAN NOT NULL, 
	PRIMARY KEY (tenant, nonce)
);
CREATE TABLE keys (
	id VARCHAR(32) NOT NULL, 
	tenant VARCHAR(64) NOT NULL, 
	scope VARCHAR(16) NOT NULL, 
	digest VARCHAR(64) NOT NULL, 
	created_at DATETIME NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE rate_limits (
	tenant VARCHAR(64) NOT NULL, 
	images_per_second DOUBLE NOT NULL, 
	PRIMARY KEY (tenant)
);
CREATE TABLE recalibration_tries (
	tenant VARCHAR(64) NOT NULL, 
	scale VARCHAR(16) NOT NULL, 
	question VARCHAR(16) NOT NULL, 
	number INTEGER NOT NULL, 
	PRIMARY KEY (tenant, scale, question)
);
CREATE TABLE recalibrations (
	tenant VARCHAR(64) NOT NULL, 
	base VARCHAR(64) NOT NULL, 
	content BLOB NOT NULL, 
	PRIMARY KEY (tenant, base)
);
CREATE TABLE replicas (
	id VARCHAR(16) NOT NULL, 
	seen BIGINT NOT NULL, 
	seen_at DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE secrets (
	name VARCHAR(64) NOT NULL, 
	value BLOB NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "secrets" VALUES('prediction ids',X'B1457F10C9E190A75A6CB15889D3D441A33BA5D553FF8BB4BE95B7177278B151');
CREATE TABLE tenant_calibrations (
	tenant VARCHAR(64) NOT NULL, 
	base VARCHAR(64) NOT NULL, 
	images VARCHAR(64) NOT NULL, 
	created_at DATETIME NOT NULL, 
	image_index BLOB NOT NULL, 
	PRIMARY KEY (tenant, base)
);
CREATE TABLE tenant_revisions (
	tenant VARCHAR(64) NOT NULL, 
	revision INTEGER NOT NULL, 
	created_at DATETIME NOT NULL, 
	"key" VARCHAR(64), 
	action VARCHAR(32) NOT NULL, 
	policy JSON, 
	PRIMARY KEY (tenant, revision)
);
INSERT INTO "tenant_revisions" VALUES('default',1,'2026-12-26 10:51:28.981533',NULL,'create','{"alpha": 0.5, "weights": {}, "negate": [], "max_risk": 0.3, "coverage": null, "threshold": null, "traffic": {"corrupted": 0.3, "unknown": 0.1}, "accept_labels": null, "score": "knn", "allow_estimate": true, "audit_rate": 0.01, "on_drift": "flag", "trust": false}');
INSERT INTO "tenant_revisions" VALUES('dark',1,'2026-12-26 10:51:29.178706',NULL,'create','{"alpha": 0.5, "weights": {}, "negate": [], "max_risk": null, "coverage": 0.6, "threshold": null, "traffic": {"corrupted": 0.3, "unknown": 0.1}, "accept_labels": null, "score": "knn", "allow_estimate": true, "audit_rate": 0.0, "on_drift": "flag", "trust": false}');
CREATE TABLE trust_references (
	images VARCHAR(64) NOT NULL, 
	mix VARCHAR(64) NOT NULL, 
	content BLOB NOT NULL, 
	PRIMARY KEY (images, mix)
);
CREATE INDEX feedback_by_promise ON feedback (tenant, promise, audit, issued_at);
CREATE INDEX activity_by_age ON activity (step, start);
CREATE INDEX keys_by_tenant ON keys (tenant);
CREATE INDEX changes_by_number ON changes (number);
COMMIT;
