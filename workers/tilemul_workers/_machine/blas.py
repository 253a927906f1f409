"""A lock that makes it safe for our background threads to call NumPy's BLAS.

OpenBLAS ends its threads before a fork, and a call that is under way would wait for them for ever. So a fork
waits for whoever holds this lock.
"""

import os

from tilemul_workers._machine.locks import Lock

NO_FORK = Lock()

os.register_at_fork(before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=NO_FORK.release)
