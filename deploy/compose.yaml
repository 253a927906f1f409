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

# For s3:// locations. Each is passed on only if it is set.
x-aws: &aws
  AWS_ENDPOINT_URL:
  AWS_REGION:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:

services:
  service:
    <<: *node
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    pull_policy: build
    command: [serve, --head, --host, 0.0.0.0]
    environment:
      <<: *aws
      TILEMUL_STORAGE_ROOT:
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
      <<: *aws
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret that only the nodes know}
    depends_on: [service]
    healthcheck:
      # This port is open just as long as the node is part of the cluster.
      test: [CMD, python, -c, "import socket as s; s.create_connection((s.gethostname(), 6380))"]
      interval: 10s
      timeout: 5s
      start_period: 60s

  s3:
    profiles: [s3]
    image: chrislusf/seaweedfs:4.18
    # Without keys it would serve anyone. Only S3's HTTP port asks for them, so no other is published, and the
    # master, the volume server and the filer stay on loopback.
    entrypoint: [sh, -c]
    command:
      - >-
        test -n "$$AWS_ACCESS_KEY_ID" -a -n "$$AWS_SECRET_ACCESS_KEY"
        || { echo set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; exit 1; };
        exec weed server -dir=. -ip=127.0.0.1 -master.peers=none -master.telemetry=false
        -master.volumeSizeLimitMB=1024 -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    user: seaweed # The image's own entrypoint would change to it.
    working_dir: /data
    environment:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
    ports: ["${S3_ADDRESS:-127.0.0.1:8333}:8333"]
    volumes: ["objects:/data"]
    init: true
    restart: unless-stopped
    stop_grace_period: 60s # It takes about 30 to stop.
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges=true"]
    healthcheck: # It also makes the bucket.
      test:
        - CMD-SHELL
        - >-
          curl -fsS --noproxy '*' http://127.0.0.1:8333/healthz || exit 1;
          ask() { echo "$$1" | weed shell -master=127.0.0.1:9333; };
          ask s3.bucket.list | grep -qw data || { ask "s3.bucket.create -name data"; exit 1; }
      interval: 10s
      timeout: 10s
      start_period: 60s

volumes:
  data:
  objects:
