def choose(problem, gpu):
    from jax_blockscale.backends.cuda.sm90.config import Config
    return Config(16, 2, 1, 2, 2, 2, stages=4)
