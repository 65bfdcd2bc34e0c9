"""A service that may be restarted, or be two replicas, between one step of a test and the next."""

from contextlib import ExitStack, contextmanager

from tests.support.running import serving

KINDS = ("one process", "restarts", "two replicas")


class Site:
    """It stands in for a client. `move` goes on to a new process, or to the other replica."""

    def __init__(self, kind, start):
        self._kind, self._start, self.running = kind, start, ExitStack()
        self._clients = [self.running.enter_context(start()) for _ in range(1 + (kind == KINDS[2]))]

    def __getattr__(self, name):
        return getattr(self._clients[0], name)

    def move(self):
        self._clients.reverse()
        if self._kind == "restarts":
            self.running.close()
            self._clients = [self.running.enter_context(self._start())]

    def change(self, method, path, **content):
        """Makes a write that must succeed, and moves on."""
        reply = self.request(method, f"/v1/{path}", **content)
        assert reply.is_success, reply.text
        self.move()
        return reply.json()


@contextmanager
def open_site(request, kind, model, folder, **settings):
    if kind == KINDS[2]:
        settings["database_url"] = request.getfixturevalue("postgres").new_database()
    site = Site(kind, lambda: serving(model, folder, **settings))
    with site.running:
        yield site
