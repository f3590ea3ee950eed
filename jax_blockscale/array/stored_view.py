"""These functions convert between the view of a quantized array's matrices and the form in which its treedef has it.

That form must hold for any leaves that `vmap`, `scan` or `shard_map` make of the array's. So it leaves out the leading
axes that the array shares with its matrices, and the size of the outermost factor of each of their other axes.
"""

from jax_blockscale.array.view import Factor, View

_FROM_LEAVES = -1  # stands for a size that follows from the leaves


def stored(view: View) -> View | None:
    """Returns the form to store for a view of all of the matrices' axes, or None if the view changes nothing."""
    shared = 0
    for axis, factors in zip(range(-view.source_rank, 0), view.axes, strict=False):
        if [factor.axis for factor in factors] != [axis] or view.along(axis) != (shared,):
            break
        shared += 1
    if shared == view.source_rank == len(view.axes):
        return None
    shared = min(shared, view.source_rank - 1)
    own = View(view.axes[shared:], view.source_rank - shared)
    # Only an empty array has a stride of zero, and its leaves cannot tell that factor's size.
    return _with_sizes(own, {(a, i): _FROM_LEAVES for a, i in own.outermost() if own.axes[a][i].stride})


def restored(view: View | None, shape: tuple[int, ...]) -> View:
    """Returns the view of all the axes of matrices of `shape`, given its stored form."""
    if view is None:
        return View.identity(shape)
    if len(shape) < view.source_rank:
        raise ValueError("only the first axes of this quantized array, which its leaves have too, can be mapped over")
    sizes = {}
    for axis, factors in enumerate(view.axes):
        for index, factor in enumerate(factors):
            if factor.size == _FROM_LEAVES:
                sizes[axis, index], rest = divmod(shape[factor.axis], factor.stride)
                if rest:
                    raise ValueError(
                        "the leaves of this quantized array have been cut inside one of its axes; shard it with "
                        "device_put or partition_specs"
                    )
    return View(View.identity(shape).axes[: -view.source_rank] + _with_sizes(view, sizes).axes, len(shape))


def _with_sizes(view: View, sizes: dict[tuple[int, int], int]) -> View:
    axes = (
        tuple(factor._replace(size=sizes.get((axis, index), factor.size)) for index, factor in enumerate(factors))
        for axis, factors in enumerate(view.axes)
    )
    return View(tuple(axes), view.source_rank)


# This is the stored form of matrices that are transposed, which `Metadata` has as an `axis` of -2 instead.
TRANSPOSED = View(((Factor(-1, 1, _FROM_LEAVES),), (Factor(-2, 1, _FROM_LEAVES),)), 2)
