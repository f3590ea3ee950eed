"""This package is the `jax-blockscale` command. Start with main.py; each subcommand has a module with a `run`."""
