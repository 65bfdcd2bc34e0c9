"""Random edits, swaps, rollbacks, labels and restarts, against a plain model of the evidence."""

import itertools
import sqlite3
from contextlib import ExitStack, closing
from datetime import UTC, datetime

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.support.running import serving
from tests.support.traffic import Stream

TENANT = "/v1/tenants/default"
EDITS = [
    *({"alpha": alpha} for alpha in (0.25, 0.5, 0.6, 1)),
    *({"max_risk": risk} for risk in (0.099, 0.1, 0.15)),
    {"traffic": {"unknown": 0.12}},
    {"on_drift": "reject", "on_broken": "reject"},
]
WRITES = [
    *(("PATCH", TENANT, {"json": edit}) for edit in EDITS),
    *((method, f"{TENANT}/negate/covariate", {}) for method in ("PUT", "DELETE")),
    *[("POST", "/v1/adapters/semantic/rollback", {})] * 2,
    ("POST", f"{TENANT}/tune?apply=true", {}),
    ("DELETE", f"{TENANT}/calibration", {}),
]


def test_no_reply_is_certified_against_the_evidence_and_dry_runs_tell_the_truth(
    model_folder, uploads, tmp_path
):
    numbers, seen = itertools.count(), set()

    class Changes(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.folder, self.running = tmp_path / str(next(numbers)), ExitStack()
            self.restart()
            self.client.policy(audit_rate=1)
            self.stream = Stream(self)
            self.against_tables = self.against_recalibration = self.has_had_trouble = False

        def __getattr__(self, name):
            if name in ("predict", "post", "get"):  # For the stream, across restarts.
                return getattr(self.client, name)
            raise AttributeError(name)

        def teardown(self):
            self.running.close()

        def rows(self):
            with closing(sqlite3.connect(self.folder / "trustlora.db")) as database:
                passing = '"activity"', '"recalibration_tries"'
                return [line for line in database.iterdump() if not any(t in line for t in passing)]

        def write(self, method, path, content):
            before = self.rows(), self.get(TENANT).json()
            dry = f"{path}{'&' if '?' in path else '?'}dry_run=true"
            tried = self.client.request(method, dry, **content)
            assert (self.rows(), self.get(TENANT).json()) == before
            made = self.client.request(method, path, **content)
            assert made.status_code == tried.status_code < 500
            if made.is_success:
                assert made.json()["impact"] == tried.json()["impact"]
                now = self.get(TENANT).json()
                for own in made.json()["impact"]:
                    assert own["after"]["calibration"] == now["calibration"]
                    assert own["after"]["warning"] == now["warning"]
            return made.is_success

        def note_trouble(self):
            """Trouble under a mix with no table need not outlast that mix."""
            tenant, self.has_had_trouble = self.get(TENANT).json(), True
            if tenant["calibration"] != "none" and tenant["warning"]:
                self.against_tables = True
                self.against_recalibration |= tenant["calibrated_on"] == "feedback"

        @rule()
        def restart(self):
            self.running.close()
            self.client = self.running.enter_context(serving(model_folder, self.folder))

        @rule(first=st.sampled_from(WRITES), second=st.sampled_from(WRITES))
        def edit(self, first, second):
            self.write(*first)
            self.write(*second)

        @rule(number=st.integers(0, 1))
        def swap(self, number):
            self.write("PUT", "/v1/adapters/semantic", {"files": uploads[number]})

        @rule()
        def shift(self):
            self.stream.send(200, unknown=1)
            self.note_trouble()

        @rule()
        def mislabel(self):
            self.stream.label(self.stream.send(80, unknown=0, confusing=0.8))
            self.note_trouble()

        @rule()
        def recalibrate(self):
            since = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            self.stream.label(self.stream.send(400, unknown=0.5))
            self.note_trouble()
            if self.write("POST", f"{TENANT}/recalibrate?since={since}", {}):
                self.against_recalibration = False
                seen.add("recalibrated")

        @rule()
        def end_alarm(self):
            if self.get(TENANT).json()["warning"] and self.write("DELETE", f"{TENANT}/alarm", {}):
                self.against_tables = self.against_recalibration = self.has_had_trouble = False

        @invariant()
        def claims_are_honest(self):
            for query in ({}, {"alpha": 0.75}):
                reply = self.client.post("/v1/predict", params=query, content=self.picture())
                if not reply.is_success:  # That α may not certify.
                    continue
                claim = reply.json()
                is_on_labels = claim["calibrated_on"] == "feedback"
                if self.against_recalibration if is_on_labels else self.against_tables:
                    assert claim["calibration"] != "certified"
                    assert claim["warning"]
                    seen.update([claim["warning"], claim["drift"] and "drift"])
                elif not self.has_had_trouble:
                    assert claim["warning"] is None
                    seen.add(claim["calibration"])

        def picture(self):
            return self.stream.picture(unknown=0)[0]

    quick = settings(
        max_examples=8, stateful_step_count=14, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(Changes, settings=quick)
    assert seen >= {"certified", "drift", "broken", "recalibrated"}
