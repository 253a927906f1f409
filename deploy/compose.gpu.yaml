# Gives the service this host's GPUs. It needs the NVIDIA Container Toolkit. See docs/gpu.md.
#
#   GPUS=1 docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build --wait
services:
  service:
    build:
      args:
        EXTRAS: "[cuda,storage]"
    environment:
      TILEMUL_GPUS: ${GPUS:-1}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${GPUS:-1}
              capabilities: [gpu, compute, utility]
    healthcheck:
      start_period: 180s # Each GPU's worker compiles the kernels first.
