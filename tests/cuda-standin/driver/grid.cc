// Threads as fibers. One runs until it ends or waits, and hands over to the next that is ready.

#include "grid.h"

#include <dlfcn.h>

#include "arena.h"

// Saves the callee-saved registers and the stack pointer, and continues on another stack.
extern "C" void standin_switch(void** save, void* resume);
asm(R"(
    .pushsection .text
    .hidden standin_switch
    .globl standin_switch
standin_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace standin {

constexpr unsigned MAX_THREADS = 1024, WARP = 32;
// The odd part spreads the tops of the stacks over the cache's sets.
constexpr size_t STACK_BYTES = (256 << 10) + 9 * 64;

struct Fiber {
    void* stack_pointer;  // null until it first runs
    uint3 index;
    WarpOp op;
    unsigned mask, source_lane;
    Bits value, result;
};

// Each is a mask of lanes. `waiting` are those in a warp-wide operation.
struct Warp {
    unsigned alive, ready, waiting;
};

static char* const stacks = reserve(MAX_THREADS * STACK_BYTES);
static Fiber fibers[MAX_THREADS];
static Warp warps[MAX_THREADS / WARP];
static const Launch* launch;
static thread_local bool runs_a_kernel;
static uint3 block;
static unsigned running, warp_count;
static void* driver_stack_pointer;
static Tally arriving, last_tally;
static int barrier_line;

uint3 thread_index() { return fibers[running].index; }
uint3 block_index() { return block; }
uint3 block_size() { return launch->block; }
uint3 grid_size() { return launch->grid; }
unsigned lane_index() { return running % WARP; }

bool is_in_kernel() { return runs_a_kernel; }
bool is_on_a_fiber_stack(const void* address) {
    return uintptr_t(address) - uintptr_t(stacks) < MAX_THREADS * STACK_BYTES;
}
bool is_in_kernel_library(const void* address) {
    return address >= launch->library->start && address < launch->library->end;
}

void kernel_fault(const void* code, const std::string& what) {
    fprintf(stderr, "CUDA stand-in: %s\n  in kernel %s, block (%u, %u, %u), thread %u\n",
            what.c_str(), launch->kernel->name, block.x, block.y, block.z, running);
    if (Dl_info library; code && dladdr(code, &library)) {
        char command[128];
        snprintf(command, sizeof command, "addr2line -Cfip -e \"$STANDIN_LIBRARY\" %zx >&2",
                 static_cast<const char*>(code) - static_cast<char*>(library.dli_fbase) - 1);
        setenv("STANDIN_LIBRARY", library.dli_fname, 1);
        if (system(command)) fputs("  (addr2line gave no source line)\n", stderr);
    }
    fault("stopping at the first fault");
}

void trap() { kernel_fault(__builtin_return_address(0), "a trap"); }

#define FOR_EACH_LANE(lane, mask)           \
    for (unsigned rest_##lane = mask, lane; \
         rest_##lane && (lane = __builtin_ctz(rest_##lane), true); rest_##lane &= rest_##lane - 1)

static Bits fold(WarpOp op, const Fiber* lanes, unsigned members) {
    int64_t total = op == WarpOp::Min   ? INT64_MAX
                    : op == WarpOp::Max ? INT64_MIN
                    : op == WarpOp::And ? -1
                                        : 0;
    FOR_EACH_LANE(lane, members) {
        int64_t value = lanes[lane].value;
        switch (op) {
            case WarpOp::Ballot:
                total |= value << lane;
                break;
            case WarpOp::Add:
                total += value;
                break;
            case WarpOp::Min:
                total = std::min(total, value);
                break;
            case WarpOp::Max:
                total = std::max(total, value);
                break;
            case WarpOp::And:
                total &= value;
                break;
            case WarpOp::Or:
                total |= value;
                break;
            default:
                total ^= value;
        }
    }
    return total;
}

// Completes the operation that `first` waits in, if every lane that it names has come to the same
// one.
static void try_to_complete(unsigned warp, const Fiber& first) {
    Fiber* lanes = fibers + warp * WARP;
    unsigned members = first.mask & warps[warp].alive;
    if (members & ~warps[warp].waiting) return;
    FOR_EACH_LANE(lane, members)
        if (lanes[lane].mask != first.mask || lanes[lane].op != first.op) return;

    if (first.op == WarpOp::Sync) {
        order::warp_meets(warp);
    } else if (first.op == WarpOp::Shuffle) {
        // A lane that takes no part gives an undefined value.
        FOR_EACH_LANE(lane, members) {
            unsigned source = lanes[lane].source_lane;
            lanes[lane].result = members >> source & 1 ? lanes[source].value : ~Bits(0);
        }
    } else if (first.op == WarpOp::Match) {
        FOR_EACH_LANE(lane, members) {
            lanes[lane].result = 0;
            FOR_EACH_LANE(other, members)
                lanes[lane].result |= Bits(lanes[other].value == lanes[lane].value) << other;
        }
    } else if (first.op == WarpOp::Mma) {
        if (~members) kernel_fault(nullptr, "an mma instruction lacks some of its warp's lanes");
        Fragments* fragments[WARP];
        FOR_EACH_LANE(lane, members)
            fragments[lane] = reinterpret_cast<Fragments*>(lanes[lane].value);
        multiply_fragments(*launch->device, fragments);
    } else {
        Bits total = fold(first.op, lanes, members);
        FOR_EACH_LANE(lane, members) lanes[lane].result = total;
    }
    warps[warp].waiting &= ~members;
    warps[warp].ready |= members;
}

// The next warp with a lane that can run, or `warp_count` once the block has ended. Each warp
// runs as far ahead of the later ones as it can.
static unsigned next_warp(unsigned warp) {
    for (; warp < warp_count; warp++) {
        if (warps[warp].ready) return warp;
        // A lane that ended may have been the last that others waited for.
        FOR_EACH_LANE(lane, warps[warp].waiting) try_to_complete(warp, fibers[warp * WARP + lane]);
        if (warps[warp].ready) return warp;
        if (warps[warp].waiting) {
            running = warp * WARP + __builtin_ctz(warps[warp].waiting);
            kernel_fault(nullptr,
                         "a deadlock: a warp-wide operation waits for lanes that never join it");
        }
    }
    if (!arriving.threads) return warp_count;
    last_tally = std::exchange(arriving, {});
    order::block_meets();
    for (warp = 0; warp < warp_count; warp++) warps[warp].ready = warps[warp].alive;
    return next_warp(0);
}

// Makes the next thread the running one. Returns false if there is none.
static inline bool pick_next() {
    unsigned warp = running / WARP;
    if (!warps[warp].ready && (warp = next_warp(warp)) == warp_count) return false;
    running = warp * WARP + __builtin_ctz(warps[warp].ready);
    warps[warp].ready &= warps[warp].ready - 1;
    order::thread_resumes(running);
    return true;
}

static void fiber_main();

// A thread that has yet to run needs a stack. Threads that never wait share one.
static unsigned stacks_in_use;
static inline void* stack_of_running() {
    if (fibers[running].stack_pointer) return fibers[running].stack_pointer;
    void** top = reinterpret_cast<void**>(stacks + ++stacks_in_use * STACK_BYTES);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(fiber_main);
    return top - 8;
}

static void fiber_main() {
    bool has_next;
    do {
        launch->kernel->run(launch->arguments);
        order::thread_pauses();
        warps[running / WARP].alive &= ~(1u << lane_index());
        has_next = pick_next();
    } while (has_next && !fibers[running].stack_pointer);
    void* ended;
    standin_switch(&ended, has_next ? fibers[running].stack_pointer : driver_stack_pointer);
}

static inline void hand_over() {
    unsigned self = running;
    launch_steps++;
    pick_next();
    if (running != self) standin_switch(&fibers[self].stack_pointer, stack_of_running());
}

Tally barrier(bool predicate, int line) {
    if (arriving.threads && line != barrier_line) {
        kernel_fault(
            __builtin_return_address(0),
            "a divergent barrier: other threads wait at line " + std::to_string(barrier_line));
    }
    barrier_line = line;
    arriving.threads++;
    arriving.votes += predicate;
    order::thread_pauses();
    hand_over();
    return last_tally;
}

Bits warp_op(WarpOp op, unsigned mask, Bits value, unsigned source_lane) {
    Fiber& self = fibers[running];
    if (!(mask >> lane_index() & 1))
        kernel_fault(__builtin_return_address(0), "a warp mask leaves out the calling lane");
    self.op = op, self.mask = mask, self.value = value, self.source_lane = source_lane % WARP;
    warps[running / WARP].waiting |= 1u << lane_index();
    order::thread_pauses();
    try_to_complete(running / WARP, self);
    hand_over();
    return self.result;
}

static void run_block(unsigned threads) {
    for (unsigned thread = 0; thread < threads; thread++) fibers[thread].stack_pointer = nullptr;
    for (unsigned warp = 0; warp < warp_count; warp++) {
        unsigned lanes = ~0u >> (WARP - std::min(WARP, threads - warp * WARP));
        warps[warp] = {lanes, lanes, 0};
    }
    running = stacks_in_use = 0;
    order::block_begins();
    pick_next();
    standin_switch(&driver_stack_pointer, stack_of_running());
}

void run_grid(const Launch& next) {
    launch = &next;
    auto [x, y, z] = next.block;
    for (unsigned thread = 0; thread < x * y * z; thread++)
        fibers[thread].index = {thread % x, thread / x % y, thread / x / y};
    warp_count = (x * y * z + WARP - 1) / WARP;
    open_device_memory();
    set_dynamic_shared(next.shared_bytes);
    set_static_shared(next.library->shared_variables);
    order::launch_begins(*next.device);
    runs_a_kernel = true;
    for (block.z = 0; block.z < next.grid.z; block.z++) {
        for (block.y = 0; block.y < next.grid.y; block.y++) {
            for (block.x = 0; block.x < next.grid.x; block.x++) run_block(x * y * z);
        }
    }
    runs_a_kernel = false;
    next.device->steps += std::exchange(launch_steps, 0);
    next.device->stored_bytes_by_kernel[next.kernel->name] += std::exchange(launch_stored_bytes, 0);
}

}  // namespace standin
