"""With this folder on their path, worker processes misbehave on tiles of two marked depths.

`tests.clusters.Faults` is the other end. Everything else, and every other process, runs unchanged.
"""

import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    from tilemul_workers._engine.engine import Engine

    _folder, _bind = Path(os.environ["FAULTS_FOLDER"]), Engine.bind

    def _bind_with_faults(self, tile, shards):
        bound = _bind(self, tile, shards)

        def run(*arguments):
            if tile.depth == int(os.environ["FAULTS_FATAL_DEPTH"]):
                os.kill(os.getpid(), signal.SIGKILL)
            if tile.depth == int(os.environ["FAULTS_GATED_DEPTH"]):
                (_folder / f"{os.getpid()}.arrived").touch()
                while (_folder / "gate").exists():
                    time.sleep(0.01)
            return bound.run(*arguments)

        return SimpleNamespace(run=run)

    Engine.bind = _bind_with_faults
