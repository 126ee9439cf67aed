// Allocation, copies and fills. Bounds are checked when the work runs, which also finds early
// frees.

#include "arena.h"
#include "graphs.h"

namespace standin {

static void mark_written(const Device& device, char* start, size_t bytes) {
    memset(states + offset_of(start), owner_code(device) | WRITTEN, bytes);
}

static Mark enqueue_access(Stream& stream, const char* user, const char* start, size_t bytes,
                           std::function<void()> access) {
    require_device_memory(*stream.device, start, bytes, user);
    return enqueue(stream, [=, device = stream.device, access = std::move(access)] {
        require_device_memory(*device, start, bytes, user);
        if (executes() && bytes) open_device_memory(), access();
        return true;
    });
}

static void require_pinned(const void* start, size_t bytes) {
    if (!holder(pinned, start, bytes))
        fault("a copy overruns its pinned memory, or runs after that was freed");
}

static Status finish(Call& call, Device& device, Mark mark) {
    device.counters.syncs++;
    call.wait_until([&] { return advance(mark); });
    return device.sticky_error;
}

static bool is_allocation(const char* start) {
    return allocations.count(start) && allocations[start].device;
}

EXPORT Status cuMemAlloc_v2(char** start, size_t bytes) {
    WITH_CONTEXT;
    require_no_capture("an allocation");
    if (!bytes) return InvalidValue;
    return (*start = allocate(device, bytes)) ? Success : OutOfMemory;
}

EXPORT Status cuMemAllocAsync(char** start, size_t bytes, void* handle) {
    WITH_STREAM(handle);
    *start = nullptr;
    if (!bytes || (*start = allocate(device, bytes))) return Success;
    // Memory that this stream has freed is its to use again.
    advance(stream.end());
    return (*start = allocate(device, bytes)) ? Success : OutOfMemory;
}

EXPORT Status cuMemFree_v2(char* start) {
    WITH_CONTEXT;
    if (!start) return Success;
    if (!is_allocation(start)) fault("a free of %s", locate(start).c_str());
    synchronize(call, *allocations[start].device);
    release(start);
    return Success;
}

EXPORT Status cuMemFreeAsync(char* start, void* handle) {
    WITH_STREAM(handle);
    if (!start) return Success;
    enqueue(stream, [start] {
        if (!is_allocation(start)) fault("a free of %s", locate(start).c_str());
        return release(start), true;
    });
    return Success;
}

EXPORT Status cuMemGetInfo_v2(size_t* free, size_t* total) {
    WITH_CONTEXT;
    *total = device.capacity;
    *free = device.capacity - std::min(device.capacity, device.counters.bytes_in_use);
    return Success;
}

EXPORT Status cuMemHostAlloc(char** start, size_t bytes, unsigned) {
    WITH_CONTEXT;
    require_no_capture("an allocation");
    void* memory = nullptr;
    if (posix_memalign(&memory, PAGE, std::max<size_t>(bytes, 1))) return OutOfMemory;
    *start = static_cast<char*>(memset(memory, 0xff, bytes));
    pinned[*start] = {bytes, nullptr, "pinned memory"};
    device.counters.allocations++;
    return Success;
}

EXPORT Status cuMemAllocHost_v2(char** start, size_t bytes) {
    return cuMemHostAlloc(start, bytes, 0);
}

EXPORT Status cuMemHostGetDevicePointer_v2(char** address, char* start, unsigned) {
    WITH_CONTEXT;
    *address = start;
    return holder(pinned, start, 0) ? Success : InvalidValue;
}

EXPORT Status cuMemFreeHost(char* start) {
    WITH_CONTEXT;
    if (!pinned.count(start)) fault("a free of %p, which is not pinned memory", start);
    synchronize(call, device);
    pinned.erase(start);
    free(start);
    return Success;
}

// Pinned memory is read when the copy runs, and pageable memory before the call returns.
EXPORT Status cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, void* handle) {
    WITH_STREAM(handle);
    bool is_pinned = holder(pinned, from, 1);
    std::vector<char> staged(from, from + (is_pinned || !executes() ? 0 : bytes));
    device.counters.copies++;
    device.counters.uploaded_bytes += bytes;
    enqueue_access(stream, "a copy from the host", to, bytes,
                   [=, &device, staged = std::move(staged)] {
                       if (is_pinned) require_pinned(from, bytes);
                       memcpy(to, is_pinned ? from : staged.data(), bytes);
                       mark_written(device, to, bytes);
                   });
    return Success;
}

