"""PowerSGD (Vogels, Karimireddy and Jaggi, NeurIPS 2019), with the built-in `powersgd`'s results."""

from functools import partial

import gradhook_sdk as gh


@gh.hook(conserves=True, linear=True, repeats=True)
def powersgd(bucket: gh.Bucket, rank: int = 2) -> None:
    """Sends a low-rank approximation of each matrix, and keeps the rest for later.

    Args:
        rank: The rank of each approximation. More is closer, and sends more.
    """
    for g in bucket:
        rows, columns = g.matrix_shape
        r = min(rank, rows, columns)
        if 2 * (rows + columns) * r >= rows * columns:
            g.average()
            continue
        g = g.as_matrix()
        first_q = partial(gh.randn, columns, r, key=gh.Key(g.name, 0))
        q = g.state.shared("q", (columns, r), init=first_q)
        matrix = g.add_to_residual()

        # Only P's directions count. A power of two keeps its sum finite, and changes no rounding.
        scale = 0.5 ** (gh.world_size() - 1).bit_length()
        p = gh.all_reduce((matrix @ q.orthonormalize_() * scale).eval())
        gh.mean_over_ranks(matrix.T @ p.orthonormalize_(), out=q)
        g.output[...] = p @ q.T
        matrix -= g.output


@powersgd.configure
def configure(rank: int) -> None:
    gh.ensure(rank >= 1, "rank", "must be at least 1")
