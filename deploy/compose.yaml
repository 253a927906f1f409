# The service and any number of workers on one host. docs/deployment.md explains the variables.
#
#   export TILEMUL_API_KEY=$(openssl rand -hex 32) RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build --wait --scale worker=2
name: tilemul

x-node: &node
  image: tilemul
  pull_policy: never
  # Each container is a node, and starts as many threads as it may use cores.
  cpus: ${NODE_CPUS:-2}
  # The object store lives here. Docker's default of 64 MB would make it a file on disk.
  shm_size: ${NODE_SHM_SIZE:-4gb}
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges=true"]

services:
  service:
    <<: *node
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    pull_policy: build
    command: [serve, --head, --host, 0.0.0.0]
    environment:
      TILEMUL_API_KEY: ${TILEMUL_API_KEY:?set it to the key that clients must send}
      TILEMUL_READ_KEY: ${TILEMUL_READ_KEY:-}
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret that only the nodes know}
    # Whoever reaches Ray's ports with its token can run code, so only HTTP is published.
    ports: ["${HTTP_ADDRESS:-127.0.0.1:8000}:8000"]
    volumes: ["data:/data"]
    stop_grace_period: 40s # Longer than the service takes to drain.
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - | # urllib would send this to the proxy, where http_proxy is set.
          import http.client, sys
          connection = http.client.HTTPConnection("127.0.0.1", 8000)
          connection.request("GET", "/readyz")
          reply = connection.getresponse()
          sys.exit(0 if reply.status == 200 else reply.read().decode())
      interval: 10s
      timeout: 5s
      start_period: 60s

  worker:
    <<: *node
    command: [worker, --ray-address, "service:6379"]
    environment:
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret that only the nodes know}
    depends_on: [service]
    healthcheck:
      # This port is open just as long as the node is part of the cluster.
      test: [CMD, python, -c, "import socket as s; s.create_connection((s.gethostname(), 6380))"]
      interval: 10s
      timeout: 5s
      start_period: 60s

volumes:
  data:
