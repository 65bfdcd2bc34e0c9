"""Requests generated from the OpenAPI document, both valid and not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.running import ADMIN_KEY, bearer, serving

pytestmark = pytest.mark.one_path

CHECKS = [
    *(not_a_server_error, status_code_conformance),
    *(content_type_conformance, response_schema_conformance),
]

schemathesis.serializer.alias("application/zip", "application/octet-stream")


def fuzz(operation, mode):
    # Made-up names would leave most requests at a 404.
    real = {"name": "semantic" if "/adapters/" in operation.path else "default"}
    real |= {"adapter": "semantic", "version": "1"}

    @settings(max_examples=10, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(mode), st.booleans())
    def send(case, keeps_names):
        if not keeps_names:
            case.path_parameters = {k: real.get(k, v) for k, v in case.path_parameters.items()}
        # A deadline that has passed is the caller's own doing, though its status is 504.
        for name in [name for name in case.headers or () if name.lower() == "x-timeout"]:
            del case.headers[name]
        reply = case.call_and_validate(headers=bearer(ADMIN_KEY), checks=CHECKS)
        statuses.append(reply.status_code)

    statuses = []
    send()
    return statuses


@pytest.mark.parametrize("mode", GenerationMode)
def test_no_request_is_a_defect_and_every_reply_is_as_documented(model_folder, tmp_path, mode):
    with serving(model_folder, tmp_path, admin_key=ADMIN_KEY) as client:
        document, statuses = schemathesis.openapi.from_dict(client.get("/openapi.json").json()), []
        document.config.update(base_url=str(client.base_url), request_timeout=120)
        for operation in (found.ok() for found in document.get_all_operations()):
            can_be_wrong = operation.path_parameters or operation.query or operation.body
            if can_be_wrong or mode is GenerationMode.POSITIVE:
                statuses += fuzz(operation, mode)
    assert len(statuses) > 200
    assert {200, 404, 422} <= set(statuses)
