"""A tenant that keeps its pictures, and the people who label them."""

import io
import zipfile

from tests.support import pictures
from tests.support.running import eventually
from tests.support.traffic import Stream

NEW = "yellow"


class Shop(Stream):
    """Its traffic has a share of a new class, and it remembers each answer's truth and file."""

    def __init__(self, client, tenant="default", seed=11, new=0.25, **policy):
        super().__init__(client, tenant, seed)
        self.path, self.new, self.truths, self.files = f"/v1/tenants/{tenant}", new, {}, []
        client.policy(tenant, **{"keep_images": "review", "audit_rate": 0.5} | policy)

    def picture(self, unknown, confusing=0):
        if self._random.random() < self.new:
            file, truth = pictures.encode(pictures.novel(self._random)), NEW
        else:
            file, truth = super().picture(unknown, confusing)
        self.files.append(file)
        return file, truth

    def send(self, count, unknown=0.03, confusing=0, **query):
        results = super().send(count, unknown, confusing, **query)
        self.truths |= {result["id"]: result["truth"] for result in results}
        return [r | {"file": f} for r, f in zip(results, self.files[-count:], strict=True)]

    def get(self, part="", **query):
        reply = self._client.get(f"{self.path}/review{part}", params=query)
        return reply.raise_for_status().json()

    def queue(self, status="open"):
        return self.get(status=status, limit=1000)["items"]

    def give(self, labels):
        items = [{"id": id, "label": None, "new_class": label} for id, label in labels.items()]
        reply = self._client.post("/v1/feedback", json={"items": items}).raise_for_status().json()
        assert reply["recorded"] == len(items)

    def label_queue(self):
        self.give({item["id"]: self.truths[item["id"]] for item in self.queue()})

    def export(self):
        reply = self._client.get(f"{self.path}/export").raise_for_status()
        return zipfile.ZipFile(io.BytesIO(reply.content))


def start_job(client, kind="improve", model="default", **body):
    reply = client.post(f"/v1/models/{model}/{kind}", json=body)
    assert reply.status_code == 202, reply.text
    return f"/v1/jobs/{reply.json()['job']}"


def ended(client, path):
    eventually(lambda: client.get(path).json()["state"] in ("done", "failed"))
    return client.get(path).json()


def run_job(client, kind="improve", **body):
    job = ended(client, start_job(client, kind, **body))
    assert job["state"] == "done", job["error"]
    return job
