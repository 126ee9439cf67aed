// What a stream and a graph can both run.
#pragma once

#include "machine.h"

namespace standin {

struct Function;

// CUDA_KERNEL_NODE_PARAMS_v2 in cuda.h.
struct KernelParams {
    Function* function;
    uint3 grid, block;
    unsigned shared_bytes;
    void **arguments, **extra;
    void *kernel = nullptr, *context = nullptr;
};

struct Operation {
    Device* device = nullptr;
    // Its name, if it is one.
    const char* kernel = nullptr;
    // Faults unless the memory that it names is still there.
    std::function<void()> check;
    std::function<void()> run;
};

// These check what they are given, and copy it.
Status prepare_kernel(Device& device, const KernelParams& params, Operation& operation);
Status prepare_memset(Device& device, char* start, uint32_t value, size_t element_bytes,
                      size_t count, Operation& operation);

}  // namespace standin
