// How a block finds its job, and what its threads compute together.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef int i32;
typedef long long i64;

#define DEVICE __device__ __forceinline__

constexpr u32 THREADS = 256;
constexpr u32 WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffffu;

enum Flag : u8 { BAD_INPUT, OUTPUT_OVERFLOW, LOCAL_OVERFLOW, ANY_BAD_INPUT = 4, ANY_OVERFLOW };

struct Control {
    // The bits of the plan's status words, which are floats.
    u32 flags[6];
    float loss_scale;
    // Apart from the flags, because it outlasts the bucket.
    u32 bad_index;
};

DEVICE void raise_flag(Control* control, u32 flag) {
    atomicOr(&control->flags[flag], __float_as_uint(1.0f));
}

template <class T>
DEVICE T smaller(T a, T b) {
    return a < b ? a : b;
}

// `ends` has the number of blocks up to the end of each job. `block` gets this block's number
// within its job.
template <class Job>
DEVICE const Job& find_job(const Job* jobs, const u32* ends, u32 count, u32& block) {
    u32 low = 0, high = count - 1;
    while (low < high) {
        u32 middle = (low + high) / 2;
        if (ends[middle] <= blockIdx.x) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    block = blockIdx.x - (low == 0 ? 0 : ends[low - 1]);
    return jobs[low];
}

// Declares a kernel, whose body gets its `job`, its `block` number there, and `control`.
#define KERNEL(name, Job, ...)                                                   \
    DEVICE void name##_block(const Job& job, u32 block, Control* control);       \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__)                    \
        name(const Job* jobs, const u32* ends, u32 count, Control* control) {    \
        u32 block;                                                               \
        const Job& job = find_job(jobs, ends, count, block);                     \
        name##_block(job, block, control);                                       \
    }                                                                            \
    DEVICE void name##_block(const Job& job, u32 block, Control* control)

struct Scan {
    u64 before, total;
};

// Sums `value` over the threads before this one, and over the block.
DEVICE Scan scan_block(u64 value) {
    __shared__ u64 warp_totals[THREADS / WARP];
    u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    u64 through = value;
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        u64 earlier = __shfl_up_sync(WHOLE_WARP, through, distance);
        through += lane >= distance ? earlier : 0;
    }
    if (lane == WARP - 1) warp_totals[warp] = through;
    __syncthreads();
    Scan scan = {through - value, 0};
    for (u32 other = 0; other < THREADS / WARP; other++) {
        scan.before += other < warp ? warp_totals[other] : 0;
        scan.total += warp_totals[other];
    }
    __syncthreads();
    return scan;
}

// How many entries one thread merges at a time.
constexpr u32 FAN_IN = 16;

// Shared memory with a gap after each thread's entries, which keeps threads on different banks.
template <class T, u32 CAPACITY>
struct Entries {
    T slots[CAPACITY + CAPACITY / FAN_IN];

    DEVICE T& operator[](u32 entry) { return slots[entry + entry / FAN_IN]; }

    // Merges each run of `members` entries into its first, in a fixed order.
    template <class Merge>
    DEVICE void fold(u32 count, u32 members, Merge merge) {
        __syncthreads();
        for (u32 stride = 1; stride < members; stride *= FAN_IN) {
            u32 reach = smaller(stride * FAN_IN, members);
            for (u32 first = threadIdx.x * reach; first < count; first += THREADS * reach) {
                T total = (*this)[first];
                for (u32 at = stride; at < reach; at += stride) {
                    total = merge(total, (*this)[first + at]);
                }
                (*this)[first] = total;
            }
            __syncthreads();
        }
    }
};
