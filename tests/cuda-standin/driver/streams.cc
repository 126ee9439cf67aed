// Streams and events. Work runs as late as CUDA allows, so a missing wait gives a wrong answer.

#include <algorithm>
#include <chrono>
#include <set>
#include <utility>

#include "machine.h"

namespace standin {

using Clock = std::chrono::steady_clock;

struct Event {
    Device* device;
    bool is_timed;
    Mark mark = {};
    std::shared_ptr<Clock::time_point> time = {};
};

constexpr unsigned NON_BLOCKING = 1, DISABLE_TIMING = 2;

static std::set<void*>& live_streams = *new std::set<void*>;
static std::set<Event*>& live_events = *new std::set<Event*>;
// What a stream must reach before this thread's call may return.
static thread_local Mark room;

Stream* find_stream(void* handle) {
    if (uintptr_t(handle) <= 1)
        return current_device() ? current_device()->streams[0].get() : nullptr;
    return live_streams.count(handle) ? static_cast<Stream*>(handle) : nullptr;
}

bool advance(const Mark& mark) {
    if (!mark.stream) return true;
    // Work that has finished may hold the last other reference.
    std::shared_ptr<Stream> stream = mark.stream;
    uint64_t count = mark.count;
    if (!stream->is_advancing) {
        stream->is_advancing = true;
        while (stream->finished < count &&
               (stream->device->sticky_error || stream->queue.front()())) {
            stream->queue.pop_front();
            stream->finished++;
        }
        stream->is_advancing = false;
    }
    return stream->finished >= count;
}

static void follow(Stream& stream, Mark mark) {
    if (mark.stream && mark.stream->finished < mark.count)
        stream.queue.push_back([mark] { return advance(mark); });
}

static void join_implicitly(Stream& stream) {
    auto& streams = stream.device->streams;
    if (stream.joins_default_stream) follow(stream, streams[0]->end());
    if (&stream != streams[0].get()) return;
    for (auto& other : streams) {
        if (other->joins_default_stream) follow(stream, other->end());
    }
}

Mark enqueue(Stream& stream, Work work) {
    // A real queue is about this deep, and makes the caller wait beyond it.
    static const size_t depth = setting("STANDIN_QUEUE_DEPTH", 1024);
    if (stream.queue.size() >= depth)
        advance({stream.shared_from_this(), stream.end().count - depth / 2});
    if (stream.queue.size() >= depth)
        room = {stream.shared_from_this(), stream.end().count - depth + 1};
    join_implicitly(stream);
    stream.queue.push_back(std::move(work));
    return stream.end();
}

void wait_for_room(Call& call) {
    if (room.stream) call.wait_until([mark = std::exchange(room, {})] { return advance(mark); });
}

void synchronize(Call& call, Device& device) {
    require_no_capture("a wait for the device");
    std::vector<Mark> ends;
    for (auto& stream : device.streams) ends.push_back(stream->end());
    // The newest first, which is the order least likely to hide a missing wait.
    call.wait_until(
        [&] { return size_t(std::count_if(ends.rbegin(), ends.rend(), advance)) == ends.size(); });
    device.counters.device_syncs++;
}

static Status wait_for(Call& call, Device& device, Mark mark) {
    require_no_capture("a wait");
    device.counters.syncs++;
    call.wait_until([&] { return advance(mark); });
    return device.sticky_error;
}

static Status query(Device& device, const Mark& mark) {
    require_no_capture("a query");
    device.counters.queries++;
    return advance(mark) ? device.sticky_error : NotReady;
}

EXPORT Status cuCtxSynchronize() {
    WITH_CONTEXT;
    synchronize(call, device);
    return device.sticky_error;
}

EXPORT Status cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    WITH_CONTEXT;
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return Success;
}

EXPORT Status cuStreamCreate(void** handle, unsigned flags) {
    WITH_CONTEXT;
    auto is_spent = [](auto& stream) { return stream->is_destroyed && stream->queue.empty(); };
    device.streams.erase(std::remove_if(device.streams.begin(), device.streams.end(), is_spent),
                         device.streams.end());
    auto& stream = device.streams.emplace_back(std::make_shared<Stream>());
    stream->device = &device;
    stream->joins_default_stream = !(flags & NON_BLOCKING);
    live_streams.insert(*handle = stream.get());
    return Success;
}

EXPORT Status cuStreamCreateWithPriority(void** handle, unsigned flags, int) {
    return cuStreamCreate(handle, flags);
}

EXPORT Status cuStreamDestroy_v2(void* handle) {
    Call call;
    if (!live_streams.erase(handle)) return InvalidHandle;
    static_cast<Stream*>(handle)->is_destroyed = true;
    return Success;
}

EXPORT Status cuStreamGetCtx(void* handle, Device** context) {
    Call call;
    if (!find_stream(handle)) return InvalidHandle;
    *context = find_stream(handle)->device;
    return Success;
}

EXPORT Status cuStreamSynchronize(void* handle) {
    WITH_STREAM(handle);
    join_implicitly(stream);
    return wait_for(call, device, stream.end());
}

EXPORT Status cuStreamQuery(void* handle) {
    WITH_STREAM(handle);
    return query(device, stream.end());
}

EXPORT Status cuStreamWaitEvent(void* handle, Event* event, unsigned) {
    WITH_STREAM(handle);
    if (!live_events.count(event)) return InvalidHandle;
    follow(stream, event->mark);
    return Success;
}

EXPORT Status cuEventCreate(Event** event, unsigned flags) {
    WITH_CONTEXT;
    live_events.insert(*event = new Event{&device, !(flags & DISABLE_TIMING)});
    return Success;
}

EXPORT Status cuEventDestroy_v2(Event* event) {
    Call call;
    if (!live_events.erase(event)) return InvalidHandle;
    delete event;
    return Success;
}

EXPORT Status cuEventRecord(Event* event, void* handle) {
    WITH_STREAM(handle);
    if (!live_events.count(event) || event->device != &device) return InvalidHandle;
    auto time = event->time = std::make_shared<Clock::time_point>();
    event->mark = enqueue(stream, [time] { return *time = Clock::now(), true; });
    return Success;
}

EXPORT Status cuEventSynchronize(Event* event) {
    Call call;
    return live_events.count(event) ? wait_for(call, *event->device, event->mark) : InvalidHandle;
}

EXPORT Status cuEventQuery(Event* event) {
    Call call;
    return live_events.count(event) ? query(*event->device, event->mark) : InvalidHandle;
}

EXPORT Status cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    Call call;
    for (Event* event : {start, end}) {
        if (!live_events.count(event) || !event->is_timed || !event->time) return InvalidHandle;
        if (event->mark.stream->finished < event->mark.count) return NotReady;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return Success;
}

// Holds a stream up for as long as the flag is set, as a collective with an absent peer does.
EXPORT void standin_stall_stream(void* handle, const bool* is_stalled) {
    Call call;
    enqueue(*find_stream(handle), [is_stalled] { return !*is_stalled; });
}

}  // namespace standin
