"""With this folder on their path, Ray's workers have the emulated GPU."""

import sys
from pathlib import Path

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    sys.path.append(str(Path(__file__).parents[4]))
    from tests.gpu import emulator

    emulator.plug_in()
