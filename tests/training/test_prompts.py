"""The mathematics against transformers' own models and SciPy, and each method up to HTTP."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from rich.progress import Progress
from scipy.optimize import minimize
from scipy.special import softmax
from scipy.stats import entropy

from tests.support import pictures
from tests.support.running import assert_refused, run_cli, serving
from tests.support.traffic import Stream
from trustlora.model.backbone import Backbone
from trustlora.model.folder import load_model
from trustlora.model.source import local_source
from trustlora.training import resuming
from trustlora.training.prompts import text as text_side
from trustlora.training.prompts import tuning
from trustlora.training.prompts.gacoop import DIRECTIONS, aligned, background_loss
from trustlora.training.prompts.text import TextTower

CPU, QUIET = torch.device("cpu"), Progress(disable=True)
LABELS = ["sea_lion", "cat", "Tabby 2"]
IMAGES = torch.randn(4, 3, 28, 28, generator=torch.Generator().manual_seed(0))


@given(st.integers(0, 999), st.sampled_from([1, 1e-4, 1e-25]))
def test_gacoops_step_is_the_nearest_to_g_i_that_does_not_oppose_g_o(seed, size):
    inside, unit = torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(seed))
    step = aligned(inside, size * unit)
    assert (step * unit).sum() >= -1e-5
    if (inside * unit).sum() >= 0:
        assert torch.equal(step, inside)
    wanted, normal = (t.flatten().double().numpy() for t in (inside, unit))
    rule = {"type": "ineq", "fun": lambda x: x @ normal}
    nearest = minimize(lambda x: ((x - wanted) ** 2).sum(), 0 * wanted, constraints=rule, tol=1e-12)
    np.testing.assert_allclose(step.flatten(), nearest.x, atol=1e-4)


def test_with_no_g_o_every_method_steps_along_g_i_and_only_locoop_ever_adds_it():
    inside, outside = torch.tensor([1.0, 2]), torch.tensor([4.0, 0])
    assert all(torch.equal(step(inside, 0 * outside), inside) for step in DIRECTIONS.values())
    steps = {name: step(inside, outside).tolist() for name, step in DIRECTIONS.items()}
    assert steps == {"coop": [1, 2], "locoop": [2, 2], "gacoop": [1, 2]}


@pytest.mark.parametrize(("classes", "top"), [(2, 1), (10, 2), (1000, 200)])
def test_the_regulariser_is_minus_the_entropy_of_the_background_patches(classes, top):
    logits, labels = np.random.default_rng(0).normal(size=(2, 9, classes)), [1, 0]
    background = [
        entropy(softmax(patch))
        for patches, label in zip(logits, labels, strict=True)
        for patch in patches
        if (patch > patch[label]).sum() >= top
    ]
    loss = background_loss(torch.tensor(logits), torch.tensor(labels))
    assert loss == pytest.approx(-np.mean(background))
    assert background_loss(torch.eye(classes)[None, :1], torch.tensor([0])) == 0


def test_the_folded_head_gives_the_whole_models_logits_and_their_mcm(vision_language):
    source = local_source(vision_language)
    text = TextTower(source, LABELS, CPU)
    logits, _, our_mcm, our_gl_mcm = text.head(text.template).read(Backbone(source), IMAGES)

    whole = transformers.AutoModel.from_pretrained(vision_language).eval()
    prompts = [f"a photo of a {label.replace('_', ' ')}." for label in LABELS]
    tokenizer = transformers.AutoTokenizer.from_pretrained(vision_language)
    ids = tokenizer(prompts, padding="max_length", max_length=40, return_tensors="pt").input_ids
    with torch.no_grad():
        theirs = whole(input_ids=ids, pixel_values=IMAGES)
    torch.testing.assert_close(logits, theirs.logits_per_image, atol=1e-4, rtol=0)
    mcm = softmax(theirs.image_embeds @ theirs.text_embeds.T, axis=1).max(axis=1)
    np.testing.assert_allclose(our_mcm, mcm, atol=1e-6)
    _, patches = Backbone(source).with_patches(IMAGES)
    cosines = torch.cosine_similarity(patches[:, :, None], theirs.text_embeds, dim=-1)
    local = softmax(cosines, axis=2).max(axis=(1, 2))
    np.testing.assert_allclose(our_gl_mcm, mcm + local, atol=1e-6)


def test_a_patch_is_what_the_last_attention_makes_of_it_alone(vision_language):
    backbone = Backbone(local_source(vision_language))
    module, (_, patches) = backbone.module, backbone.with_patches(IMAGES)
    output = module(IMAGES, output_hidden_states=True)
    if hasattr(module, "visual_projection"):
        alone = output.hidden_states[-2][:, 1:].reshape(-1, 1, 32)
        last = module.vision_model.encoder.layers[-1](alone, None)
        expected = module.visual_projection(module.vision_model.post_layernorm(last))
    else:
        expected = module.head(output.last_hidden_state.reshape(-1, 1, 32))
    torch.testing.assert_close(patches, expected.view_as(patches), atol=1e-5, rtol=1e-4)


def _shots(width):
    generator = torch.Generator().manual_seed(0)
    vectors = torch.nn.functional.normalize(torch.randn(40, 5, width, generator=generator), dim=-1)
    return tuning.Embeddings(vectors[:, 0], vectors[:, 1:].half(), torch.arange(40) % 3)


@pytest.mark.parametrize("at_once", [2, 32])
def test_bfloat16_turns_no_gradient_and_never_reaches_the_head(
    vision_language, at_once, monkeypatch
):
    text, found = TextTower(local_source(vision_language), LABELS, CPU), []
    context, shots = tuning.Prompt(text).context, _shots(text(text.start).shape[1])
    monkeypatch.setattr(text_side, "_PROMPTS_AT_ONCE", at_once)
    for is_there in (False, True):
        monkeypatch.setattr(text_side, "has_bfloat16", lambda answer=is_there: answer)
        found.append((tuning.gradients(text, context, shots, torch.arange(8)), text.head(context)))
    (exact, exact_head), (rough, head) = found
    assert torch.equal(head.weight, exact_head.weight)
    for ours, theirs in zip(rough, exact, strict=True):
        assert not torch.equal(ours, theirs)
        assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0) > 0.95


def test_the_first_step_is_at_the_rate_of_the_models_family(vision_language, tmp_path):
    text = TextTower(local_source(vision_language), LABELS, CPU)
    shots, path = _shots(text(text.start).shape[1]), tmp_path / "prompt"
    prompt = tuning.tune(text, shots, lambda inside, _: 0 * inside + 1, 0.5, 0, path, QUIET)
    rate = 0.002 if vision_language.name.startswith("clip") else 0.2
    torch.testing.assert_close(prompt.context, text.start - rate * (1 + 5e-4 * text.start))


def test_many_classes_get_the_same_gradients_in_pieces(siglip, monkeypatch):
    monkeypatch.setattr(text_side, "has_bfloat16", lambda: False)
    text = TextTower(local_source(siglip), LABELS, CPU)
    arguments = text, tuning.Prompt(text).context, _shots(32), torch.arange(8)
    whole = tuning.gradients(*arguments)
    monkeypatch.setattr(text_side, "_PROMPTS_AT_ONCE", 2)
    assert all(gradient.norm() > 0 for gradient in whole)
    torch.testing.assert_close(tuning.gradients(*arguments), whole, atol=1e-4, rtol=1e-3)


def test_tuning_resumes_where_it_was_stopped(siglip, tmp_path, monkeypatch):
    text, calls = TextTower(local_source(siglip), LABELS, CPU), iter(range(3))

    def tune(name, direction=aligned):
        return tuning.tune(text, _shots(32), direction, 3, 0, tmp_path / name, QUIET).state_dict()

    whole = tune("whole")
    monkeypatch.setattr(resuming, "_SECONDS_BETWEEN", 0)
    with pytest.raises(StopIteration):
        tune("stopped", lambda *both: (next(calls), aligned(*both))[1])
    torch.testing.assert_close(tune("stopped"), whole, atol=0, rtol=0)
    assert whole["steps"] == 6


def fit(data, backbone, out, method, *more):
    return run_cli("fit", data, "--out", out, "--backbone", backbone, "--method", method, *more)


def test_a_few_shots_are_estimated_and_feedback_then_certifies_them(
    vision_language, small_dataset, tmp_path
):
    more = "--shots", 8, "--epochs", 150, "--max-risk", 0.3, "--bundle"
    finished = fit(small_dataset / "data", vision_language, tmp_path / "m", "gacoop", *more)
    assert finished.code == 0, finished.err
    assert "certify nothing" in finished.err
    assert "of 150 steps" in finished.err
    assert not list((tmp_path / "m").rglob("tokenizer*"))
    assert not hasattr(load_model(tmp_path / "m", CPU).network.backbone.module, "text_model")
    with serving(tmp_path / "m", tmp_path / "state") as client:
        assert client.get("/v1/model").json()["scores"] == ["fused", "msp", "mcm", "gl_mcm"]
        policy = client.policy(audit_rate=1)
        assert (policy["score"], policy["calibration"]) == ("gl_mcm", "estimated")
        assert_refused(client.put("/v1/tenants/a", json={"max_risk": 0.2}), 422, "audited labels")
        assert_refused(client.put("/v1/tenants/a", json={"score": "knn"}), 422, "no knn", "gl_mcm")
        stream = Stream(client)
        results = stream.send(300, unknown=0)
        assert np.mean([result["label"] == result["truth"] for result in results]) > 0.8
        stream.label(results)
        client.post("/v1/tenants/default/recalibrate").raise_for_status()
        assert client.predict(*pictures.samples(1))["calibration"] == "certified"


@pytest.mark.parametrize("method", ["coop", "locoop", "zero-shot"])
def test_images_beyond_the_shots_calibrate_as_unseen_ones(method, siglip, small_dataset, tmp_path):
    more = () if method == "zero-shot" else ("--shots", 1, "--epochs", 2)
    assert fit(small_dataset / "data", siglip, tmp_path / "m", method, *more).code == 0
    record = json.loads((tmp_path / "m/model.json").read_text())["training"]
    assert (record["method"], record["training_images"]) == (method, 3 if more else 0)
    assert record["training_images"] + record["calibration_images"] == 60
    with serving(tmp_path / "m", tmp_path / "state") as client:
        policy = client.policy(coverage=0.5, score="mcm", traffic={"unknown": 0})
        assert policy["calibration"] == "certified"
        assert all(1 / 3 <= score < 1 for score in client.scores(*pictures.samples(3)))


def test_shots_leave_whole_groups_to_calibrate(siglip, dataset, tmp_path):
    rows = [
        f"{dataset}/data/{label}/{n}.png,{label},{label}{n // 4}"
        for label in pictures.COLOURS
        for n in range(40)
    ]
    (tmp_path / "data.csv").write_text("\n".join(["path,label,group", *rows]))
    said = fit(tmp_path / "data.csv", siglip, tmp_path / "m", "gacoop", "--dry-run").err
    assert "Training on 48 images" in said
    assert "Calibrating on 60 images" in said
    assert "Skipped 12 calibration images" in said


def _folder_of(names, tmp_path):
    for seed, name in enumerate(names):
        (tmp_path / "data" / name).mkdir(parents=True)
        pictures.noise(16, 16, seed).save(tmp_path / "data" / name / "0.png")
    return tmp_path / "data"


def test_one_image_of_each_of_two_classes_is_enough(clip, tmp_path):
    data = _folder_of(["cat", "dog"], tmp_path)
    finished = fit(data, clip, tmp_path / "m", "gacoop", "--epochs", 2)
    assert finished.code == 0, finished.err
    assert "estimated" in finished.err


def test_names_alone_reject_everything_until_labels_set_a_threshold(siglip, dataset, tmp_path):
    (names := tmp_path / "names.txt").write_text("red\r\n\r\n green \r\nblue", encoding="utf-16")
    finished = fit(names, siglip, tmp_path / "m", "zero-shot", "--max-risk", 0.2)
    assert finished.code == 0, finished.err
    with serving(tmp_path / "m", tmp_path / "state") as client:
        assert client.get("/v1/model").json()["labels"] == ["red", "green", "blue"]
        assert_refused(client.put("/v1/tenants/a", json={"max_risk": 0.1}), 422, "seen no images")
        assert_refused(client.put("/v1/tenants/a", json={"score": "mcm"}), 422, "fused, msp.")
        client.policy("plain", threshold=0.2)
        for result in client.predict(*pictures.samples(3), tenant="plain", trust=True)["results"]:
            assert result["decision"] == "accept"
            assert result["confidence"] == pytest.approx(result["top"][0]["probability"], abs=1e-4)

        client.policy(audit_rate=1)
        stream = Stream(client)
        results = stream.send(400, unknown=0)
        assert {result["reason"] for result in results} == {"uncalibrated"}
        assert stream.stats()["drift"]["distance"] is None
        assert ("trustlora_expected_rejection_ratio", "plain") not in client.series()
        # A random text side knows no colours, so the labels say that one answer in 20 was wrong.
        stream.label(
            [r | {"truth": r["label"] if n % 20 != 7 else None} for n, r in enumerate(results)]
        )
        client.post("/v1/tenants/default/recalibrate").raise_for_status()
        assert "accept" in {result["decision"] for result in stream.send(100, unknown=0)}
        assert client.settled()["calibration"] == "certified"
        assert stream.stats()["drift"]["distance"] is not None
        assert client.series()["trustlora_drift_alarm", "default"] == 0
    assert run_cli("calibrate", tmp_path / "m", "--data", _few(dataset, tmp_path)).code == 0
    assert not next(iter(load_model(tmp_path / "m", CPU).tables.values())).is_empty


def _few(dataset, tmp_path):
    keep = shutil.ignore_patterns("??.png", "???.png")
    return shutil.copytree(dataset / "data", tmp_path / "few", ignore=keep)


@pytest.mark.parametrize(
    ("names", "more", "words"),
    [
        (["0", "1"], (), "'0' is not words"),
        (["n01440764", "cat"], (), "is not words"),
        (["猫", "dog"], (), "letters that"),
        (["a" * 40, "dog"], (), "there is room for"),
        (["sea lion", "sea_lion"], (), "reads the same as 'sea lion'"),
        (["cat", "dog"], ("--outliers", "."), "--outliers is for --method trustlora"),
        (["cat", "dog"], ("--epsilon", 4), "--epsilon is for --method sagd"),
        (["cat", "dog"], ("--head", "keep"), "cannot keep"),
        (["cat", "dog"], ("--image-size", 56), "does not run at 56 px"),
    ],
)
def test_what_a_prompt_cannot_use_is_refused_before_training(siglip, tmp_path, names, more, words):
    finished = fit(_folder_of(names, tmp_path), siglip, tmp_path / "m", "gacoop", *more)
    assert finished.code == 1
    assert words in finished.err
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_a_backbone_without_a_text_side_or_a_tokenizer_is_refused(transformer, siglip, tmp_path):
    data = _folder_of(["cat", "dog"], tmp_path)
    assert "CLIP or SigLIP" in fit(data, transformer, tmp_path / "m", "gacoop").err
    mute = shutil.copytree(siglip, tmp_path / "mute", ignore=shutil.ignore_patterns("token*"))
    assert "no tokenizer" in fit(data, mute, tmp_path / "m", "gacoop").err


@pytest.mark.parametrize(
    ("text", "method", "words"),
    [
        ("cat\ndog\n", "gacoop", "needs images"),
        ("cat\ndog\n", "trustlora", "pass --method zero-shot"),
        ("cat\n", "zero-shot", "two class names"),
        ("cat\ndog\nCat\n", "zero-shot", "Line 3"),
    ],
)
def test_a_list_of_names_is_checked(siglip, tmp_path, text, method, words):
    (tmp_path / "names.txt").write_text(text)
    assert words in fit(tmp_path / "names.txt", siglip, tmp_path / "m", method).err