static Status download(char* to, const char* from, size_t bytes, void* handle, bool is_blocking) {
    WITH_STREAM(handle);
    bool is_pinned = holder(pinned, to, 1);
    device.counters.copies++;
    if (!executes()) memset(to, 0, bytes);
    Mark mark = enqueue_access(stream, "a copy to the host", from, bytes, [=] {
        if (is_pinned) require_pinned(to, bytes);
        memcpy(to, from, bytes);
    });
    return is_blocking || !is_pinned ? finish(call, device, mark) : Success;
}

EXPORT Status cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, void* handle) {
    return download(to, from, bytes, handle, false);
}

EXPORT Status cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t bytes, void* handle) {
    WITH_STREAM(handle);
    device.counters.copies++;
    if (to < from + bytes && from < to + bytes && to != from)
        fault("a copy between ranges that overlap");
    enqueue_access(stream, "a copy", to, bytes, [=, &device] {
        require_device_memory(device, from, bytes, "a copy");
        copy_on_device(to, from, bytes);
        count_traffic(from, bytes), count_traffic(to, bytes);
    });
    return Success;
}

Status prepare_memset(Device& device, char* start, uint32_t value, size_t element_bytes,
                      size_t count, Operation& operation) {
    if (element_bytes != 1 && element_bytes != 2 && element_bytes != 4) return InvalidValue;
    if (uintptr_t(start) % element_bytes) return InvalidValue;
    size_t bytes = count * element_bytes;
    auto check = [=, &device] { require_device_memory(device, start, bytes, "a memset"); };
    auto run = [=, &device] {
        check();
        if (!executes() || !bytes) return;
        open_device_memory();
        if (element_bytes == 1) memset(start, value, count);
        if (element_bytes == 2) std::fill_n(reinterpret_cast<uint16_t*>(start), count, value);
        if (element_bytes == 4) std::fill_n(reinterpret_cast<uint32_t*>(start), count, value);
        mark_written(device, start, bytes);
        count_traffic(start, bytes);
    };
    check();
    operation = {&device, nullptr, check, run};
    return Success;
}

template <class T> static Status fill(char* start, T value, size_t count, void* handle) {
    WITH_STREAM(handle);
    Operation operation;
    if (Status status = prepare_memset(device, start, value, sizeof(T), count, operation))
        return status;
    device.counters.memsets++;
    enqueue(stream, [run = std::move(operation.run)] { return run(), true; });
    return Success;
}

EXPORT Status cuMemsetD8Async(char* start, uint8_t value, size_t count, void* handle) {
    return fill(start, value, count, handle);
}
EXPORT Status cuMemsetD32Async(char* start, uint32_t value, size_t count, void* handle) {
    return fill(start, value, count, handle);
}

// These use the default stream. As on a GPU, they may return before the device has the data.
EXPORT Status cuMemsetD8_v2(char* start, uint8_t value, size_t count) {
    return fill(start, value, count, nullptr);
}
EXPORT Status cuMemsetD32_v2(char* start, uint32_t value, size_t count) {
    return fill(start, value, count, nullptr);
}
EXPORT Status cuMemcpyDtoD_v2(char* to, const char* from, size_t bytes) {
    return cuMemcpyDtoDAsync_v2(to, from, bytes, nullptr);
}
EXPORT Status cuMemcpyDtoH_v2(char* to, const char* from, size_t bytes) {
    return download(to, from, bytes, nullptr, true);
}

EXPORT Status cuMemcpyHtoD_v2(char* to, const char* from, size_t bytes) {
    if (Status status = cuMemcpyHtoDAsync_v2(to, from, bytes, nullptr)) return status;
    WITH_STREAM(nullptr);
    Mark mark = stream.end();
    mark.count -= !holder(pinned, from, 1);
    return finish(call, device, mark);
}

}  // namespace standin
