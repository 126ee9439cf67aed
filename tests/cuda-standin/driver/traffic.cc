// How many bytes have moved to and from each allocation, and what each kernel has done.

#include <numeric>
#include <utility>

#include "arena.h"

namespace standin {

static std::pair<uint64_t*, uint64_t*> pages_of(const char* start, size_t bytes) {
    return {page_traffic + offset_of(start) / PAGE,
            page_traffic + offset_of(start + bytes - 1) / PAGE + 1};
}

void collect_traffic(const char* start, const Allocation& allocation) {
    auto [first, end] = pages_of(start, allocation.bytes);
    allocation.device->traffic[allocation.bytes] += std::accumulate(first, end, uint64_t(0));
    std::fill(first, end, 0);
}

// Runs the work that is queued, so that a total covers all that the device has been asked to do.
static Device& caught_up(int ordinal) {
    Device& device = device_at(ordinal);
    for (auto& stream : device.streams) advance(stream->end());
    // A total of zero would pass any test of an upper bound.
    if (!executes() || (device.counters.launches && !kernels_are_checked))
        fault("traffic and steps are only counted when kernels run with their checks");
    return device;
}

EXPORT uint64_t standin_traffic(int ordinal, uint64_t least_allocation_bytes) {
    Call call;
    Device& device = caught_up(ordinal);
    for (auto& [start, allocation] : allocations) {
        if (allocation.device == &device) collect_traffic(start, allocation);
    }
    uint64_t total = 0;
    for (auto [size, bytes] : device.traffic) total += size >= least_allocation_bytes ? bytes : 0;
    return total;
}

EXPORT uint64_t standin_steps(int ordinal) {
    Call call;
    return caught_up(ordinal).steps;
}

static uint64_t total_for(const char* prefix, const std::map<std::string, uint64_t>& by_name) {
    uint64_t total = 0;
    for (auto& [name, count] : by_name) total += name.rfind(prefix, 0) == 0 ? count : 0;
    return total;
}

EXPORT uint64_t standin_kernels_named(int ordinal, const char* prefix) {
    Call call;
    return total_for(prefix, device_at(ordinal).kernels_by_name);
}

EXPORT uint64_t standin_stored_by(int ordinal, const char* prefix) {
    Call call;
    return total_for(prefix, caught_up(ordinal).stored_bytes_by_kernel);
}

}  // namespace standin
