# A server and a worker that share only the socket's folder: docker compose -f deploy/compose.yaml up
# For GPUs, add `gpus: all` to x-common.
x-common: &common
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args: { MOEROUTE_UID: "${MOEROUTE_UID:-10001}" }
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["sockets:/run/moeroute"]

services:
  server:
    <<: *common
    command: [serve, "--metrics=0.0.0.0:9464", --log_format=json]
    ports: ["127.0.0.1:9464:9464"]
    mem_limit: 4g
    stop_grace_period: 20s
    restart: unless-stopped
    healthcheck:
      test: [CMD, moeroute, top, --once]
      interval: 5s
  # Stands for your engine. It routes through the server in every way, and reports.
  worker:
    <<: *common
    command: [doctor, "--server=unix:/run/moeroute/server.sock"]
    depends_on:
      server: { condition: service_healthy }

volumes:
  sockets:
