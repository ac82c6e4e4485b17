# From the repository's root: docker build -f deploy/Dockerfile -t moeroute .
FROM debian:12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl
# One GPU architecture, such as 90 for Hopper, builds sooner than all.
ARG MOEROUTE_GPU=all
COPY . /src
RUN /src/run dist --wheel

FROM debian:12-slim
# NVIDIA's Multi-Process Service serves one uid at a time: with it, give your workers'.
ARG MOEROUTE_UID=10001
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv ca-certificates \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/src/dist,target=/dist \
    python3 -m venv /opt/moeroute && /opt/moeroute/bin/pip install --no-cache-dir /dist/moeroute-*.whl
RUN install -d -o $MOEROUTE_UID -m 711 /run/moeroute
# The socket is then /run/moeroute/server.sock by default.
ENV PATH=/opt/moeroute/bin:/usr/bin:/bin XDG_RUNTIME_DIR=/run NVIDIA_DRIVER_CAPABILITIES=compute
USER $MOEROUTE_UID:$MOEROUTE_UID
ENTRYPOINT ["moeroute"]
CMD ["serve"]
