"""`python -m jax_blockscale` runs the `jax-blockscale` command."""

import sys

from jax_blockscale.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
