"""`python -m trustlora`, which is the `trustlora` command."""

from trustlora.cli.main import main

main()
