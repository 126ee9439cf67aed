// One reserved range holds shared memory and every device's memory, so a shadow is an offset away.
#pragma once

#include <map>

#include "machine.h"

namespace standin {

constexpr size_t PAGE = 4096;
constexpr size_t ARENA_BYTES = size_t(256) << 30;
// The arena starts with the dynamic shared memory, and then the static.
constexpr size_t MAX_DYNAMIC_SHARED = 163 << 10;
constexpr size_t SHARED_BYTES = 64 << 20;

// The state of a byte: 0 if it is no one's, or else its owner, with WRITTEN once it has a value.
constexpr uint8_t WRITTEN = 1, SHARED = 0xfe;
inline uint8_t owner_code(const Device& device) { return 2 * (device.ordinal + 1); }

struct Allocation {
    size_t bytes;
    // Null for shared memory and for pinned host memory.
    Device* device;
    std::string name;
};

using Allocations = std::map<const char*, Allocation>;

// The `__shared__` variables of one shared object, in the order of their addresses.
using SharedVariables = std::vector<std::pair<char*, Allocation>>;

char* reserve(size_t bytes);
inline char* const arena = reserve(ARENA_BYTES);
inline uint8_t* const states = reinterpret_cast<uint8_t*>(reserve(ARENA_BYTES));
// Bytes moved to and from each page. No two allocations share a page.
inline uint64_t* const page_traffic =
    reinterpret_cast<uint64_t*>(reserve(ARENA_BYTES / PAGE * sizeof(uint64_t)));
// Whether the kernels call the hooks in checks.cc.
inline bool kernels_are_checked = false;
// Never destroyed, because threads may still call in while the process exits.
inline Allocations& allocations = *new Allocations;
inline Allocations& pinned = *new Allocations;

inline size_t offset_of(const void* address) { return uintptr_t(address) - uintptr_t(arena); }
// The allocation that holds the whole range, or null.
const Allocation* holder(const Allocations& among, const void* start, size_t bytes);
// Where an address is, in words.
std::string locate(const void* address);

char* allocate(Device& device, size_t bytes);
void release(char* start);
void set_dynamic_shared(size_t bytes);
// One kernel runs at a time, so all shared objects keep their variables in the same range.
void set_static_shared(SharedVariables& variables);

inline void count_traffic(const void* start, size_t bytes) {
    page_traffic[offset_of(start) / PAGE] += bytes;
}
// Moves what an allocation's pages have counted to its device's totals.
void collect_traffic(const char* start, const Allocation& allocation);

}  // namespace standin
