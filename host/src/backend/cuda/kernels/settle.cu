// Acts on the flags at the end of a bucket, so that the host never has to look at them.

enum Role : u8 { OUTPUT, SHARED_STATE, PER_RANK_STATE };

// Floats of any dtype, as 16-bit halves.
struct SettleJob {
    u16* halves;
    u64 len, span;
    Role role;
};
static_assert(sizeof(SettleJob) == 32, "as in settle.rs");

KERNEL(settle, SettleJob, THREADS) {
    const u32* flags = control->flags;
    u32 raised = flags[OUTPUT_OVERFLOW] | flags[ANY_OVERFLOW];
    if (job.role == OUTPUT) raised |= flags[BAD_INPUT] | flags[ANY_BAD_INPUT];
    if (job.role == PER_RANK_STATE) raised |= flags[LOCAL_OVERFLOW];
    // A word may hold -0, which is not raised.
    if (__uint_as_float(raised) == 0) return;
    // All bits set is a NaN in each float dtype.
    u16 half = job.role == OUTPUT ? 0xffff : 0;
    u16* halves = job.halves;
    u64 end = smaller(job.len, (block + 1) * job.span);
    for (u64 at = block * job.span + threadIdx.x; at < end; at += THREADS) halves[at] = half;
}
