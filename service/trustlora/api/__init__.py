"""The HTTP API. It is transport only: routes, middleware, front ends and the dashboard's files."""
