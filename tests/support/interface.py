"""What programs rely on, and the ways in which a later version could break it."""

import inspect
import math

import typer
from prometheus_client.parser import text_string_to_metric_families

from tests.support.traffic import Stream
from trustlora import client as python_client
from trustlora.cli.main import app

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")


def metrics(client):
    """Each sample's type and label names, after traffic enough for every statistic."""
    client.policy("shop", audit_rate=1)
    stream = Stream(client, "shop")
    stream.send(30, trust=True)
    stream.label(stream.send(300))
    return {
        sample.name: [family.type, *sorted(sample.labels)]
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        if family.name.startswith("trustlora")
    }


def commands():
    """Each one's options and arguments, with whether they are required."""
    return {
        name: {option: own.required for own in command.params for option in own.opts}
        for name, command in typer.main.get_command(app).commands.items()
    }


def client_names():
    """The Python client's classes, with their fields or their methods' parameters."""

    def members(kind):
        if hasattr(kind, "model_fields"):
            return list(kind.model_fields)
        return [
            f"{name}({parameter})"
            for name, method in inspect.getmembers(kind, inspect.isfunction)
            if name == "__init__" or not name.startswith("_")
            for parameter in inspect.signature(method).parameters
        ]

    return {name: members(getattr(python_client, name)) for name in python_client.__all__}


def breaks(old, new):
    """Of two OpenAPI documents: how a program that was written for `old` could fail on `new`."""
    for path, operations in old["paths"].items():
        for method, then in operations.items():
            place = f"{method.upper()} {path}"
            if not (now := new["paths"].get(path, {}).get(method)):
                yield f"{place} is gone"
                continue
            parts = _parts(now)
            for part, schema in _parts(then).items():
                if part not in parts:
                    yield f"{place} {part} is gone"
                    continue
                schemas = _resolved(schema, old), _resolved(parts[part], new)
                yield from _compare(*schemas, f"{place} {part}", part.startswith("takes"))


def _parts(operation):
    parameters = {f"{own['in']} {own['name']}": own for own in operation.get("parameters", [])}
    parts = {
        "takes parameters": {
            "properties": {name: own["schema"] for name, own in parameters.items()},
            "required": [name for name, own in parameters.items() if own.get("required")],
        }
    }
    bodies = {"takes": operation.get("requestBody", {})}
    bodies |= {f"gives {status}": reply for status, reply in operation["responses"].items()}
    for name, body in bodies.items():
        parts |= {
            f"{name} {kind}": own.get("schema", {}) for kind, own in body.get("content", {}).items()
        }
    return parts


def _resolved(value, document):
    if isinstance(value, list):
        return [_resolved(item, document) for item in value]
    if not isinstance(value, dict):
        return value
    named = (
        document["components"]["schemas"][value["$ref"].split("/")[-1]] if "$ref" in value else {}
    )
    return {key: _resolved(own, document) for key, own in (named | value).items() if key != "$ref"}


def _compare(old, new, place, is_request):
    """A request may come to allow more, and a reply to allow less or to have more fields."""
    if is_request and old.get("default") != new.get("default"):
        yield f"{place} has another default"
    olds, news = old.get("anyOf", [old]), new.get("anyOf", [new])
    if olds != [old] or news != [new]:
        pairs = [[(then, now) for now in news] for then in olds]
        for choices in pairs if is_request else zip(*pairs, strict=True):
            yield from min((list(_compare(*pair, place, is_request)) for pair in choices), key=len)
        return
    if old.get("type") != new.get("type"):
        yield f"{place} has another type"
    if is_request:
        yield from (f"{place} has a narrower {key}" for key in _narrowed(old, new))
    fewer, more = (new, old) if is_request else (old, new)
    for name in set(fewer.get("required", [])) - set(more.get("required", [])):
        yield f"{place}.{name} is {'now' if is_request else 'no longer'} required"
    for name, then in old.get("properties", {}).items():
        if (now := new.get("properties", {}).get(name)) is None:
            yield f"{place}.{name} is gone"
        else:
            yield from _compare(then, now, f"{place}.{name}", is_request)
    for key in ("items", "additionalProperties"):
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            yield from _compare(old[key], new[key], f"{place}[]", is_request)


def _narrowed(old, new):
    yield from (k for k in _LOWER_BOUNDS if new.get(k, -math.inf) > old.get(k, -math.inf))
    yield from (k for k in _UPPER_BOUNDS if new.get(k, math.inf) < old.get(k, math.inf))
    if "enum" in new and not set(old.get("enum", [...])) <= set(new["enum"]):
        yield "enum"
    if new.get("pattern") not in (None, old.get("pattern")):
        yield "pattern"
