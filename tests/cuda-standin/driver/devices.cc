// Devices and contexts, errors, and the controls that tests call.

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdarg>

#include "arena.h"

namespace standin {

static std::mutex machine_lock;
static std::condition_variable& machine_changed = *new std::condition_variable;
std::atomic<uint64_t> compilations;
static bool is_initialized = false;
static thread_local std::vector<Device*> context_stack;

void fault(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("CUDA stand-in: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    _exit(99);
}

uint64_t setting(const char* name, uint64_t otherwise) {
    const char* text = getenv(name);
    return text ? strtoull(text, nullptr, 10) : otherwise;
}

bool executes() {
    static const bool executes = setting("STANDIN_EXECUTE", 1);
    return executes;
}

Call::Call() : lock(machine_lock) {}

Call::~Call() {
    wait_for_room(*this);
    close_device_memory();
    machine_changed.notify_all();
}

void Call::wait_until(const std::function<bool()>& is_done) {
    std::chrono::seconds patience(setting("STANDIN_HANG_SECONDS", 120));
    auto deadline = std::chrono::steady_clock::now() + patience;
    while (!is_done()) {
        close_device_memory();
        if (machine_changed.wait_until(lock, deadline) == std::cv_status::timeout && !is_done()) {
            fault("a hang: a blocking call has waited %ld s for a collective",
                  long(patience.count()));
        }
    }
}

static std::vector<Device>& devices() {
    static auto& all = *[] {
        auto all = new std::vector<Device>(std::min<uint64_t>(setting("STANDIN_DEVICES", 8), 64));
        for (Device& device : *all) {
            device.ordinal = &device - all->data();
            device.capacity = setting("STANDIN_MEMORY", uint64_t(16) << 30);
            device.streams.push_back(std::make_shared<Stream>());
            device.streams[0]->device = &device;
        }
        return all;
    }();
    return all;
}

int driver_version() { return setting("STANDIN_DRIVER_VERSION", 12040); }
Device& device_at(int ordinal) { return devices().at(ordinal); }
Device* current_device() { return context_stack.empty() ? nullptr : context_stack.back(); }

#define WITH_DEVICE(ordinal)                                       \
    Call call;                                                     \
    if (!is_initialized) return NotInitialized;                    \
    if (size_t(ordinal) >= devices().size()) return InvalidDevice; \
    [[maybe_unused]] Device& device = devices()[ordinal]

template <class T, class Value> static Status give(T* out, Value value) {
    if (!out) return InvalidValue;
    *out = value;
    return Success;
}

EXPORT Status cuInit(unsigned) {
    Call call;
    is_initialized = !devices().empty();
    return is_initialized ? Success : NoDevice;
}

EXPORT Status cuDriverGetVersion(int* version) { return give(version, driver_version()); }

EXPORT Status cuDeviceGetCount(int* count) {
    Call call;
    return is_initialized ? give(count, devices().size()) : NotInitialized;
}

EXPORT Status cuDeviceGet(int* out, int ordinal) {
    WITH_DEVICE(ordinal);
    return give(out, ordinal);
}

EXPORT Status cuDeviceGetName(char* name, int room, int ordinal) {
    WITH_DEVICE(ordinal);
    snprintf(name, room, "Emulated GPU");
    return Success;
}

EXPORT Status cuDeviceTotalMem_v2(size_t* bytes, int ordinal) {
    WITH_DEVICE(ordinal);
    return give(bytes, device.capacity);
}

EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
    WITH_DEVICE(ordinal);
    switch (attribute) {
        case 1:
            return give(value, 1024);  // threads per block
        case 5:
            return give(value, INT32_MAX);  // grid x
        case 6:
        case 7:
            return give(value, 65535);  // grid y and z
        case 8:
            return give(value, 48 << 10);  // shared memory per block
        case 10:
            return give(value, 32);  // warp size
        case 16:
            return give(value, setting("STANDIN_MULTIPROCESSORS", 2));
        case 39:
            return give(value, 2048);  // threads per multiprocessor
        case 75:
            return give(value, ARCHITECTURE / 10);  // compute capability, major
        case 76:
            return give(value, ARCHITECTURE % 10);  // and minor
        case 97:
            return give(value, MAX_DYNAMIC_SHARED);  // shared memory per block, on request
        case 115:
            return give(value, 1);  // memory pools
        default:
            fault("device attribute %d is not emulated; add it to driver/devices.cc", attribute);
    }
}

EXPORT Status cuDevicePrimaryCtxRetain(Device** context, int ordinal) {
    WITH_DEVICE(ordinal);
    device.has_context = true;
    return give(context, &device);
}

EXPORT Status cuDevicePrimaryCtxGetState(int ordinal, unsigned* flags, int* is_active) {
    WITH_DEVICE(ordinal);
    give(flags, 0);
    return give(is_active, device.has_context);
}

EXPORT Status cuDevicePrimaryCtxRelease_v2(int ordinal) {
    WITH_DEVICE(ordinal);
    return Success;
}

EXPORT Status cuCtxGetCurrent(Device** context) { return give(context, current_device()); }

EXPORT Status cuCtxSetCurrent(Device* context) {
    if (!context_stack.empty()) context_stack.pop_back();
    if (context) context_stack.push_back(context);
    return Success;
}

EXPORT Status cuCtxPushCurrent_v2(Device* context) {
    if (!context) return InvalidContext;
    context_stack.push_back(context);
    return Success;
}

EXPORT Status cuCtxPopCurrent_v2(Device** context) {
    if (context_stack.empty()) return InvalidContext;
    give(context, current_device());
    context_stack.pop_back();
    return Success;
}

EXPORT Status cuCtxGetDevice(int* ordinal) {
    return current_device() ? give(ordinal, current_device()->ordinal) : InvalidContext;
}

static std::pair<const char*, const char*> describe(Status status) {
    switch (status) {
        case Success:
            return {"CUDA_SUCCESS", "no error"};
        case InvalidValue:
            return {"CUDA_ERROR_INVALID_VALUE", "invalid argument"};
        case OutOfMemory:
            return {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"};
        case NotInitialized:
            return {"CUDA_ERROR_NOT_INITIALIZED", "initialization error"};
        case NoDevice:
            return {"CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"};
        case InvalidDevice:
            return {"CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"};
        case InvalidImage:
            return {"CUDA_ERROR_INVALID_IMAGE", "device kernel image is invalid"};
        case InvalidContext:
            return {"CUDA_ERROR_INVALID_CONTEXT", "invalid device context"};
        case InvalidPtx:
            return {"CUDA_ERROR_INVALID_PTX", "a PTX JIT compilation failed"};
        case UnsupportedPtxVersion:
            return {"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "the PTX is of an unsupported version"};
        case InvalidHandle:
            return {"CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"};
        case NotFound:
            return {"CUDA_ERROR_NOT_FOUND", "named symbol not found"};
        case NotReady:
            return {"CUDA_ERROR_NOT_READY", "device not ready"};
        case LaunchFailed:
            return {"CUDA_ERROR_LAUNCH_FAILED", "unspecified launch failure"};
    }
    return {};
}

EXPORT Status cuGetErrorName(Status status, const char** text) {
    return (*text = describe(status).first) ? Success : InvalidValue;
}

EXPORT Status cuGetErrorString(Status status, const char** text) {
    return (*text = describe(status).second) ? Success : InvalidValue;
}

EXPORT void standin_counters(int ordinal, Counters* counters) {
    Call call;
    *counters = device_at(ordinal).counters;
    counters->compilations = compilations;
}

EXPORT void standin_set_memory(int ordinal, uint64_t bytes) {
    Call call;
    device_at(ordinal).capacity = bytes;
}

// Makes every later call on the device fail with this code, as after a crash in a kernel.
EXPORT void standin_break_device(int ordinal, uint64_t code) {
    Call call;
    device_at(ordinal).sticky_error = Status(code);
}

}  // namespace standin
