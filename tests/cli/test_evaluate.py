import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from tests.support import pictures
from tests.support.layouts import write
from tests.support.running import run_cli, serving
from trustlora.datasets.corruptions import CORRUPTIONS

QUICK = ("--resamples", 20)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return pictures.write_dataset(tmp_path_factory.mktemp("fresh"), 40, 30, seed=3)


@pytest.fixture
def evaluate(model_folder, fresh, tmp_path):
    def run(*more, data=fresh / "data", model=model_folder):
        files = ("--json", tmp_path / "out.json", "--html", tmp_path / "out.html")
        finished = run_cli("evaluate", model, "--data", data, *files, *QUICK, *more)
        assert finished.code == 0, finished.err
        return (
            finished,
            json.loads((tmp_path / "out.json").read_text()),
            Page(tmp_path / "out.html"),
        )

    return run


def test_every_slice_has_every_metric_and_the_report_stands_alone(evaluate, fresh):
    finished, found, page = evaluate("--unknown", fresh / "unknown")
    assert [result["alpha"] for result in found["results"]] == [0.5, 0, 0.25, 0.75, 1]
    for result in found["results"]:
        assert list(result["corruptions"]) == list(CORRUPTIONS)
        assert list(result["severities"]) == ["1", "2", "3"]
        assert list(result["classes"]) == list(pictures.COLOURS)
        assert len(result["overall"]) == len(result["classes"]["red"]) == 12
        assert all(e["low"] <= e["high"] for e in result["overall"].values())
    assert found["headline"].startswith("At 10% errors you can automate")
    assert finished.out.startswith(found["headline"])
    assert page.text.count(found["headline"]) == 2
    sources = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert sum(source.startswith("data:image/svg") for source in sources) == 3
    assert any(source.startswith("data:image/png") for source in sources)
    assert all(source.startswith("data:") for source in sources)


def test_risk_and_coverage_are_what_the_service_gives(evaluate, fresh, model_folder, tmp_path):
    options = ("--unknown", fresh / "unknown", "--traffic", "corrupted=0,unknown=0.2")
    _, found, _ = evaluate(*options, "--alpha", 0.75, "--accept-label", "red", "--copies", 0)
    files = [*(fresh / "data").glob("*/*"), *(fresh / "unknown").iterdir()]
    with serving(model_folder, tmp_path) as client:
        client.policy(alpha=0.75, accept_labels=["red"], traffic={"corrupted": 0, "unknown": 0.2})
        results = [client.predict(file.read_bytes())["results"][0] for file in files]
    accepted = np.array([result["decision"] == "accept" for result in results])
    wrong = np.array([r["label"] != f.parent.name for r, f in zip(results, files, strict=True)])
    traffic = found["results"][0]["traffic"]
    assert traffic["coverage"]["value"] == pytest.approx(accepted.mean())
    assert traffic["risk"]["value"] == pytest.approx(wrong[accepted].mean())


def test_a_broken_budget_is_the_headline_and_names_stay_text(evaluate, fresh, tmp_path):
    data = shutil.copytree(fresh / "data", tmp_path / "<script>alert(1)")
    for file in (data / "red").iterdir():
        file.rename(data / "blue" / f'"><b id=x>{file.name}')
    finished, found, page = evaluate("--alpha", 0.5, data=data)
    assert found["headline"].startswith("The 10% error budget is broken")
    assert "none was tested" in finished.out
    assert '<script>alert(1)/blue/"><b id=x>' in page.text
    assert not [tag for tag, attributes in page.tags if tag == "script" or "id" in attributes]


def test_the_headline_claims_only_what_the_images_show(evaluate, tmp_path):
    few = pictures.write_dataset(tmp_path / "few", 6, 0, seed=4) / "data"
    _, found, _ = evaluate("--alpha", 0.5, data=few)
    assert found["headline"].startswith("18 images are too few to confirm the 10% error budget")
    assert found["headline"].endswith("with no unknown class tested.")
    options = "--alpha", 0.5, "--max-risk", 0.4, "--traffic", "unknown=0", "--copies", 0
    finished, found, _ = evaluate(*options, data=few)
    assert re.match(r"At 40% errors you can automate \d+% to 100%, with no corr", found["headline"])
    assert "Raise --copies" in finished.out


