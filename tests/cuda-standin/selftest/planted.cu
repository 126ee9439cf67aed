// Each kernel is right when `bug` is 0. `x` holds 0, 1, 2, ... and `y` starts with no value.
#define KERNEL(name) \
    extern "C" __global__ void __launch_bounds__(256) name(float* x, float* y, int n, int bug)

constexpr unsigned ALL = 0xffffffff;
__device__ int global_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL(copy) {
    int i = global_index();
    if (i < n) y[i] = x[i];
    if (i == 0 && bug == 1) y[n] = 0;
    if (i == 0 && bug == 2) y[0] = x[-1];
    if (i == 0 && bug == 3) x[0] = y[1];
    if (i == 0 && bug == 4) y[0] = *reinterpret_cast<float*>(64);
}

KERNEL(copy_vectors) {
    int i = global_index();
    if (i < n / 4 - bug)
        reinterpret_cast<float4*>(y)[i] = reinterpret_cast<const float4*>(x + bug)[i];
}

KERNEL(local_array) {
    float kept[4];
    for (int i = 0; i < 4 + bug; i++) kept[i] = x[global_index()];
    y[global_index()] = kept[n % 4];
}

template <int size> __device__ float mirror(float value, int bug) {
    __shared__ float tile[size];
    float* place = tile;
    if (bug != 3 || blockIdx.x == 0) place[threadIdx.x + (bug == 4)] = value;
    if (bug != 1) __syncthreads();
    value = tile[size - 1 - threadIdx.x];
    if (bug != 2) __syncthreads();
    tile[threadIdx.x] = -1;
    return value;
}

KERNEL(reverse) { y[global_index()] = mirror<64>(x[global_index()], bug); }

KERNEL(reverse_dynamic) {
    extern __shared__ __align__(16) float tile[];
    tile[threadIdx.x + bug] = x[global_index()];
    __syncthreads();
    y[global_index()] = tile[63 - threadIdx.x];
}

KERNEL(swap_neighbours) {
    __shared__ unsigned char bytes[64], unused[2];
    bytes[threadIdx.x] = x[global_index()];
    if (bug != 1) __syncwarp();
    y[global_index()] = bytes[threadIdx.x ^ (bug == 2 ? 32 : 1)];
}

// Each warp multiplies x, as 16 x 8, by an upper triangle of ones, and a lane keeps its third sum.
// TF32 has no room for what the factor 1.0001 adds.
KERNEL(tensor_cores) {
    unsigned group = threadIdx.x % 32 / 4, place = threadIdx.x % 4, a[4], b[2];
    for (int i = 0; i < 4; i++)
        a[i] = __float_as_uint(x[8 * (group + i % 2 * 8) + place + i / 2 * 4] * 1.0001f);
    for (int i = 0; i < 2; i++) b[i] = __float_as_uint(place + 4 * i <= group);
    float sums[4] = {0, 0, 0.5f, 0};
    if (bug == 1 && threadIdx.x == 7) return;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        " {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    y[global_index()] = sums[2];
}

KERNEL(divergent) {
    if (bug == 1 && threadIdx.x < 5) __syncthreads();
    if (bug == 2 && threadIdx.x < 5) __syncwarp();
    if (bug == 3) __syncwarp(1);
    y[global_index()] = __syncthreads_count(threadIdx.x % 2);
}

KERNEL(warp_sums) {
    float sum = x[global_index()], prefix = 1;
    for (int step = 1; step < 32; step *= 2) {
        sum += __shfl_xor_sync(ALL, sum, step);
        float below = __shfl_up_sync(ALL, prefix, step);
        if (threadIdx.x % 32 >= step) prefix += below;
    }
    int thirds = __popc(__ballot_sync(ALL, threadIdx.x % 32 % 3 == 0));
    y[global_index()] = sum + prefix + thirds + __shfl_down_sync(ALL, x[global_index()], 1, 16);
}

KERNEL(total) {
    if (bug == 1 || (bug == 2 && threadIdx.x == 0)) x[0] += 1;
    if (bug == 0) atomicAdd(x, 1.0f);
    y[global_index()] = bug == 3 ? atomicAdd(x, 1.0f) + x[0] : 0;
}

KERNEL(flag) {
    x[0] = bug ? threadIdx.x : 7;
    y[global_index()] = 0;
}

// The last block to finish reads what the others wrote.
KERNEL(last_block) {
    __shared__ bool is_last;
    y[global_index()] = 1;
    if (!bug) __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) is_last = atomicAdd(x, 1.0f) == gridDim.x - 1;
    __syncthreads();
    if (is_last) y[global_index()] += y[threadIdx.x];
}

KERNEL(through_half) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x[global_index()] + 2048));
    asm volatile("cvt.f32.f16 %0, %1;" : "=f"(y[global_index()]) : "h"(half));
}
