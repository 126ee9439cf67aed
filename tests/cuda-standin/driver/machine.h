// The emulated machine: devices, their memory and their streams. One lock guards all of it.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "../abi.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

// libnccl.so.2 and libnvrtc.so.12 are written against this header too.
#pragma GCC visibility push(default)
namespace standin {

// No real GPU has compute capability 8.1, so a real NVRTC in the same process is passed over.
constexpr int ARCHITECTURE = 81;
// A "cubin" is this, and then the path of a shared object if kernels run.
constexpr char CUBIN_MAGIC[] = "stand-in cubin:";

enum Status : int {
    Success = 0,
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidImage = 200,
    InvalidContext = 201,
    InvalidPtx = 218,
    UnsupportedPtxVersion = 222,
    InvalidHandle = 400,
    NotFound = 500,
    NotReady = 600,
    LaunchFailed = 719,
};

// support.rs has the same fields in the same order.
struct Counters {
    uint64_t launches, syncs, device_syncs, queries, allocations, copies, memsets, collectives,
        bytes_in_use, compilations, kernels, graph_launches, instantiations, uploaded_bytes;
};

extern std::atomic<uint64_t> compilations;

struct Stream;

// The point in a stream after its first `count` pieces of work.
struct Mark {
    std::shared_ptr<Stream> stream;
    uint64_t count = 0;
};

// Also its primary context, which is the only one.
struct Device {
    int ordinal = 0;
    uint64_t capacity = 0;
    Counters counters = {};
    // Bytes moved, by the size of their allocation.
    std::map<size_t, uint64_t> traffic;
    uint64_t steps = 0;
    Status sticky_error = Success;
    bool has_context = false;
    // The first is the legacy default stream.
    std::vector<std::shared_ptr<Stream>> streams;
    std::map<std::string, uint64_t> kernels_by_name, stored_bytes_by_kernel;

    void count_kernel(const char* name) { counters.kernels++, kernels_by_name[name]++; }
};

// Returns false if it can't finish yet, and is then called again later.
using Work = std::function<bool()>;

struct Stream : std::enable_shared_from_this<Stream> {
    Device* device = nullptr;
    bool joins_default_stream = false, is_advancing = false, is_destroyed = false;
    std::deque<Work> queue;
    uint64_t finished = 0;

    Mark end() { return {shared_from_this(), finished + queue.size()}; }
};

// Held for the length of each call into the libraries. A call that has overfilled a stream's queue
// waits for room before it returns.
struct Call {
    Call();
    ~Call();
    // Lets other threads in until `is_done`. A wait that never ends is a fault.
    void wait_until(const std::function<bool()>& is_done);

    std::unique_lock<std::mutex> lock;
};

// Reports a bug in the code under test, and ends the process with status 99.
[[noreturn, gnu::format(printf, 1, 2)]] void fault(const char* format, ...);
uint64_t setting(const char* name, uint64_t otherwise);
// False in the mode that only counts.
bool executes();

int driver_version();
Device& device_at(int ordinal);
Device* current_device();
// Null unless the handle is a live stream, or a default stream of the current device.
Stream* find_stream(void* handle);
Mark enqueue(Stream& stream, Work work);
// Runs what the mark depends on and nothing else. Returns whether the mark was reached.
bool advance(const Mark& mark);
void synchronize(Call& call, Device& device);
void wait_for_room(Call& call);
// For the calls that a capture forbids: queries, waits, and those that allocate, free or load.
void require_no_capture(const char* function);

// Faults unless the range lies in one live allocation of the device.
void require_device_memory(const Device& device, const void* start, size_t bytes, const char* user);
// Device memory is unreadable, except from this call to the end of the current `Call`.
void open_device_memory();
void close_device_memory();
void copy_on_device(void* to, const void* from, size_t bytes);

}  // namespace standin
#pragma GCC visibility pop

// Opens a driver function that needs a current context, as `device`.
#define WITH_CONTEXT                              \
    Call call;                                    \
    if (!current_device()) return InvalidContext; \
    Device& device = *current_device();           \
    if (device.sticky_error) return device.sticky_error

// The same, for one that takes a stream's handle, as `stream`.
#define WITH_STREAM(handle)                                                                   \
    WITH_CONTEXT;                                                                             \
    if (!find_stream(handle) || find_stream(handle)->device != &device) return InvalidHandle; \
    Stream& stream = *find_stream(handle)
