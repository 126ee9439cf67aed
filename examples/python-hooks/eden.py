"""EDEN at 2 bits (Vargaftik, Ben Basat, Portnoy and others, ICML 2022)."""

import gradhook_sdk as gh

BLOCK = 1024
# The four levels that lose least of a standard normal number (Max, 1960).
LEVELS = [-1.5104, -0.4528, 0.4528, 1.5104]


@gh.hook(repeats=True)
def eden(bucket: gh.Bucket) -> None:
    """Rotates blocks at random, and rounds them to 2 bits.

    A block's scale makes it right on average, unless a few elements outweigh all its others.
    """
    levels = gh.tensor(LEVELS)
    boundaries = ((levels[1:] + levels[:-1]) / 2).eval()
    for g in bucket:
        whole, g = g.numel() // BLOCK * BLOCK, g.flatten()
        x, out = (each[:whole].view(whole // BLOCK, BLOCK) for each in (g.input, g.output))
        # Each rank has a rotation of its own, so their errors are independent.
        keys = [gh.Key(g.name, rank) for rank in range(gh.world_size())]

        y = (x * gh.signs(x.shape, key=keys[gh.rank()])).hadamard().eval()
        deviation = (y.norm(dim=1, keepdim=True) / BLOCK**0.5).eval()
        normal = (y * (1 / deviation.clamp(min=1e-37))).eval()
        codes = gh.bucketize(normal, boundaries).eval()
        overlap = (normal * gh.look_up(levels, codes)).sum(1, keepdim=True).clamp(min=1)
        scales = gh.all_gather(deviation * (BLOCK / gh.world_size() / overlap))
        packed = gh.all_gather(gh.pack(codes, 2))

        for rank, key in enumerate(keys):
            rounded = gh.look_up(levels, gh.unpack(packed[rank], 2, BLOCK, dtype=gh.uint8))
            share = rounded.hadamard() * scales[rank] * gh.signs(x.shape, key=key)
            out[...] = share + out if rank else share
        gh.mean_over_ranks(g.input[whole:], out=g.output[whole:])
