# Turns compose.yaml into the head of a cluster of several hosts. Run it on a private network only.
#
#   NODE_IP=10.0.0.1 docker compose -f deploy/compose.yaml -f deploy/compose.head.yaml up --build --wait
services:
  service:
    # Ray's nodes call each other back at the addresses that they announce, which a bridge would hide.
    network_mode: host
    ports: !reset []
    cpus: !reset null
    environment:
      TILEMUL_NODE_IP: ${NODE_IP:?set it to this host's address on the private network}

  worker: !reset null
