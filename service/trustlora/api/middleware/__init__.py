"""ASGI middleware, which every request passes, from a front end or not."""
