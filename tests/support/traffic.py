"""Streams of new pictures with their true labels, sent to a service."""

import numpy as np

from tests.support import pictures


class Stream:
    def __init__(self, client, tenant="default", seed=0):
        self._client, self._tenant, self._random = client, tenant, np.random.default_rng(seed)
        self.drift = self.reply = None

    def picture(self, unknown, confusing=0):
        """A confusing one looks like the next class, which no score can tell."""
        if self._random.random() < unknown:
            return pictures.encode(pictures.unknown(self._random)), None
        labels, number = list(pictures.COLOURS), self._random.integers(3)
        look = labels[(number + (self._random.random() < confusing)) % 3]
        return pictures.encode(pictures.known(look, self._random)), labels[number]

    def send(self, count, unknown=0.1, confusing=0, **query):
        """The results, each with its `truth`."""
        results = []
        for start in range(0, count, 50):
            drawn = [self.picture(unknown, confusing) for _ in range(min(50, count - start))]
            reply = self._client.predict(
                *(image for image, _ in drawn), tenant=self._tenant, **query
            )
            self.drift, self.reply = reply["drift"], reply
            results += [r | {"truth": t} for r, (_, t) in zip(reply["results"], drawn, strict=True)]
        return results

    def label(self, results):
        items = [{"id": result["id"], "label": result["truth"]} for result in results]
        reply = self._client.post("/v1/feedback", json={"items": items}).raise_for_status().json()
        assert reply["recorded"] == len(items)
        return reply["audits"][self._tenant]

    def claim(self, **query):
        """What the reply to one more ordinary picture says: its calibration and its warning."""
        self.send(1, unknown=0, **query)
        return self.reply["calibration"], self.reply["warning"]

    def counted(self):
        totals = self.stats()["totals"]
        return totals["accepted"] + totals["rejected"]

    def stats(self, **query):
        path = f"/v1/tenants/{self._tenant}/stats"
        return self._client.get(path, params=query).raise_for_status().json()


def accepted_error(results):
    return np.mean([r["label"] != r["truth"] for r in results if r["decision"] == "accept"])
