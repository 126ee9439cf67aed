"""Deep Gradient Compression (Lin, Han, Mao, Wang and Dally, ICLR 2018).

It gives the built-in `dgc`'s results, and shows a hook that decides from values that it reads.
"""

import math
import struct

import gradhook_sdk as gh

TOO_FEW, TOO_MANY = 0.8, 1.3
MOST_ADAPTATIONS = 10
SAMPLE_RATIO = 0.01


@gh.hook(trial_options={"compress_ratio": 0.01})
def dgc(
    bucket: gh.Bucket, compress_ratio: float = 0.001, momentum: float = 0.9, resample: bool = True
) -> None:
    """Sends the elements above a threshold, which is sampled and then adapted.

    Args:
        compress_ratio: The share of each matrix's elements to send.
        momentum: Momentum, which the hook applies in the optimizer's place.
        resample: When too many are selected, take the largest, and don't raise the threshold.
    """
    for g in bucket:
        u = g.state.per_rank("momentum", g.shape)
        if g.ndim < 2 or g.numel() == 0:
            g.output[...] = u.copy_(momentum * u + gh.mean_over_ranks(g.input))
            continue
        g, u, v = g.flatten(), u.flatten(), g.residual().flatten()
        u[...] = momentum * u + g.input
        v += u

        indices = select(v, compress_ratio, resample, gh.Key(g.name, per_rank=True))
        values = v[indices]
        u[indices] = 0
        v[indices] = 0
        all_indices, all_values = gh.all_gather(indices).flatten(), gh.all_gather(values).flatten()
        g.output.scatter_add_(0, all_indices, all_values / gh.world_size())


@dgc.configure
def configure(compress_ratio: float, momentum: float) -> gh.Claims:
    gh.ensure(0 < compress_ratio < 1, "compress_ratio", "must be above 0 and below 1")
    gh.ensure(0 <= momentum < 1, "momentum", "must be from 0 up to 1")
    return {
        "applies_momentum": momentum > 0,
        "conserves": momentum == 0,
        "learning_rate": 0.5 * (1 - momentum) if momentum else 0.05,
    }


def select(v: gh.Tensor, ratio: float, resample: bool, key: gh.Key) -> gh.Tensor:
    """The indices of about `ratio` of the largest elements, padded with -1."""
    k, stride = math.ceil(len(v) * ratio), sampling_stride(len(v), ratio)
    samples = v[key.below(stride) :: stride]
    largest_samples = gh.top_k(samples, math.ceil(len(v) // stride * ratio)).values
    threshold = largest_samples.abs().min().item()

    # This reads once a round, as the authors' code does. The built-in reads once a bucket.
    for _ in range(MOST_ADAPTATIONS if stride > 1 else 0):
        count = gh.select_above(v, threshold, 0).counts.item()
        if count > TOO_MANY * k and resample:
            return gh.top_k(v, k).indices
        if threshold == 0 or TOO_FEW * k <= count <= TOO_MANY * k:
            break
        threshold = to_float32(threshold * to_float32(TOO_MANY if count > k else TOO_FEW))
        gh.add_metric("adaptations", 1)
    return gh.select_above(v, threshold, k).indices


def sampling_stride(numel: int, ratio: float) -> int:
    # With fewer samples, the threshold would be the largest of them.
    wanted = max(math.ceil(numel * SAMPLE_RATIO), math.ceil(2 / ratio))
    if numel <= wanted:
        return 1
    # Odd strides don't fall into step with a tensor's rows.
    stride = 32 * math.ceil(numel / wanted / 32) + 1
    while numel // stride < wanted:
        stride -= 8
    return stride


def to_float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])
