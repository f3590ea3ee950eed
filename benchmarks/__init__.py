"""This package has the benchmarks. Run one from the repository's root, as `python -m benchmarks.NAME`.

Each script but first_call.py and scan.py, which only print, writes raw results to benchmarks/results and a page of
tables to docs/benchmarks, whose README.md gives the method. `harness` times and reports, `baselines` has the
contenders, `workloads` has shapes and operands, and `tuning` checks the cost model. results/losses.json and
docs/benchmarks/losses.png come from the `--results` and `--plot` of examples/train.py.
"""

import os

# JAX and PyTorch share the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
