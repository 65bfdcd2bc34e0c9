"""The `improve` job: from reviewed pictures to a staged version, certified for each tenant."""

import os
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from trustlora.cores import usable_cores
from trustlora.errors import Conflict, InvalidInput, TrustLoraError, some
from trustlora.jobs.certify import Certifier
from trustlora.jobs.messages import Order, Picture, Report
from trustlora.jobs.runner import Run, Stopped
from trustlora.jobs.store import Job, JobStore
from trustlora.registry.loader import needing_room
from trustlora.registry.runtime import ModelRuntime
from trustlora.review.export import labelled_pictures
from trustlora.review.queue import ReviewQueue
from trustlora.review.roles import assign_roles
from trustlora.settings import Settings
from trustlora.tenants.impact import WriteContext
from trustlora.tenants.manager import TenantManager
from trustlora.tenants.models import ModelManager
from trustlora.tenants.tenant import Tenant

_TRAINING_SHARE = 0.7
"""Of a job's progress. Certifying is the rest."""
_MOST_PICTURES = {True: 1500, False: 10_000}
"""For a quick improve, and for a full one."""
_FEWEST_A_CLASS = 10
_MOST_MIXES = 3


class ImproveJobs:
    """Checks and queues the requests to improve or certify, and does each job's work."""

    def __init__(
        self,
        store: JobStore,
        tenants: TenantManager,
        models: ModelManager,
        queue: ReviewQueue,
        certifier: Certifier,
        settings: Settings,
    ) -> None:
        self._store = store
        self._tenants = tenants
        self._registry = tenants.registry
        self._models = models
        self._queue = queue
        self._certifier = certifier
        self._settings = settings

    def submit(self, job: Job) -> Job:
        """Queues a job, unless it can be seen at once to fail."""
        self._registry.catalog.version(job.model, job.version)
        for name in job.tenants or ():
            if (model := self._tenants.get(name).plan.policy.model) != job.model:
                raise InvalidInput(f"The tenant {name} uses the model {model}, not {job.model}.")
        self._queue.catch_up()
        names = [tenant.name for tenant in self._users(job.model, job.tenants)]
        if not any(self._queue.page(name, "labelled", 1, None)[0] for name in names):
            raise Conflict(
                f"No kept picture of {some(names) or job.model} has a label. Set keep_images to "
                "`review` in a tenant's policy, and label its queue."
            )
        self._store.add(job)
        return job

    def work(self, run: Run) -> None:
        job = run.job
        run.report(0, "Dividing the pictures")
        live = self._registry.runtime(job.model)
        self._queue.catch_up()
        assign_roles(self._queue.store.database, live.preprocessing.view_size)
        number = job.version or self._train(run, live)
        start = _TRAINING_SHARE if job.kind == "improve" else 0
        chosen = self._users(job.model, job.tenants if job.kind == "certify" else None)
        users, outcomes = [t for t in chosen if self._queue.store.totals(t.name).pictures], []
        for place, tenant in enumerate(users):

            def report(share: float, place: int = place, name: str = tenant.name) -> None:
                run.report(start + (1 - start) * (place + share) / len(users), f"Testing on {name}")

            outcomes.append(asdict(self._certifier.certify(tenant, number, job.key, report)))
            run.save(certificates=outcomes)

    def _users(self, model: str, names: list[str] | None) -> list[Tenant]:
        own = (tenant for tenant in self._tenants.all() if tenant.plan.policy.model == model)
        return [tenant for tenant in own if names is None or tenant.name in names]

    def _train(self, run: Run, parent: ModelRuntime) -> int:
        """Makes the new version, and returns its number."""
        job, manifest = run.job, parent.model.manifest
        can_be_full = manifest.training_sample is not None and manifest.head_kind == "linear"
        if job.quick is False and not can_be_full:
            lack = (
                "keeps no training images"
                if manifest.head_kind == "linear"
                else "has a special head"
            )
            raise Conflict(
                f"The {parent.version} {lack}, so only a quick improve can be made of it. To train "
                "it fully, export the pictures and run `trustlora fit`."
            )
        quick = bool(job.quick) or not can_be_full
        with needing_room(), tempfile.TemporaryDirectory(prefix="trustlora-job-") as name:
            folder = Path(name)
            self._registry.files.extract(parent.version.files or {}, folder / "parent")
            order = Order(
                parent=folder / "parent",
                pictures=self._write_pictures(run, folder, _MOST_PICTURES[quick]),
                mixes=self._mixes(parent),
                quick=quick,
                device=self._settings.device,
                out=folder / "version.zip",
            )
            notes = _run_worker(order, run)
            run.report(_TRAINING_SHARE, "Storing the version")
            run.save(quick=quick, notes=notes)
            cause = (
                f"A {'quick' if quick else 'full'} improve made it from version "
                f"{parent.version.number} and {len(order.pictures):,} reviewed pictures."
            )
            with order.out.open("rb") as file:
                made = self._models.upload(job.model, file, WriteContext(job.key), improved=cause)
        run.save(version=made.version.number)
        return made.version.number

    def _write_pictures(self, run: Run, folder: Path, most: int) -> list[Picture]:
        """Writes the latest training pictures of each class, with one frame of each."""
        store, names = (
            self._queue.store,
            (t.name for t in self._users(run.job.model, run.job.tenants)),
        )
        rows = labelled_pictures(store, names, ["train"])
        rows = list({(row.picture, row.label): row for row in reversed(rows)}.values())[::-1]
        room = max(most // max(len({row.label for row in rows}), 1), _FEWEST_A_CLASS)
        pictures, counts = [], Counter[str | None]()
        for row in rows:
            run.report(0, "Gathering the pictures")
            if counts[row.label] < room and (content := store.content(row.tenant, row.nonce)):
                counts[row.label] += 1
                (path := folder / row.nonce).write_bytes(content)
                pictures.append(
                    Picture(path=path, label=row.label, image=row.image, picture=row.picture)
                )
        return pictures

    def _mixes(self, parent: ModelRuntime) -> list[dict[str, float]]:
        """The default mix, and the most used others of the model's own adapters."""
        own, first = parent.model.adapters, next(iter(parent.model.tables.values()))
        plans = [
            tenant.plan
            for tenant in self._tenants.all()
            if tenant.runtime is parent and tenant.plan.is_made_of(own)
        ]
        chosen = {plan.mix.id: plan.coefficients for plan in plans}
        uses = Counter(plan.mix.id for plan in plans if plan.mix.id != first.mix)
        return [first.coefficients, *(chosen[mix] for mix, _ in uses.most_common(_MOST_MIXES - 1))]


def _run_worker(order: Order, run: Run) -> list[str]:
    """Runs the training process to its end, and returns its notes."""
    # Half of the cores, since torch's threads spin while they wait, and would starve serving's.
    threads = {"OMP_NUM_THREADS": str(max(usable_cores() // 2, 1))}
    command, notes = [sys.executable, "-P", "-m", "trustlora.jobs.worker"], list[str]()
    # In a session of its own, Ctrl+C reaches only the service, which then queues the job again.
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=threads | os.environ,
        start_new_session=True,
    ) as process:
        assert process.stdin
        assert process.stdout

        def kill_once_stopped() -> None:
            while process.poll() is None and not run.stopping.wait(0.1):
                pass
            process.kill()

        threading.Thread(target=kill_once_stopped, daemon=True).start()
        try:
            run.report(0, "Loading the model")
            process.stdin.write(order.model_dump_json().encode() + b"\n")
            process.stdin.flush()
            for report in map(Report.model_validate_json, process.stdout):
                if report.error:
                    raise TrustLoraError(report.error)
                notes += filter(None, [report.note])
                if report.step:
                    run.report(_TRAINING_SHARE * (report.progress or 0), report.step)
        except BaseException:
            process.kill()
            raise
        code = process.wait()
    if run.stopping.is_set():
        raise Stopped
    if code:
        cause = "It may have run out of memory" if code < 0 else "The log has its error"
        raise TrustLoraError(f"The training process ended with the code {code}. {cause}.")
    return notes
