"""`tilemul worker`: keep a node of this machine in a cluster, through any number of restarts of its head."""

import logging
import math
import os
import signal
import time
from contextlib import suppress

from tilemul_service._logs import logging_to_stderr
from tilemul_service._ray import capacity, environment, network
from tilemul_service._ray.node_process import NodeFailedError, NodeProcess
from tilemul_service._settings import NodeSettings
from tilemul_workers import raise_open_file_limit

_log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0


def run_worker(settings: NodeSettings) -> int:
    """Run until Ctrl-C or SIGTERM. Raises `StartError` for what trying again cannot mend."""
    environment.require_token(os.environ, head=False)
    raise_open_file_limit()
    offer = capacity.of_this_machine(settings)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with logging_to_stderr("info", [os.environ.get("RAY_AUTH_TOKEN", "")]), suppress(KeyboardInterrupt):
        while True:
            node = NodeProcess(network.locate_patiently(settings, head=False, seconds=math.inf), offer)
            try:
                _log.info("joined the cluster at %s with %s", node.wait_until_up(), offer)
                _log.warning("lost the cluster: %s; joining again", node.wait_until_down())
            except NodeFailedError as error:
                _log.warning("%s; trying again", error)
            finally:
                node.stop()
            time.sleep(_PAUSE_SECONDS)
    return 0
