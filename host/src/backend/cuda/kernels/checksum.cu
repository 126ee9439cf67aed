// Lets ranks compare their results without copying them to the host.

// Floats of any dtype, as 16-bit halves. Each block writes one sum.
struct ChecksumJob {
    const u16* halves;
    u64* sums;
    u64 len, span;
};
static_assert(sizeof(ChecksumJob) == 32, "as in checksum.rs");

KERNEL(checksum, ChecksumJob, THREADS) {
    const u16* halves = job.halves;
    u64 sum = 0, end = smaller(job.len, (block + 1) * job.span);
    for (u64 at = block * job.span + threadIdx.x; at < end; at += THREADS) {
        // Each place has an odd weight of its own, so a change to any one half shows.
        u64 weight = (at + 1) * 0x9e3779b97f4a7c15ull;
        sum += halves[at] * ((weight ^ weight >> 29) | 1);
    }
    u64 total = scan_block(sum).total;
    if (threadIdx.x == 0) job.sums[block] = total;
}
