import signal
import subprocess
import sys

from tests.support import pictures
from tests.support.running import run_cli, run_cli_process

DEMO = [sys.executable, "-m", "trustlora", "demo", "--port", "0"]


def test_the_shifting_tenants_alarm_and_clear_and_nothing_is_kept(
    model_folder, tmp_path, monkeypatch
):
    images = pictures.write_dataset(tmp_path / "images", 500, 1000, seed=4)
    (images / "data/red/broken.png").write_text("not an image")
    options = ["--model", model_folder, "--data", images / "data", "--unknown", images / "unknown"]
    monkeypatch.setenv("TRUSTLORA_DATABASE_URL", f"sqlite:///{tmp_path}/real.db")
    monkeypatch.setenv("TRUSTLORA_ADMIN_KEY", "k")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    done = run_cli_process("demo", "--port", 0, *options, "--interval", 0, "--rounds", 200)
    assert done.code == 0, done.err
    story = ["/dashboard", "badly corrupted", "loading-dock: the drift alarm is UP", "clean again"]
    places = [
        done.out.index(words) for words in [*story, "loading-dock: the drift alarm has cleared"]
    ]
    assert places == sorted(places)
    assert "catalogue: the drift" not in done.out
    assert [path.name for path in tmp_path.iterdir()] == ["images"]


def test_it_runs_on_the_starter_with_shipped_photos_until_it_is_interrupted(monkeypatch):
    monkeypatch.setenv("TRUSTLORA_BACKEND", "torch")  # The exports would take most of its time.
    with subprocess.Popen(
        DEMO, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert "/dashboard" in process.stdout.readline()
            assert "which the model lacks" in process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 0, process.stderr.read()
        finally:
            process.kill()


def test_another_model_needs_its_own_images(model_folder):
    finished = run_cli("demo", "--model", model_folder)
    assert (finished.code, "--data" in finished.err) == (1, True)
