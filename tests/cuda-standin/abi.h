// What compiled kernels and the driver know of each other. It includes nothing, as the kernels do.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

namespace standin {

using Size = __SIZE_TYPE__;
using Bits = unsigned long long;

struct Parameter {
    unsigned size;
    bool is_pointer;
};

struct Kernel {
    const char* name;
    unsigned max_threads, parameter_count;
    const Parameter* parameters;
    void (*run)(void** arguments);
};

enum class WarpOp { Sync, Shuffle, Ballot, Match, Add, Min, Max, And, Or, Xor, Mma };

// One lane's registers for a matrix product on tensor cores. `WarpOp::Mma` takes their address.
struct Fragments {
    unsigned a[4], b[2];
    float sums[4];
};

// How many threads reached a barrier, and how many of them with a true predicate.
struct Tally {
    unsigned threads, votes;
};

#pragma GCC visibility push(default)

void register_kernel(const Kernel& kernel);

// `const` holds, because a call stack belongs to one CUDA thread. It keeps these out of loops.
[[gnu::const]] uint3 thread_index();
[[gnu::const]] uint3 block_index();
[[gnu::const]] uint3 block_size();
[[gnu::const]] uint3 grid_size();
[[gnu::const]] unsigned lane_index();

void* static_shared(Size bytes, Size alignment, const char* name);
void* dynamic_shared();

Tally barrier(bool predicate, int line);
Bits warp_op(WarpOp op, unsigned mask, Bits value, unsigned source_lane);
void fence();
[[noreturn]] void trap();

#pragma GCC visibility pop

}  // namespace standin
