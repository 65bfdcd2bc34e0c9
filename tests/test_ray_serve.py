"""What is Ray's alone. The API's own tests run on it too, where they are marked `on_ray`."""

import pytest

from tests.support.pictures import samples
from tests.support.running import eventually
from tests.support.traffic import Stream
from trustlora.errors import InvalidInput
from trustlora.ray_serve import app, replica_settings

pytestmark = pytest.mark.xdist_group("ray")


def test_two_replicas_share_the_traffic_and_the_dashboard_shows_it_all(ray_cluster):
    with ray_cluster.serving() as client:
        eventually(lambda: client.get("/v1/stats").json()["replicas"] == 2)
        for image in samples(60):
            client.predict(image)
        series = client.series()
        assert 0 < sum(v for k, v in series.items() if k[0] == "trustlora_predictions_total") < 60
        eventually(lambda: Stream(client).counted() == 60)
        assert len(client.get("/v1/model").headers.get_list("X-Request-ID")) == 1


def test_settings_that_replicas_cannot_work_with_are_refused():
    with pytest.raises(InvalidInput, match="no setting named modle"):
        app({"modle": "parts"})
    with pytest.raises(InvalidInput, match="TRUSTLORA_ADMIN_KEY"):
        replica_settings({})
    with pytest.raises(InvalidInput, match="TLS"):
        replica_settings({"admin_key": "key", "ssl_certfile": "cert.pem"})
    with pytest.raises(InvalidInput, match="grpc_port"):
        replica_settings({"admin_key": "key", "grpc_port": 8001})
    with pytest.raises(InvalidInput, match="PostgreSQL"):
        replica_settings({"admin_key": "key"})
