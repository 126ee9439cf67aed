// A trainer's capture of a graph in global mode, which other threads' calls can invalidate.

#include <thread>
#include <utility>

#include "machine.h"

namespace standin {

constexpr int GLOBAL_MODE = 0;

static std::thread::id capturing_thread;
static thread_local int capture_mode = GLOBAL_MODE;

void require_no_capture(const char* function) {
    bool is_elsewhere =
        capturing_thread != std::thread::id() && capturing_thread != std::this_thread::get_id();
    if (is_elsewhere && capture_mode == GLOBAL_MODE)
        fault("%s has invalidated another thread's capture of a graph", function);
}

EXPORT Status cuThreadExchangeStreamCaptureMode(int* mode) {
    if (!current_device()) return InvalidContext;
    std::swap(*mode, capture_mode);
    return Success;
}

// Says whether the calling thread captures. Nothing is recorded.
EXPORT void standin_set_capturing(int, uint64_t is_capturing) {
    Call call;
    capturing_thread = is_capturing ? std::this_thread::get_id() : std::thread::id();
}

}  // namespace standin
