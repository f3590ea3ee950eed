import os

# JAX and PyTorch share the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
