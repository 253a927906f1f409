# One more host for the cluster that compose.head.yaml heads. Load the head's image here first.
#
#   HEAD_IP=10.0.0.1 NODE_IP=10.0.0.2 docker compose -f deploy/compose.worker.yaml up --wait
name: tilemul

services:
  worker:
    # The same image, not the same recipe: Ray refuses a node whose Python differs even in its patch number.
    image: tilemul
    pull_policy: never
    command: [worker]
    environment:
      TILEMUL_RAY_ADDRESS: ${HEAD_IP:?set it to the head's address on the private network}:6379
      TILEMUL_NODE_IP: ${NODE_IP:?set it to this host's address on the private network}
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to the head's token}
      # For s3:// locations. Each is passed on only if it is set.
      AWS_ENDPOINT_URL:
      AWS_REGION:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
    network_mode: host
    shm_size: ${NODE_SHM_SIZE:-4gb}
    init: true
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges=true"]
    healthcheck:
      # This port is open just as long as the node is part of the cluster.
      test: [CMD, python, -c, "import socket as s; s.create_connection(('${NODE_IP}', 6380))"]
      interval: 10s
      timeout: 5s
      start_period: 60s
