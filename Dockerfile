# All nodes use one image. `squall run --on docker` and `squall compose` also build from this file.
ARG BASE=python:3.12-slim
# Compose passes EXPERIMENT as a build argument. If it is set, the build uses TORCH_BASE and installs all extras.
ARG TORCH_BASE=python:3.12-slim
ARG EXPERIMENT=
ARG CHOSEN=${EXPERIMENT:+$TORCH_BASE}
FROM ${CHOSEN:-$BASE}

ARG EXPERIMENT
# An experiment's custom `image` may default to a non-root user.
USER 0
COPY pyproject.toml /opt/squall/
# Skip torch if the base image already has it. Always skip Ray, which no node needs.
RUN python -m venv /tmp/uv && /tmp/uv/bin/pip install --quiet --no-cache-dir uv \
    && { python -c "import torch; print('torch')" 2>/dev/null; echo ray; } >/tmp/uv/present \
    && /tmp/uv/bin/uv pip install --quiet --no-cache --compile-bytecode --break-system-packages \
        --python "$(command -v python)" --torch-backend cpu --excludes /tmp/uv/present \
        --requirements /opt/squall/pyproject.toml ${EXPERIMENT:+--all-extras} \
    && rm -rf /tmp/uv

ENV PYTHONPATH=/opt/squall${PYTHONPATH:+:$PYTHONPATH} HOME=/tmp PYTHONUNBUFFERED=1
ENTRYPOINT ["python", "-P", "-m", "squall"]

# Copy the source last, so that a source change rebuilds only three layers.
COPY protos core envs agent server services runtime squall /opt/squall/
RUN python -m compileall -q /opt/squall && chmod -R a+rX /opt/squall
USER 1000:1000
