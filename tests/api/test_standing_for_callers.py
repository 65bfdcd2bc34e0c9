"""The standing and its warning, as Triton's client and our own see them."""

import numpy as np
import pytest
import tritonclient.http as triton

from tests.support import pictures
from tests.support.traffic import Stream
from tests.test_client import connect  # noqa: F401
from trustlora.client import ServiceError
from trustlora.client.replies import Impact

(IMAGE,) = pictures.samples(1)


def drift(client):
    Stream(client).send(250, unknown=0.9)


def broken(client):
    stream = Stream(client)
    assert stream.label(stream.send(60, unknown=0, confusing=0.6))["verdict"] == "broken"


def repeats(client):
    for _ in range(4):
        client.predict(*[IMAGE] * 50)


WARNINGS = pytest.mark.parametrize(
    ("cause", "calibration"), [(drift, "estimated"), (broken, "estimated"), (repeats, "certified")]
)


@WARNINGS
def test_v2_gives_the_standing_the_warning_and_the_reason(client, cause, calibration):
    client.policy(audit_rate=1, on_drift="reject", on_broken="reject")
    tensor = triton.InferInput("image", [1], "BYTES").set_data_from_numpy(np.array([IMAGE], object))
    address, warning = client.base_url.netloc.decode(), cause.__name__
    with triton.InferenceServerClient(address, network_timeout=120) as standard:

        def claim():
            got = standard.infer("default", [tensor])
            facts = got.get_response()["parameters"]
            # The protocol's parameters are strings, numbers and booleans, and never null.
            assert None not in facts.values()
            assert facts["calibrated_on"] == "model"
            return (
                facts["calibration"],
                facts.get("warning", ""),
                got.as_numpy("reason")[0].decode(),
            )

        assert claim() == ("certified", "", "")
        cause(client)
        assert claim() == (calibration, warning, "" if cause is repeats else warning)
        client.delete("/v1/tenants/default/alarm").raise_for_status()
        assert claim() == ("certified", "repeats" if cause is repeats else "", "")


@pytest.mark.one_path
@WARNINGS
def test_the_client_gives_the_warning_and_ends_it(client, connect, cause, calibration):  # noqa: F811
    client.policy(audit_rate=1)
    with connect(client) as own:
        cause(client)
        for reply in (own.predict(IMAGE), own.policy(), own.update_policy(max_risk=0.099)):
            assert (reply.calibration, reply.warning) == (calibration, cause.__name__)
        (impact,) = own.end_alarm().impact
        left = "repeats" if cause is repeats else None  # That is no alarm, so it cannot be ended.
        assert (impact.before.warning, impact.after.warning) == (cause.__name__, left)
        reply = own.predict(IMAGE)
        assert (reply.calibration, reply.warning) == ("certified", left)
        assert reply.calibrated_on == "model"


@pytest.mark.one_path
def test_the_client_tries_a_change_and_waits_for_its_certificate(client, connect):  # noqa: F811
    with connect(client) as own:
        before = own.policy()
        tried = own.update_policy(alpha=1, dry_run=True)
        (impact,) = tried.impact
        assert isinstance(impact, Impact)
        assert (impact.tenant, impact.after.calibration) == ("default", "certified")
        assert impact.before.expected_coverage == before.expected_coverage
        assert impact.after.expected_coverage == tried.expected_coverage

        with pytest.raises(ServiceError, match="no table") as refused:
            own.update_policy(alpha=0.6, wait="certified")
        assert (refused.value.status, refused.value.code) == (409, "not_certified")
        assert [own.after.calibration for own in refused.value.impact] == ["estimated"]
        assert own.policy() == before

        assert own.update_policy(alpha=1, wait="certified").impact == tried.impact
        assert own.predict(IMAGE).alpha == 1


@pytest.mark.one_path
def test_the_client_says_when_labels_set_the_threshold(client, connect):  # noqa: F811
    client.policy(audit_rate=1)
    stream = Stream(client)
    stream.label(stream.send(200))
    client.post("/v1/tenants/default/recalibrate").raise_for_status()
    with connect(client) as own:
        assert own.predict(IMAGE).calibrated_on == "feedback"