def test_a_labels_budget_is_measured_though_the_whole_holds(evaluate, fresh, tmp_path):
    data = shutil.copytree(fresh / "data", tmp_path / "data")
    for file in sorted((data / "red").iterdir())[:12]:
        file.rename(data / "blue" / f"red-{file.name}")
    options = "--alpha", 0.5, "--max-risk", 0.3, "--label-risk", "red=0.05"
    _, found, page = evaluate(*options, data=data)
    assert found["headline"].startswith("The 5% error budget for red is broken")
    assert found["results"][0]["traffic"]["risk"]["high"] < 0.3
    assert found["results"][0]["by_label"]["red"]["risk"]["value"] == pytest.approx(0.3, abs=0.07)
    assert "answers that say red" in page.text
    assert "too few to confirm the 5% error budget for red" in evaluate(*options)[1]["headline"]


def test_a_risk_too_small_to_certify_is_measured_and_marked(evaluate):
    finished, found, _ = evaluate("--max-risk", 0.002, "--alpha", 0.5)
    assert found["results"][0]["calibration"] == "estimated"
    assert "not certified" in finished.out


def test_mistakes_are_refused_before_the_work(model_folder, dataset, fresh, tmp_path):
    for options, cause in [
        (("--data", dataset / "data"), "not trained or calibrated on"),
        (("--data", fresh), "may be one class beside outliers, unknown"),
        (("--data", write(tmp_path / "new", ["pink/1.png"])), "has the class pink"),
        (("--data", fresh / "data", "--html", tmp_path / "no/report.html"), "cannot be written"),
        (("--data", fresh / "data", "--accept-label", "pink"), "'pink'"),
        (("--data", fresh / "data", "--label-risk", "pink=0.01"), "'pink'"),
        (("--data", fresh / "data", "--label-risk", "red"), "is not like"),
        (("--data", fresh / "data", "--state-dir", tmp_path), "only for a --tenant"),
        (("--data", fresh / "data", "--alpha", 2), "alpha"),
    ]:
        finished = run_cli("evaluate", model_folder, *options)
        assert (finished.code, cause in finished.err) == (1, True), finished.err
        assert "Evaluating" not in finished.err


def test_trust_is_compared_with_the_other_scores_on_the_same_answers(evaluate, fresh):
    options = ("--unknown", fresh / "unknown", "--alpha", 0.5, "--copies", 1)
    finished, report, page = evaluate(*options, "--trust")
    rankings = report["rankings"]
    assert (rankings["images"], list(rankings["scores"])) == (150, ["msp", "fused", "trust"])
    areas = {name: own["measures"]["aurc"]["value"] for name, own in rankings["scores"].items()}
    assert areas["fused"] == pytest.approx(report["results"][0]["overall"]["aurc"]["value"], 1e-3)
    assert len(set(areas.values())) == 3
    assert f"{areas['trust']:.1f}" in finished.out
    assert "ms an image" in finished.out
    assert f"{areas['trust']:.1f}" in page.text
    assert evaluate(*options, "--trust", "--trust-images", 12)[1]["rankings"]["images"] == 12
    assert evaluate(*options)[1]["rankings"] is None


def test_perturbations_do_harm_and_only_the_scores_own_raises_unknowns(evaluate, fresh):
    kinds = ["fgsm", "pgd", "jitter", "score"]
    more = [word for kind in kinds for word in ("--perturb", kind)]
    more += ["--epsilon", 32, "--perturb-steps", 6, "--perturb-images", 40, "--alpha", 0.5]
    finished, found, page = evaluate("--unknown", fresh / "unknown", "--copies", 0, *more)
    robustness = found["robustness"]
    assert (robustness["known_images"], robustness["unknown_images"]) == (40, 30)
    each = robustness["perturbations"]
    assert list(each) == ["none", *kinds]
    for kind in kinds[:3]:
        assert each[kind]["accuracy"]["value"] < each["none"]["accuracy"]["value"] - 0.1
    assert min(each, key=lambda kind: each[kind]["auc_sem"]["value"]) == "score"
    assert "Perturbed by 32/255" in finished.out
    assert "32 levels of 255" in page.text
