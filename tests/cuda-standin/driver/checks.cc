// The hooks that g++'s sanitizer instrumentation calls before each of a kernel's memory accesses.
//
// A clock ticks whenever a thread resumes. Each word remembers the tick and the thread of its last
// write and read. Two accesses race unless a launch, a barrier or a fence lies between their ticks.

#include <algorithm>

#include "arena.h"
#include "grid.h"

namespace standin {

// A tick, three flags and a thread's number.
using Stamp = uint64_t;
constexpr Stamp THREAD = 1023, ATOMIC = 1 << 10, MANY_LANES = 1 << 11, MANY_WARPS = 1 << 12,
                TICK = 1 << 13;
// In place of a word's write, once its bytes have cells of their own.
constexpr Stamp SPLIT = ~Stamp(0);

struct Cell {
    Stamp write, read;
};
struct Block {
    Stamp start, released;
};

// Threads may race to store the value that a place already has. That shows only after the store.
struct Rewrite {
    const char* address;
    unsigned bytes;
    uint32_t before;
    Stamp other;
    const void* code;
};

static Cell* const word_cells = reinterpret_cast<Cell*>(reserve(ARENA_BYTES / 4 * sizeof(Cell)));
static Cell* const byte_cells = reinterpret_cast<Cell*>(reserve(ARENA_BYTES * sizeof(Cell)));
static std::vector<Block>& blocks = *new std::vector<Block>;
static std::vector<Rewrite>& rewrites = *new std::vector<Rewrite>;
static Stamp now, launch_start, block_start, block_met, warp_met[32], fenced;
static bool has_acquired;
static uint8_t device_code;

static Stamp tick() { return (now += TICK) & -TICK; }

[[noreturn]] static void race(const char* address, const char* access, const char* earlier,
                              Stamp other, const void* code) {
    std::string who = other < block_start ? "another block"
                      : other & (MANY_LANES | MANY_WARPS)
                          ? "other threads"
                          : "thread " + std::to_string(other & THREAD);
    kernel_fault(code, std::string("a race: a ") + access + " of " + locate(address) + " and a " +
                           earlier + " by " + who);
}

void order::launch_begins(const Device& device) {
    launch_start = tick();
    device_code = owner_code(device);
    blocks.clear();
}

void order::block_begins() {
    block_start = block_met = tick();
    blocks.push_back({block_start, fenced = 0});
    has_acquired = false;
}

void order::thread_resumes(unsigned thread) { now = tick() | thread; }
void order::block_meets() { block_met = tick(); }
void order::warp_meets(unsigned warp) { warp_met[warp] = tick(); }
void fence() { fenced = tick(); }

void order::thread_pauses() {
    for (auto& [address, bytes, before, other, code] : rewrites) {
        if (memcmp(address, &before, bytes)) race(address, "write", "write", other, code);
    }
    rewrites.clear();
}

// Another block's access is in order if a fence and an atomic followed it, and this block has used
// an atomic.
[[gnu::noinline]] static bool was_released(Stamp stamp) {
    auto after = std::partition_point(blocks.begin(), blocks.end(),
                                      [=](Block block) { return block.start <= stamp; });
    return has_acquired && stamp < after[-1].released;
}

static inline bool in_my_warp(Stamp stamp) {
    return !(stamp & MANY_WARPS) && !((stamp ^ now) & THREAD & ~31);
}

static inline bool is_ordered(Stamp stamp, bool is_shared) {
    if (stamp < launch_start) return true;
    if (stamp < block_start) return is_shared || was_released(stamp);
    if (stamp < block_met || (stamp & (THREAD | MANY_LANES | MANY_WARPS)) == (now & THREAD))
        return true;
    return in_my_warp(stamp) && stamp < warp_met[(now & THREAD) / 32];
}

// One stamp for this access and an earlier one that it is not ordered with.
static inline Stamp merge(Stamp earlier, Stamp own) {
    return earlier < block_start ? earlier : own | (in_my_warp(earlier) ? MANY_LANES : MANY_WARPS);
}

template <bool is_write, Stamp atomic> static inline void visit(Cell& cell, const char* address,
                                                                unsigned bytes, bool is_shared,
                                                                const void* code) {
    bool follows_write = is_ordered(cell.write, is_shared),
         follows_read = is_ordered(cell.read, is_shared);
    bool races_with_write = !follows_write && !(cell.write & atomic);
    if constexpr (is_write) {
        if (!follows_read) race(address, "write", "read", cell.read, code);
        if (races_with_write) {
            rewrites.push_back({address, bytes, 0, cell.write, code});
            memcpy(&rewrites.back().before, address, bytes);
        }
        cell.write = follows_write ? now | atomic : merge(cell.write, now | atomic);
    } else {
        if (races_with_write) race(address, "read", "write", cell.write, code);
        if (is_shared && cell.write < block_start)
            kernel_fault(code, "an uninitialised read of " + locate(address));
        if (!atomic) cell.read = follows_read ? now : merge(cell.read, now);
    }
}

template <bool is_write, Stamp atomic>
[[gnu::noinline]] static void visit_bytes(size_t offset, size_t bytes, bool is_shared,
                                          const void* code) {
    for (size_t at = offset; at < offset + bytes; at++) {
        if (Cell& word = word_cells[at / 4]; word.write != SPLIT) {
            std::fill_n(byte_cells + at / 4 * 4, 4, word);
            word.write = SPLIT;
        }
        visit<is_write, atomic>(byte_cells[at], arena + at, 1, is_shared, code);
    }
}

[[gnu::noinline]] static void check_outside_arena(const void* address, size_t bytes,
                                                  const void* code) {
    if (!is_in_kernel() || is_in_kernel_library(address) || holder(pinned, address, bytes)) return;
    kernel_fault(code, "an access to " + locate(address));
}

[[noreturn]] static void bad_state(size_t offset, size_t bytes, bool is_write, const void* code) {
    bool is_owned = std::all_of(states + offset, states + offset + bytes,
                                [](uint8_t state) { return (state & ~WRITTEN) == device_code; });
    const char* what = is_owned   ? "an uninitialised read"
                       : is_write ? "an out-of-bounds write"
                                  : "an out-of-bounds read";
    kernel_fault(code,
                 what + (" of " + std::to_string(bytes)) + " bytes at " + locate(arena + offset));
}

template <bool is_write, Stamp atomic>
[[gnu::always_inline]] static inline void access(const void* address, size_t bytes,
                                                 const void* code) {
    size_t offset = offset_of(address);
    if (offset >= ARENA_BYTES) {
        if (!is_on_a_fiber_stack(address)) check_outside_arena(address, bytes, code);
        return;
    }
    // Allocations have gaps between them, so the two ends of a range speak for its bounds.
    bool is_shared = offset < SHARED_BYTES;
    uint8_t *state = states + offset, expected = (is_shared ? SHARED : device_code) | WRITTEN;
    if ((state[0] | WRITTEN) != expected || (state[bytes - 1] | WRITTEN) != expected)
        bad_state(offset, bytes, is_write, code);
    launch_steps++;
    if (!is_shared) {
        count_traffic(address, bytes);
        if constexpr (is_write) {
            launch_stored_bytes += bytes;
            memset(state, expected, bytes);
        } else {
            uint8_t all = WRITTEN;
            for (size_t i = 0; i < bytes; i++) all &= state[i];
            if (!all) bad_state(offset, bytes, false, code);
        }
        if (atomic && is_write) blocks.back().released = fenced;
        if (atomic && !is_write) has_acquired = true;
    }

    if ((offset | bytes) % 4) return visit_bytes<is_write, atomic>(offset, bytes, is_shared, code);
    for (size_t at = offset; at < offset + bytes; at += 4) {
        Cell& word = word_cells[at / 4];
        if (word.write == SPLIT)
            visit_bytes<is_write, atomic>(at, 4, is_shared, code);
        else
            visit<is_write, atomic>(word, arena + at, 4, is_shared, code);
    }
}

#define CALLER __builtin_return_address(0)
#define ACCESS_HOOKS(bytes)                                                           \
    EXPORT void __tsan_read##bytes(void* at) { access<false, 0>(at, bytes, CALLER); } \
    EXPORT void __tsan_write##bytes(void* at) { access<true, 0>(at, bytes, CALLER); } \
    EXPORT void __tsan_volatile_read##bytes(void* at) {                               \
        access<false, ATOMIC>(at, bytes, CALLER);                                     \
    }                                                                                 \
    EXPORT void __tsan_volatile_write##bytes(void* at) { access<true, ATOMIC>(at, bytes, CALLER); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

EXPORT void __tsan_read_range(void* at, size_t bytes) { access<false, 0>(at, bytes, CALLER); }
EXPORT void __tsan_write_range(void* at, size_t bytes) { access<true, 0>(at, bytes, CALLER); }
EXPORT void __tsan_init() { kernels_are_checked = true; }

EXPORT void __ubsan_handle_type_mismatch_v1(void*, void* at) {
    kernel_fault(CALLER, "a misaligned access to " + locate(at));
}
EXPORT void __ubsan_handle_out_of_bounds(void*, void*) {
    kernel_fault(CALLER, "an out-of-bounds index into an array");
}
EXPORT void __ubsan_handle_shift_out_of_bounds(void*, void*, void*) {
    kernel_fault(CALLER, "a shift by too many bits");
}
EXPORT void __ubsan_handle_divrem_overflow(void*, void*, void*) {
    kernel_fault(CALLER, "an integer division by zero");
}

}  // namespace standin
