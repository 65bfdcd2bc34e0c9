# docker build --target cpu --tag trustlora:cpu .     The same with `gpu`.
FROM python:3.12-slim AS python
ENV PATH=/opt/trustlora/bin:$PATH PIP_NO_CACHE_DIR=1

FROM python AS wheel
WORKDIR /src
COPY pyproject.toml README.md ./
COPY service service
COPY models/starter models/starter
COPY adapters adapters
RUN python -m pip wheel --no-deps --wheel-dir /wheels .

# torch has a layer of its own, which a change to the source does not rebuild.
FROM python AS cpu-packages
# PyTorch's CPU builds, which spare the image gigabytes of CUDA. Empty takes the default build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m venv /opt/trustlora
RUN pip install ${TORCH_INDEX:+--index-url $TORCH_INDEX} "torch>=2.11" torchvision
COPY --from=wheel /wheels /wheels
RUN pip install "$(ls /wheels/*.whl)[cpu,grpc,postgres]"

# The wheels bring CUDA's libraries, and the host its driver.
FROM python AS gpu-packages
RUN python -m venv /opt/trustlora
RUN pip install "torch>=2.11" torchvision
COPY --from=wheel /wheels /wheels
RUN pip install "$(ls /wheels/*.whl)[gpu,grpc,postgres]"
RUN python -c "import torch, onnxruntime; \
    versions = torch.version.cuda, onnxruntime.cuda_version; \
    assert len({v.split('.')[0] for v in versions}) == 1, f'CUDA versions differ: {versions}'"

FROM python AS runtime
RUN useradd --uid 10001 --create-home --home-dir /var/lib/trustlora trustlora
# It holds the backbone's download, and the database if that is SQLite.
VOLUME /var/lib/trustlora
WORKDIR /var/lib/trustlora
ENV HOME=/var/lib/trustlora TRUSTLORA_STATE_DIR=/var/lib/trustlora/state TRUSTLORA_HOST=0.0.0.0
ENV HF_HUB_DISABLE_PROGRESS_BARS=1
USER 10001
EXPOSE 8000
# The certificate is not checked, since it is seldom for 127.0.0.1.
HEALTHCHECK --start-period=10m --timeout=10s CMD ["python", "-c", "import httpx, os; httpx.get('%s://127.0.0.1:%s/healthz' % ('https' if os.getenv('TRUSTLORA_SSL_CERTFILE') else 'http', os.getenv('TRUSTLORA_PORT', 8000)), trust_env=False, verify=False).raise_for_status()"]
ENTRYPOINT ["trustlora"]
CMD ["serve"]

FROM runtime AS gpu
# nvJPEG's hardware decoder is in the driver's video library.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
COPY --from=gpu-packages /opt/trustlora /opt/trustlora

FROM runtime AS cpu
COPY --from=cpu-packages /opt/trustlora /opt/trustlora
