"""A program that was written for a release works on this one.

The files in interface/ are a release's. Record them anew only while these tests pass.
"""

import copy
import json
from pathlib import Path

import pytest

from tests.support import interface
from tests.support.pictures import samples


def recorded(name):
    return json.loads((Path(__file__).with_name("interface") / f"{name}.json").read_text())


def test_the_routes_take_and_give_what_they_did(client):
    # The header still defaults to `default`, but the document no longer fills that in.
    moved = "POST /v1/predict takes parameters.header x-tenant has another default"
    assert {*interface.breaks(recorded("openapi"), client.get("/openapi.json").json())} <= {moved}
    assert client.post("/v1/predict", content=samples(1)[0]).json()["tenant"] == "default"


def test_the_metrics_keep_their_names_types_and_labels(client):
    then, now = recorded("metrics"), interface.metrics(client)
    assert {name: now.get(name) for name in then} == then


def test_the_commands_keep_their_options_and_require_no_more():
    now = interface.commands()
    for name, then in recorded("commands").items():
        assert then.keys() <= now[name].keys()
        assert all(then.get(option) for option, required in now[name].items() if required)


def test_the_python_client_keeps_its_names():
    now = interface.client_names()
    for name, then in recorded("client").items():
        assert set(then) <= set(now[name])


def _fields(document, name):
    return document["components"]["schemas"][name]["properties"]


def _predict(document):
    return document["paths"]["/v1/predict"]["post"]


def _new_parameter(**more):
    return {"name": "x", "in": "query", "schema": {"type": "string"}, **more}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d["paths"].pop("/v1/stats"), "GET /v1/stats is gone"),
        (lambda d: _fields(d, "Answer").pop("score"), "score is gone"),
        (lambda d: _fields(d, "Prediction")["mix"].update(type="integer"), "mix has another type"),
        (lambda d: _predict(d)["parameters"].pop(0), "alpha is gone"),
        (lambda d: _predict(d)["parameters"][1]["schema"].update(maximum=3), "narrower maximum"),
        (lambda d: _predict(d)["parameters"][1]["schema"].update(default=3), "another default"),
        (lambda d: _predict(d)["parameters"].append(_new_parameter(required=True)), "now required"),
        (lambda d: _predict(d)["requestBody"]["content"].popitem(), "is gone"),
        (lambda d: _predict(d)["parameters"].append(_new_parameter()), None),
        (lambda d: _predict(d)["parameters"][1]["schema"].update(minimum=0), None),
        (lambda d: _fields(d, "Answer").update(extra={"type": "string"}), None),
    ],
)
def test_the_comparison_tells_breaks_from_additions(change, words):
    then = recorded("openapi")
    change(now := copy.deepcopy(then))
    found = " ".join(interface.breaks(then, now))
    assert words in found if words else not found
