import gradhook_sdk as gh


# `gradhook check` holds the hook to what it claims.
@gh.hook(conserves=True)
def every_nth(bucket: gh.Bucket, stride: int = 4) -> None:
    """Each step sends every n-th element of a gradient, and keeps the others for their turn.

    Args:
        stride: Send one in this many elements each step.
    """
    turn = slice(gh.step() % stride, None, stride)
    for g in bucket:
        if g.numel() < stride:
            g.average()
            continue
        g = g.flatten()
        unsent = g.add_to_residual()
        g.output[turn] = gh.mean_over_ranks(unsent[turn])
        unsent[turn] = 0


@every_nth.configure
def configure(stride: int) -> None:
    gh.ensure(stride >= 1, "stride", "must be at least 1")
