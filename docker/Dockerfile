# Build from the project's root. Targets: server, client and client-cuda.
FROM python:3.14-slim AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 HOME=/tmp
RUN useradd --uid 10001 --no-create-home glaucofed \
    && install --directory --owner glaucofed --mode 700 /state /state/a /state/b /state/c /coordinator /runs /exchange
ENTRYPOINT ["glaucofed"]

FROM base AS cpu
RUN pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
RUN --mount=target=/source pip install "/source[privacy]"

FROM cpu AS server
ENV HF_HOME=/coordinator/hub
USER glaucofed
EXPOSE 8443

FROM cpu AS client
ENV GLAUCOFED_STATE=/state GLAUCOFED_CACHE=/state HF_HUB_OFFLINE=1
USER glaucofed

# torch's default Linux wheels include the CUDA libraries. The host supplies the driver.
FROM base AS client-cuda
RUN --mount=target=/source pip install "/source[privacy]"
ENV GLAUCOFED_STATE=/state GLAUCOFED_CACHE=/state HF_HUB_OFFLINE=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER glaucofed
