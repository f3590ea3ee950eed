"""Lists GPUs that the `sm80` back end serves, and runs an RTX 3090's code on another card."""

from jax_blockscale.backends.cuda import backend, compiler
from jax_blockscale.backends.cuda.device import Gpu

RTX_3090 = Gpu("RTX 3090", (8, 6), 82, 99 << 10)
CARDS = [
    Gpu("A100", (8, 0), 108, 163 << 10),
    RTX_3090,
    Gpu("RTX 4090", (8, 9), 128, 99 << 10),
    Gpu("B200", (10, 0), 148, 227 << 10),
    Gpu("RTX 5090", (12, 0), 170, 99 << 10),
]


def pass_for_rtx_3090(real):
    """Makes the plans and the source those of an RTX 3090. Only the machine code is for the `real` GPU."""
    cubin, architecture = compiler.cubin, "sm_{}{}".format(*real.capability)

    def for_real_gpu(source, wanted):
        if wanted != "sm_86":
            return cubin(source, wanted)
        return cubin(f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ 860\n{source}", architecture)

    for_real_gpu.cache_clear = cubin.cache_clear
    backend.local_gpu, compiler.cubin = lambda: RTX_3090, for_real_gpu
