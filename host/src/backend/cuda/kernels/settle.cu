// Carries out a plan's overwrites at the end of a bucket, so that the host never waits for the flags.

// Floats of any dtype, as 16-bit halves.
struct SettleJob {
    u16* halves;
    u64 len, span;
    // A bit for each flag that calls for it.
    u8 flags, byte;
};
static_assert(sizeof(SettleJob) == 32, "as in settle.rs");

KERNEL(settle, SettleJob, THREADS) {
    u32 raised = 0;
    EACH(flag, FLAGS) raised |= job.flags >> flag & 1 ? control->flags[flag] : 0;
    // A word may hold -0, which is not raised.
    if (__uint_as_float(raised) == 0) return;
    u16 half = job.byte * 0x101;
    u16* halves = job.halves;
    u64 end = smaller(job.len, (block + 1) * job.span);
    for (u64 at = block * job.span + threadIdx.x; at < end; at += THREADS) halves[at] = half;
}
