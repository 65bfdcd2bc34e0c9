"""A gate at which the decoding of chosen files waits."""

import threading
from unittest import mock

from trustlora.inference.decoder import DecoderPool


class DecodingGate:
    """A context that notes each file whose decoding begins, and holds the given ones until open."""

    def __init__(self, *held):
        self.begun, self.most_at_once = [], 0
        opened, running, lock, decode = threading.Event(), [], threading.Lock(), DecoderPool._decode

        def gated(pool, request, file, image):
            with lock:
                self.begun.append(file)
                running.append(file)
                self.most_at_once = max(self.most_at_once, len(running))
            try:
                if file in held:
                    opened.wait(120)
                return decode(pool, request, file, image)
            finally:
                with lock:
                    running.remove(file)

        self.open, self._patch = opened.set, mock.patch.object(DecoderPool, "_decode", gated)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *_):
        self.open()
        self._patch.stop()
