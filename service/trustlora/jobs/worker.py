"""The training process of an `improve` job."""

import os
import sys
import threading
import time
from collections.abc import Callable

from rich.progress import Progress

from trustlora.errors import TrustLoraError
from trustlora.jobs.messages import Order, Report

_NICENESS = 10
_REPORT_SECONDS = 0.3


def main() -> None:
    # Libraries print too, so reports get a descriptor of their own.
    reports, lock = os.fdopen(os.dup(1), "w", encoding="utf-8"), threading.Lock()
    os.dup2(2, 1)

    def tell(report: Report) -> None:
        with lock:
            print(report.model_dump_json(), file=reports, flush=True)

    order = Order.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_end_with_the_service, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    try:
        _improve(order, tell)
    except (TrustLoraError, OSError) as error:
        tell(Report(error=str(error).replace(f"{order.parent}{os.sep}", "")))
        os._exit(1)
    os._exit(0)  # An orderly exit would wait for the thread that reads the input.


def _end_with_the_service() -> None:
    while os.read(0, 1024):
        pass
    os._exit(1)


def _improve(order: Order, tell: Callable[[Report], None]) -> None:
    from trustlora.datasets.entries import Entry
    from trustlora.model.archive import pack
    from trustlora.model.folder import load_model
    from trustlora.model.network import pick_device
    from trustlora.training.improve import Improver

    parent, progress = load_model(order.parent, pick_device(order.device)), Progress(disable=True)
    trained = 0 if order.quick else 2 + 2 * bool(parent.adapters)
    steps = 1 + 2 * len(order.mixes) + trained

    def report_progress() -> None:
        while True:
            time.sleep(_REPORT_SECONDS)
            if tasks := progress.tasks:
                done = len(tasks) - 1 + tasks[-1].percentage / 100
                tell(Report(progress=min(done / steps, 1), step=tasks[-1].description))

    threading.Thread(target=report_progress, daemon=True).start()
    entries = [Entry(own.path, own.label or "", str(own.picture)) for own in order.pictures]
    images, out = [own.image for own in order.pictures], order.out.with_suffix("")
    improver = Improver(parent, progress, lambda note: tell(Report(note=note)))
    improver.run(entries, images, order.mixes, out, quick=order.quick)
    with order.out.open("wb") as file:
        pack(out, file)


if __name__ == "__main__":
    main()
