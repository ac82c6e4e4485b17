# An attention worker and an FFN worker. They share a socket's folder and, so that they need not
# take turns on one GPU, NVIDIA's Multi-Process Service (MPS). See docs/afd.md.
#   IMAGE=... docker compose -f deploy/compose.afd.yaml up
x-on-gpus: &on-gpus
  image: ${IMAGE:?must name an image that has vLLM, afd-plugin and moeroute}
  volumes: ["sockets:/run/moeroute", "mps:/run/mps", "models:/root/.cache/huggingface"]
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
x-worker: &worker
  <<: *on-gpus
  ipc: service:mps  # Its clients reach it through /dev/shm too.
  entrypoint:
    - vllm
    - serve
    - ${MODEL:-deepseek-ai/DeepSeek-V2-Lite}
    - --moe-backend=triton
    - --gpu-memory-utilization=0.1
    - --kv-cache-memory-bytes=4G
    - --max-model-len=4096
    - --max-num-seqs=64
    - --compilation-config={"cudagraph_mode":"FULL_DECODE_ONLY"}
x-environment: &environment
  CUDA_MPS_PIPE_DIRECTORY: /run/mps
  MOEROUTE_AFD: "1"
  VLLM_USE_V2_MODEL_RUNNER: "0"
  XDG_RUNTIME_DIR: /run

services:
  mps:
    <<: *on-gpus
    entrypoint: [nvidia-cuda-mps-control, -f]
    environment: { CUDA_MPS_PIPE_DIRECTORY: /run/mps }
    ipc: shareable
    shm_size: 4g
    healthcheck:
      test: [CMD-SHELL, echo get_default_active_thread_percentage | nvidia-cuda-mps-control]
      interval: 2s
  ffn:
    <<: *worker
    command:
      - --additional-config={"afd":{"role":"ffn","host":"ffn","port":6269}}
    environment:
      <<: *environment
      CUDA_VISIBLE_DEVICES: ${FFN_GPU:-0}
      MOEROUTE_AFD_METRICS: 0.0.0.0:9464
    ports: ["127.0.0.1:9464:9464"]
    depends_on:
      mps: { condition: service_healthy }
  attention:
    <<: *worker
    command:
      - --additional-config={"afd":{"role":"attention","host":"ffn","port":6269}}
    environment:
      <<: *environment
      CUDA_VISIBLE_DEVICES: ${ATTENTION_GPU:-0}
    ports: ["127.0.0.1:8000:8000"]
    depends_on: [ffn]

volumes:
  sockets:
  mps:
  models:
