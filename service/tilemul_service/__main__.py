"""`python -m tilemul_service` is the `tilemul` command."""

from tilemul_service._cli import main

main()
