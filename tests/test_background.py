from tests.support.running import eventually
from trustlora import background
from trustlora.errors import Unavailable


def test_the_loop_outlives_an_outage_and_a_defect_and_logs_only_the_defect(monkeypatch, caplog):
    monkeypatch.setattr(background, "_SECONDS_AFTER_DEFECT", 0)
    errors, steps = [Unavailable("Down."), KeyError("defect")], []

    def step():
        if errors:
            raise errors.pop(0)
        steps.append(None)

    with background.BackgroundLoop("trial", step, 0.001):
        eventually(lambda: steps)
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]
