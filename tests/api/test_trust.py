import numpy as np
import pytest

from tests.support.pictures import samples
from tests.support.running import assert_refused, eventually, serving
from tests.support.traffic import Stream

pytestmark = pytest.mark.on_ray
IMAGES = samples(6)
MMD = "trustlora_trust_mmd", "default"


def trusts(client, *images, **options):
    return [result["trust"] for result in client.predict(*images, **options)["results"]]


def test_the_query_and_the_policy_add_trust_and_change_no_decision(client):
    plain, asked = client.predict(*IMAGES), client.predict(*IMAGES, trust=True)
    for without, result in zip(plain["results"], asked["results"], strict=True):
        assert without["trust"] is None
        assert (without["score"], without["decision"]) == (result["score"], result["decision"])
        assert set(result["trust"]) == {"score", "percentile", "steps"}
        assert 0 <= result["trust"]["percentile"] <= 1
    client.policy("careful", trust=True)
    assert trusts(client, *IMAGES, tenant="careful") == [r["trust"] for r in asked["results"]]
    assert trusts(client, *IMAGES, tenant="careful", alpha=1) != trusts(client, *IMAGES, trust=True)
    mixed = client.predict(b"not an image", IMAGES[0], trust=True)["results"]
    assert "error" in mixed[0]
    assert mixed[1]["trust"]["score"] == pytest.approx(asked["results"][0]["trust"]["score"])


@pytest.mark.one_replica
def test_percentiles_are_about_flat_and_the_mmd_rises_with_unknowns(client):
    stream = Stream(client)
    stream.send(19, trust=True)
    assert MMD not in client.series()
    places = [result["trust"]["percentile"] for result in stream.send(200, trust=True)]
    assert np.quantile(places, [0.25, 0.5, 0.75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.15)
    usual = client.series()[MMD]
    stream.send(200, unknown=1, trust=True)
    assert client.series()[MMD] > usual + 0.15


def test_a_new_mix_gets_its_own_reference_in_the_background_and_keeps_it(
    model_with_images, tmp_path
):
    def percentile(client, **options):
        return trusts(client, IMAGES[0], trust=True, **options)[0]["percentile"]

    with serving(model_with_images, tmp_path) as client:
        assert percentile(client, alpha=1) is None
        client.policy(alpha=1)
        eventually(lambda: percentile(client) is not None)
        made = percentile(client)
    with serving(model_with_images, tmp_path) as client:
        assert percentile(client) == made


@pytest.mark.one_replica
def test_a_full_trust_queue_refuses_only_trust(client):
    with client.service.admission.trust_queue.hold("other", 128):
        refused = client.post("/v1/predict?trust=true", content=IMAGES[0])
        assert_refused(refused, 429, "--trust-queue-size")
        assert trusts(client, IMAGES[0]) == [None]
