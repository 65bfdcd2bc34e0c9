"""Front ends: processes that do each request's own work, so that the service's does only batches.

They share the listening socket. A front end answers a prediction itself, and asks the service only
for what must be shared: admission, the device and monitoring. It relays every other request to the
service's own ASGI application. Either way keys, limits, logs and errors are the same code as
without front ends.

In a front end: `app`, `relay`, `predictions`, `remote_pipeline` and `batcher`. In the service:
`pool`, `remote_request` and `prediction_host`. Between them: `link`, `messages` and `arena`.
"""
