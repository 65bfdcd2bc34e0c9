"""What a team would write instead: PEFT in LitServe, or in FastAPI by hand.

    python -m benchmarks.serving.peers KIND MODEL PORT [--half]

They answer with a label and its softmax, and do none of the service's scoring or monitoring.
"""

import argparse
import io
from pathlib import Path

import litserve
import torch
import uvicorn
from fastapi import FastAPI, UploadFile
from peft import PeftModel
from PIL import Image

from benchmarks.serving.load import alpha_of
from trustlora.cores import usable_cores
from trustlora.model.folder import load_model

ON_GPU = torch.cuda.is_available()
# LitServe decodes in its workers. On two cores, two with a thread each beat one with both.
WORKERS = 4 if ON_GPU else 2
BATCH = 64 if ON_GPU else 8
MOST_TENANTS = 64


class Classifier:
    """The library's own module under PEFT. Only loading the folder is our code."""

    def __init__(self, folder: Path, *, per_request: bool, half: bool) -> None:
        self.device = "cuda" if ON_GPU else "cpu"
        self.dtype = (torch.float16 if ON_GPU else torch.bfloat16) if half else torch.float32
        model = load_model(folder, torch.device("cpu"))
        self.network, self.steps = model.network, model.manifest.preprocessing
        (first, path), *others = model.manifest.adapters.items()
        peft = PeftModel.from_pretrained(self.network.backbone.module, folder / path, first)
        for name, path in others:
            peft.load_adapter(folder / path, name)
        for tenant in range(MOST_TENANTS if per_request else 1):
            shares = [1 - alpha_of(tenant), alpha_of(tenant)]
            peft.add_weighted_adapter(["covariate", "semantic"], shares, f"t{tenant}", "cat")
        peft.set_adapter("t0")
        module = peft if per_request else peft.merge_and_unload()
        self.module = module.eval().to(self.device, self.dtype, memory_format=torch.channels_last)
        self.network.head.to(self.device)
        self.per_request = per_request

    def prepare(self, file: bytes) -> torch.Tensor:
        view = self.steps.view(Image.open(io.BytesIO(file)).convert("RGB"))
        return self.network.normalise(self.steps.enlarge(view)[None])

    @torch.inference_mode()
    def classify(self, images: list[torch.Tensor], tenants: list[str]) -> list[dict]:
        batch = torch.cat(images).to(self.device, self.dtype, memory_format=torch.channels_last)
        output = self.module(batch, **({"adapter_names": tenants} if self.per_request else {}))
        features = getattr(output, "pooler_output", output).flatten(1).float()
        chances, labels = (t.tolist() for t in self.network.head(features).softmax(1).max(1))
        return [{"label": n, "probability": p} for n, p in zip(labels, chances, strict=True)]


class Api(litserve.LitAPI):
    def __init__(self, folder: Path, **options: bool) -> None:
        super().__init__(max_batch_size=BATCH, batch_timeout=0.005)
        self._folder, self._options = folder, options

    def setup(self, device: str) -> None:
        torch.set_num_threads(max(usable_cores() // WORKERS, 1))
        self._classifier = Classifier(self._folder, **self._options)

    def decode_request(self, request):  # noqa: ANN001, ANN201 - LitServe reads annotations
        return self._classifier.prepare(request["file"].file.read()), request["tenant"]

    def batch(self, inputs: list) -> list:
        return inputs

    def predict(self, pairs: list) -> list[dict]:
        return self._classifier.classify(*map(list, zip(*pairs, strict=True)))

    def unbatch(self, answers: list) -> list:
        return answers


def plain_app(classifier: Classifier) -> FastAPI:
    app = FastAPI()

    @app.get("/health")
    def health() -> str:
        return "ok"

    @app.post("/predict")
    def predict(file: UploadFile) -> dict:
        return classifier.classify([classifier.prepare(file.file.read())], [])[0]

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["merged", "peft", "fastapi"])
    parser.add_argument("model", type=Path)
    parser.add_argument("port", type=int)
    parser.add_argument("--half", action="store_true")
    options = parser.parse_args()
    place = {"host": "127.0.0.1", "port": options.port, "log_level": "warning"}
    if options.kind == "fastapi":
        torch.set_num_threads(1)  # Its requests run side by side on a pool of threads.
        uvicorn.run(
            plain_app(Classifier(options.model, per_request=False, half=options.half)), **place
        )
    else:
        api = Api(options.model, per_request=options.kind == "peft", half=options.half)
        server = litserve.LitServer(api, "cuda" if ON_GPU else "cpu", 1, WORKERS, timeout=False)
        server.run(**place, num_api_servers=WORKERS if ON_GPU else 1, generate_client_file=False)


if __name__ == "__main__":
    main()
