#include "arena.h"

#include <signal.h>
#include <sys/mman.h>

#include <utility>

#include "grid.h"

namespace standin {

// Unowned bytes between allocations, where an overrun lands.
constexpr size_t GAP = 16 * PAGE;
// Addresses are used again only after this many bytes, so that a use after free shows.
constexpr size_t QUARANTINE = 64 << 20;

static bool is_open = true;
static struct sigaction previous_action;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

char* reserve(size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) fault("can't reserve %zu bytes of address space", bytes);
    madvise(start, bytes, MADV_DONTDUMP);
    return static_cast<char*>(start);
}

static void on_segfault(int signal, siginfo_t* info, void* context) {
    if (is_in_kernel()) kernel_fault(nullptr, "a wild access to " + locate(info->si_addr));
    if (offset_of(info->si_addr) < ARENA_BYTES) {
        fault("host code touched device memory, %s", locate(info->si_addr).c_str());
    }
    if (previous_action.sa_flags & SA_SIGINFO)
        return previous_action.sa_sigaction(signal, info, context);
    sigaction(signal, &previous_action, nullptr);
}

static void set_open(bool open) {
    [[maybe_unused]] static int installed = [] {
        struct sigaction action = {};
        action.sa_sigaction = on_segfault;
        action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
        return sigaction(SIGSEGV, &action, &previous_action);
    }();
    if (open == is_open) return;
    mprotect(arena + SHARED_BYTES, ARENA_BYTES - SHARED_BYTES,
             open ? PROT_READ | PROT_WRITE : PROT_NONE);
    is_open = open;
}

void open_device_memory() { set_open(true); }

// Closing walks the page tables, which would take most of a long run's time, so later on it
// samples.
void close_device_memory() {
    static uint64_t chances = 0;
    if (is_open && (++chances < 256 || chances % 256 == 0)) set_open(false);
}

const Allocation* holder(const Allocations& among, const void* start, size_t bytes) {
    auto after = among.upper_bound(static_cast<const char*>(start));
    if (after == among.begin()) return nullptr;
    auto& [base, allocation] = *--after;
    size_t offset = static_cast<const char*>(start) - base;
    return bytes <= allocation.bytes && offset <= allocation.bytes - bytes ? &allocation : nullptr;
}

std::string locate(const void* address) {
    auto at = static_cast<const char*>(address);
    if (offset_of(at) >= ARENA_BYTES) {
        char text[64];
        snprintf(text, sizeof text, "%p, which is not device memory", address);
        return text;
    }
    auto near = allocations.upper_bound(at + PAGE);
    if (near == allocations.begin() || (--near, at > near->first + near->second.bytes + GAP / 2)) {
        return "memory that is freed or was never allocated";
    }
    return "byte " + std::to_string(at - near->first) + " of " + near->second.name + " (" +
           std::to_string(near->second.bytes) + " bytes)";
}

void require_device_memory(const Device& device, const void* start, size_t bytes,
                           const char* user) {
    const Allocation* allocation = holder(allocations, start, bytes);
    if (bytes && !(allocation && allocation->device == &device)) {
        fault("%s on device %d is out of bounds: %zu bytes at %s", user, device.ordinal, bytes,
              locate(start).c_str());
    }
}

char* allocate(Device& device, size_t bytes) {
    static char* cursor = arena + SHARED_BYTES + GAP;
    if (device.counters.bytes_in_use > device.capacity ||
        bytes > device.capacity - device.counters.bytes_in_use) {
        return nullptr;
    }
    char* start =
        offset_of(cursor) > SHARED_BYTES + QUARANTINE ? arena + SHARED_BYTES + GAP : cursor;
    for (auto& [base, other] : allocations) {
        if (base >= start + bytes + GAP) break;
        start = std::max(start, arena + round_up(offset_of(base) + other.bytes, PAGE) + GAP);
    }
    if (offset_of(start) + bytes + GAP > ARENA_BYTES) return nullptr;
    cursor = start + round_up(bytes, PAGE) + GAP;
    allocations[start] = {bytes, &device,
                          "an allocation on device " + std::to_string(device.ordinal)};
    device.counters.allocations++;
    device.counters.bytes_in_use += bytes;
    if (executes()) {
        open_device_memory();
        memset(start, 0xff, bytes);  // NaN in every float type
        memset(states + offset_of(start), owner_code(device), bytes);
    }
    return start;
}

void release(char* start) {
    Allocation allocation = allocations.extract(start).mapped();
    collect_traffic(start, allocation);
    allocation.device->counters.bytes_in_use -= allocation.bytes;
    madvise(start, round_up(allocation.bytes, PAGE), MADV_DONTNEED);
    madvise(states + offset_of(start), round_up(allocation.bytes, PAGE), MADV_DONTNEED);
}

void copy_on_device(void* to, const void* from, size_t bytes) {
    memmove(to, from, bytes);
    uint8_t *target = states + offset_of(to), *source = states + offset_of(from);
    for (size_t i = 0; i < bytes; i++) target[i] = (target[i] & ~WRITTEN) | (source[i] & WRITTEN);
}

static void* claim_shared(char* start, size_t bytes, std::string name) {
    memset(start, 0xff, bytes);
    memset(states + offset_of(start), SHARED, bytes);
    allocations[start] = {bytes, nullptr, std::move(name)};
    return start;
}

void* dynamic_shared() { return arena + GAP + 16; }

void set_dynamic_shared(size_t bytes) {
    static size_t previous = 0;
    memset(states + offset_of(dynamic_shared()), 0, std::exchange(previous, bytes));
    claim_shared(static_cast<char*>(dynamic_shared()), bytes, "dynamic shared memory");
}

static SharedVariables* shared_variables;

void set_static_shared(SharedVariables& variables) {
    if (shared_variables == &variables) return;
    if (shared_variables) {
        for (auto& [start, variable] : *shared_variables) {
            memset(states + offset_of(start), 0, variable.bytes);
            allocations.erase(start);
        }
    }
    for (auto& [start, variable] : variables) claim_shared(start, variable.bytes, variable.name);
    shared_variables = &variables;
}

void* static_shared(Size bytes, Size alignment, const char* name) {
    size_t used = 2 * GAP + MAX_DYNAMIC_SHARED;
    if (!shared_variables->empty())
        used = offset_of(shared_variables->back().first) + shared_variables->back().second.bytes;
    char* start = arena + round_up(used, PAGE) + 2 * PAGE + alignment;
    if (offset_of(start) + bytes > SHARED_BYTES)
        fault("the kernels declare too much shared memory in all");
    Allocation variable = {bytes, nullptr, std::string("the shared variable `") + name + "`"};
    shared_variables->emplace_back(start, variable);
    return claim_shared(start, bytes, variable.name);
}

}  // namespace standin
