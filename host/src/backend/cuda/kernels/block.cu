// How a block finds its job. Embedded and generated kernels all start with this file.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef int i32;
typedef long long i64;

#define DEVICE __device__ __forceinline__
#define EACH(index, count) _Pragma("unroll") for (u32 index = 0; index < (count); index++)

constexpr u32 THREADS = 256;
constexpr u32 WARP = 32;
constexpr u32 WARPS = THREADS / WARP;
constexpr u32 WHOLE_WARP = 0xffffffffu;

constexpr u32 FLAGS = 6;
constexpr u32 BAD_INPUT = 0;

struct Control {
    // The bits of the plan's status words, which are floats.
    u32 flags[FLAGS];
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

// Four neighbours, which move in one instruction where they fit in 16 bytes.
template <class T>
struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Four {
    T at[4];
};

// Declares a kernel, whose body gets its `job`, its `block` number there, and `control`.
// `owners` has each block's job, and `firsts` each job's first block.
#define KERNEL(name, Job, ...)                                                          \
    DEVICE void name##_block(const Job& job, u32 block, Control* control);              \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__)                           \
        name(const Job* __restrict__ jobs, const u32* __restrict__ owners,              \
             const u32* __restrict__ firsts, Control* control) {                        \
        u32 owner = owners[blockIdx.x];                                                 \
        name##_block(jobs[owner], blockIdx.x - firsts[owner], control);                 \
    }                                                                                   \
    DEVICE void name##_block(const Job& job, u32 block, Control* control)
