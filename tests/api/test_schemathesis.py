"""Requests generated from the OpenAPI document, both valid and not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.running import ADMIN_KEY, bearer, serving

pytestmark = pytest.mark.xdist_group("schemathesis")
CHECKS = [
    *(not_a_server_error, status_code_conformance),
    *(content_type_conformance, response_schema_conformance),
]


@pytest.fixture(scope="module")
def document(model_folder, tmp_path_factory):
    with serving(model_folder, tmp_path_factory.mktemp("state"), admin_key=ADMIN_KEY) as client:
        loaded = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
        loaded.config.update(base_url=str(client.base_url), request_timeout=120)
        yield loaded


operations = schemathesis.pytest.from_fixture("document")


@operations.parametrize()
@settings(max_examples=25, suppress_health_check=list(HealthCheck))
def test_no_request_is_a_defect_and_every_reply_is_as_documented(case):
    # A deadline that has passed is the caller's own doing, though its status is 504.
    for name in [name for name in case.headers or () if name.lower() == "x-timeout"]:
        del case.headers[name]
    case.call_and_validate(headers=bearer(ADMIN_KEY), checks=CHECKS)
