// A launch in progress, and what the checks need to know of it.
#pragma once

#include "arena.h"

namespace standin {

// A loaded shared object of kernels.
struct Library {
    std::map<std::string, Kernel> kernels;
    const void *start, *end;
    SharedVariables shared_variables;
};

// The running launch's memory accesses, barriers and warp-wide operations, over all its threads.
inline uint64_t launch_steps;
// The bytes that it has stored in device memory.
inline uint64_t launch_stored_bytes;

struct Launch {
    Library* library;
    const Kernel* kernel;
    Device* device;
    uint3 grid, block;
    unsigned shared_bytes;
    void** arguments;
};

// Runs the blocks one after another, each thread on a fiber.
void run_grid(const Launch& launch);
bool is_in_kernel();
bool is_on_a_fiber_stack(const void* address);
bool is_in_kernel_library(const void* address);
// A fault that names the kernel, the thread, and the source line of `code` if that is given.
[[noreturn]] void kernel_fault(const void* code, const std::string& what);

// What a warp's `mma` does with its 32 lanes' registers.
void multiply_fragments(const Device& device, Fragments* const* lanes);

// The events that order memory accesses.
namespace order {
void launch_begins(const Device& device);
void block_begins();
void thread_resumes(unsigned thread);
void thread_pauses();
void block_meets();
void warp_meets(unsigned warp);
}  // namespace order

}  // namespace standin
