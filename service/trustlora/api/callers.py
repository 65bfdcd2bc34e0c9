"""Who is calling, and what each kind of key may do. A route that is not listed is the admin's."""

from dataclasses import dataclass
from typing import Literal

from starlette.routing import compile_path

from trustlora.errors import Forbidden

Role = Literal["admin", "tenant", "predict", "review", "metrics"]

DOCS_ASSETS = "/docs/assets"
_OPEN_PATHS = {
    *("/", "/healthz", "/readyz", "/docs", "/openapi.json", "/dashboard"),
    *("/v2/health/live", "/v2/health/ready"),
}
_OPEN_FOLDERS = (f"{DOCS_ASSETS}/", "/dashboard/")

# {own} must be the key's tenant.
_PREDICTING = (
    "POST /v1/predict",
    "POST /v2/models/{own}/infer",
    "POST /v2/models/{own}/versions/{version}/infer",
    "GET /v1/model",
    "GET /v1/whoami",
    "GET /v2",
    "GET /v2/models/{own}",
    "GET /v2/models/{own}/ready",
    "GET /v2/models/{own}/versions/{version}",
    "GET /v2/models/{own}/versions/{version}/ready",
)
_REVIEWING = (
    "GET /v1/whoami",
    "POST /v1/feedback",
    "GET /v1/tenants/{own}/review",
    *(f"GET /v1/tenants/{{own}}/review/{part}" for part in ("groups", "summary")),
    *(f"POST /v1/tenants/{{own}}/review/{verb}" for verb in ("claim", "skip", "reopen")),
    # An id names its tenant, which the route checks.
    "GET /v1/review/{id}/image",
)
_MANAGING = (
    "GET /v1/feedback",
    "DELETE /v1/review/{id}",
    "DELETE /v1/tenants/{own}/review",
    "GET,PUT,PATCH /v1/tenants/{own}",
    "PUT,DELETE /v1/tenants/{own}/negate/{adapter}",
    "DELETE /v1/tenants/{own}/calibration",
    "DELETE /v1/tenants/{own}/alarm",
    *(f"GET /v1/tenants/{{own}}/{part}" for part in ("history", "stats", "limits", "export")),
    *(f"POST /v1/tenants/{{own}}/{verb}" for verb in ("preview", "explain", "tune", "recalibrate")),
    # Their replies leave the other tenants out.
    *("GET /v1/tenants", "GET /v1/stats", "GET /v1/adapters", "GET /v1/adapters/{adapter}"),
)
_ROUTES = {
    role: [(rule.split()[0].split(","), compile_path(rule.split()[1])[0]) for rule in rules]
    for role, rules in (
        ("predict", _PREDICTING),
        ("review", _REVIEWING),
        ("tenant", _PREDICTING + _REVIEWING + _MANAGING),
        ("metrics", ("GET /metrics",)),
    )
}
_BEYOND_ROLE = {
    "predict": "This key only predicts. Use the tenant's full key, or the admin key.",
    "review": "This key only reviews. Use the tenant's full key, or the admin key.",
    "tenant": "This is a tenant's key, and the route needs the admin key.",
    "metrics": "The metrics key only reads /metrics.",
}


def is_open(path: str) -> bool:
    return path in _OPEN_PATHS or path.startswith(_OPEN_FOLDERS)


@dataclass(frozen=True)
class Caller:
    """Who is calling, as their key says."""

    role: Role
    tenant: str | None = None
    """The only one that it may act for."""
    key_id: str | None = None
    """As the history and the log name it. None where no key was needed."""

    def check(self, method: str, path: str, x_tenant: str | None) -> None:
        """Raises if this caller may not use a route. It never tells whether a tenant exists."""
        if self.role == "admin":
            return
        for methods, pattern in _ROUTES[self.role]:
            if method in methods and (match := pattern.match(path)):
                if self.tenant and {match.groupdict().get("own"), x_tenant} - {None, self.tenant}:
                    raise Forbidden(f"This key acts for the tenant {self.tenant} alone.")
                return
        raise Forbidden(_BEYOND_ROLE[self.role])
