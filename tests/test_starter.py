"""The shipped model, in a process of its own, asked what the README asks."""

import json
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel

from tests.support.backbones import features_of, load_plainly
from tests.support.running import serving_process
from trustlora.datasets.folders import read_image
from trustlora.datasets.samples import CAT, shipped_photo
from trustlora.engine.reference import ReferenceRunner
from trustlora.lora.mix import Mix, coefficients
from trustlora.model.folder import load_model
from trustlora.settings import starter_folder

ROOT = Path(__file__).parents[1]


def replies_to(script):
    script = script.replace("curl ", "curl -sS --noproxy '*' -w '\\n' ")
    output = subprocess.check_output(["bash", "-ec", script], cwd=ROOT, text=True)
    return [json.loads(line) for line in output.splitlines()]


def test_the_first_minute(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    script = next(block for block in blocks if "curl" in block)
    with serving_process(tmp_path, new_interpreter=True) as (process, client, banner):
        assert "airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck" in banner
        assert "32 px" in banner
        (pasted,) = replies_to(banner.splitlines()[-1])
        cat, coffee, tenant = replies_to(script.replace("8000", str(client.base_url.port)))
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0

    for reply in (pasted, cat):
        result = reply["results"][0]
        assert (result["label"], result["decision"]) == ("cat", "accept")
    assert (coffee["results"][0]["decision"], coffee["results"][0]["reason"]) == (
        "reject",
        "unknown",
    )
    assert (tenant["alpha"], tenant["revision"]) == (0.75, 2)
    assert tenant["mix"] != cat["mix"]
    assert cat["calibration"] == tenant["calibration"] == "certified"


def test_peft_gives_the_starters_logits():
    model = load_model(starter_folder(), torch.device("cpu"))
    network, preprocessing = model.network, model.manifest.preprocessing
    photos = [shipped_photo(name) for name in (CAT, "coffee.png")]
    pixels = preprocessing.batch(preprocessing.view(read_image(path)) for path in photos)
    mix = Mix.of(model.digest, model.adapters, coefficients(0.25))
    ours, _ = ReferenceRunner(network).run(mix, pixels)

    backbone = load_plainly(network.backbone.source.folder)
    base = PeftModel.from_pretrained(backbone, starter_folder() / "task").merge_and_unload()
    oracle = PeftModel.from_pretrained(base, ROOT / "adapters/covariate", "covariate")
    oracle.load_adapter(ROOT / "adapters/semantic", "semantic")
    oracle.add_weighted_adapter(["covariate", "semantic"], [0.75, 0.25], "mix", "cat")
    oracle.set_adapter("mix")
    theirs = network.head(features_of(oracle.eval(), network.normalise(pixels)))
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_the_starter_stays_under_15_mb():
    files = [*starter_folder().rglob("*.*"), *(ROOT / "adapters").rglob("*.*")]
    assert 0 < sum(path.stat().st_size for path in files) < 15_000_000
