// Packs fields of 1 to 16 bits into rows of bytes, lowest bit first.
//
// Eight fields always fill a whole number of bytes, so each thread takes eight. A pass converts
// between the op's own values and these fields.

constexpr u32 GROUP = 8;

struct alignas(16) Group {
    u16 fields[GROUP];
};

struct BitsJob {
    Tensor bytes;
    // Each row starts a new group.
    Group* groups;
    u64 group_count, row_groups, row_fields, row_bytes;
    u32 bits;
    bool packs;
};
static_assert(sizeof(BitsJob) == 104, "as in bits.rs");

KERNEL(move_bits, BitsJob, THREADS) {
    u64 index = (u64)block * THREADS + threadIdx.x;
    if (index >= job.group_count) return;
    u64 row = index / job.row_groups, in_row = index - row * job.row_groups;
    u32 bits = job.bits, largest = (1u << bits) - 1;
    u32 count = (u32)smaller<u64>(GROUP, job.row_fields - in_row * GROUP);
    u8* byte = element<u8>(job.bytes, row * job.row_bytes + in_row * bits);
    u64 stride = job.bytes.column_stride;

    Group group = {};
    u32 pending = 0, filled = 0;
    if (job.packs) {
        if (count == GROUP) {
            group = job.groups[index];
        } else {
            EACH(i, GROUP) group.fields[i] = i < count ? job.groups[index].fields[i] : 0;
        }
        EACH(i, GROUP) {
            if (i >= count) continue;
            pending |= smaller<u32>(group.fields[i], largest) << filled;
#pragma unroll 1
            for (filled += bits; filled >= 8; filled -= 8, pending >>= 8, byte += stride) {
                *byte = (u8)pending;
            }
        }
        if (filled > 0) *byte = (u8)pending;
    } else {
        EACH(i, GROUP) {
            if (i >= count) continue;
#pragma unroll 1
            for (; filled < bits; filled += 8, byte += stride) pending |= (u32)*byte << filled;
            group.fields[i] = pending & largest;
            pending >>= bits;
            filled -= bits;
        }
        job.groups[index] = group;
    }
}
