"""Front ends: processes that take HTTP's work off the one that feeds the device.

They share the listening socket, and hold no state. Each request is handed to the service's own ASGI
application, so keys, limits, logs and errors are the same code with them as without. Only when that
application asks for the body is it read, and a prediction's is parsed in the front end too.
"""
