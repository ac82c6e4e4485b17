# An attention worker and an FFN worker, which share only a socket's folder. See docs/afd.md.
#   IMAGE=... docker compose -f deploy/compose.afd.yaml up
x-worker: &worker
  image: ${IMAGE:?must name an image that has vLLM, afd-plugin and moeroute}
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
  volumes: ["sockets:/run/moeroute", "models:/root/.cache/huggingface"]
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
x-environment: &environment
  MOEROUTE_AFD: "1"
  VLLM_USE_V2_MODEL_RUNNER: "0"
  XDG_RUNTIME_DIR: /run

services:
  ffn:
    <<: *worker
    command:
      - --additional-config={"afd":{"role":"ffn","host":"ffn","port":6269}}
    environment:
      <<: *environment
      CUDA_VISIBLE_DEVICES: ${FFN_GPU:-0}
      MOEROUTE_AFD_METRICS: 0.0.0.0:9464
    ports: ["127.0.0.1:9464:9464"]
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
  models:
