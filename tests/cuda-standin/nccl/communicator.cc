// NCCL's entry points. A rank is never told that a peer has gone, which is the worst that NCCL
// does.

#include "communicator.h"

#include <algorithm>
#include <set>
#include <utility>

namespace standin::nccl {

struct UniqueId {
    char bytes[128];
};
struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

struct Group {
    int depth = 0;
    Communicator* communicator = nullptr;
    Stream* stream = nullptr;
    std::vector<Operation> operations = {};
};

static auto& cliques = *new std::map<std::string, std::shared_ptr<Clique>>;
static auto& communicators = *new std::map<Communicator*, std::shared_ptr<Communicator>>;
static thread_local Group group;
static bool endings_block = false;

struct Launched {
    std::shared_ptr<Communicator> communicator;
    std::shared_ptr<Collective> collective;
};
// Each device's unfinished collectives, in the order of their launches.
static auto& launched = *new std::map<Device*, std::vector<Launched>>;

static int version() { return setting("STANDIN_NCCL_VERSION", 22602); }

static Communicator& live(Communicator* handle) {
    if (!communicators.count(handle))
        fault("a use of an NCCL communicator that was aborted or destroyed");
    return *handle;
}

static Result defer(Communicator& communicator, std::function<Result()> rest) {
    communicator.pending = std::move(rest);
    communicator.polls_left = 1;
    return InProgress;
}

static Result readiness(const Clique& clique) {
    auto& devices = clique.devices;
    if (std::count(devices.begin(), devices.end(), nullptr)) return InProgress;
    bool shares_a_device = std::set(devices.begin(), devices.end()).size() < devices.size();
    return shares_a_device ? InvalidUsage : Ok;
}

// NCCL runs one communicator's collectives in the order of their launches, on whichever streams.
// Between communicators it does so only when asked, and otherwise they can deadlock.
static bool has_its_turn(Communicator& communicator, Collective& collective) {
    static const bool is_checked = setting("STANDIN_NCCL_CHECK_ORDER", 0);
    static const bool is_implicit = version() >= 22600 && setting("NCCL_LAUNCH_ORDER_IMPLICIT", 0);
    for (auto& [other, earlier] : launched[communicator.device]) {
        if (earlier.get() == &collective) break;
        if (other->is_aborted || earlier->is_done) continue;
        if (other.get() == &communicator || is_implicit) {
            if (!advance(earlier->parts[other->rank].mark)) return false;
        } else if (is_checked) {
            fault("a collective can start before an earlier one of another NCCL communicator");
        }
    }
    return true;
}

static bool take_part(Communicator& communicator, Collective& collective) {
    if (communicator.is_aborted) return true;
    if (!collective.is_done && !has_its_turn(communicator, collective)) return false;
    collective.parts[communicator.rank].has_arrived = true;
    for (Part& part : collective.parts) {
        if (!part.has_arrived) advance(part.mark);
    }
    auto has_arrived = [](Part& part) { return part.has_arrived; };
    if (!collective.is_done &&
        std::all_of(collective.parts.begin(), collective.parts.end(), has_arrived)) {
        carry_out(collective);
        collective.is_done = true;
    }
    communicator.unfinished -= collective.is_done;
    return collective.is_done;
}

static Result launch(Communicator& communicator, Stream& stream,
                     std::vector<Operation> operations) {
    Clique& clique = *communicator.clique;
    for (auto old = clique.collectives.begin();
         old != clique.collectives.end() && old->second->is_done;) {
        old = clique.collectives.erase(old);
    }
    auto& collective = clique.collectives[communicator.enqueued++];
    if (!collective)
        collective =
            std::make_shared<Collective>(Collective{std::vector<Part>(clique.devices.size())});
    auto& order = launched[communicator.device];
    auto is_over = [](Launched& old) {
        return old.communicator->is_aborted || old.collective->is_done;
    };
    order.erase(std::remove_if(order.begin(), order.end(), is_over), order.end());
    order.push_back({communicators[&communicator], collective});
    communicator.unfinished++;
    communicator.device->counters.collectives++;
    Mark mark = enqueue(stream, [owner = communicators[&communicator], collective] {
        return take_part(*owner, *collective);
    });
    collective->parts[communicator.rank] = {std::move(operations), communicator.device, mark};
    return Ok;
}

static Result submit() {
    Group closed = std::exchange(group, {});
    if (closed.operations.empty()) return Ok;
    auto rest = [closed] {
        return launch(*closed.communicator, *closed.stream, closed.operations);
    };
    return closed.communicator->is_blocking ? rest() : defer(*closed.communicator, rest);
}

static Result add(Operation operation, Communicator* handle, void* stream_handle) {
    Call call;
    Communicator& communicator = live(handle);
    if (communicator.pending) fault("an NCCL call while the last one is in progress");
    if (communicator.error) return communicator.error;
    Stream* stream = find_stream(stream_handle);
    if (!stream || stream->device != communicator.device || stream->device->sticky_error)
        return CudaError;
    if (unsigned(operation.type) > BF16 ||
        size_t(operation.peer) >= communicator.clique->devices.size())
        return InvalidArgument;
    if (operation.op != Sum && operation.op != Max)
        fault("NCCL operator %d is not emulated", operation.op);
    if ((uintptr_t(operation.send) | uintptr_t(operation.receive)) % size_of(operation.type))
        fault("a misaligned NCCL buffer");
    if (group.communicator && (operation.kind < Operation::Send || group.communicator != handle ||
                               group.stream != stream)) {
        fault("only groups of sends and receives, on one communicator and stream, are emulated");
    }
    group.communicator = handle;
    group.stream = stream;
    group.operations.push_back(operation);
    return group.depth ? Ok : submit();
}

EXPORT Result ncclGetVersion(int* code) { return *code = version(), Ok; }

EXPORT Result ncclGetUniqueId(UniqueId* id) {
    Call call;
    *id = {};
    snprintf(id->bytes, sizeof id->bytes, "clique %zu", cliques.size());
    cliques[id->bytes] = std::make_shared<Clique>();
    return Ok;
}

EXPORT Result ncclCommInitRankConfig(Communicator** handle, int size, UniqueId id, int rank,
                                     const Config* config) {
    Call call;
    id.bytes[sizeof id.bytes - 1] = 0;
    if (!current_device()) return CudaError;
    if (rank < 0 || rank >= size || (config && config->magic != 0xcafebeef)) return InvalidArgument;
    if (!cliques.count(id.bytes)) return SystemError;
    auto clique = cliques[id.bytes];
    if (clique->devices.empty()) clique->devices.resize(size);
    if (clique->devices.size() != size_t(size) || clique->devices[rank]) return InvalidUsage;
    clique->devices[rank] = current_device();
    auto communicator = std::make_shared<Communicator>(
        Communicator{clique, rank, current_device(), !config || config->blocking});
    communicators[*handle = communicator.get()] = communicator;
    if (!communicator->is_blocking)
        return defer(*communicator, [clique] { return readiness(*clique); });
    call.wait_until([&] { return readiness(*clique) != InProgress; });
    return readiness(*clique);
}

EXPORT Result ncclCommGetAsyncError(Communicator* handle, Result* state) {
    Call call;
    Communicator& communicator = live(handle);
    if (communicator.pending && !communicator.error) {
        if (communicator.polls_left) return communicator.polls_left--, *state = InProgress, Ok;
        if ((*state = communicator.pending()) == InProgress) return Ok;
        communicator.pending = nullptr;
        communicator.error = *state;
    }
    return *state = communicator.error, Ok;
}

EXPORT Result ncclCommAbort(Communicator* handle) {
    Call call;
    live(handle).is_aborted = true;
    // Its peers can no longer finish what it has not.
    for (auto& [number, collective] : handle->clique->collectives)
        collective->parts[handle->rank].has_arrived = false;
    communicators.erase(handle);
    call.wait_until([] { return !endings_block; });
    return Ok;
}

// As slow as NCCL may be: it ends only when every rank has called it.
EXPORT Result ncclCommFinalize(Communicator* handle) {
    Call call;
    Communicator& communicator = live(handle);
    if (communicator.pending) fault("an NCCL call while the last one is in progress");
    auto clique = communicator.clique;
    clique->finalized++;
    auto rest = [clique] { return clique->finalized < clique->devices.size() ? InProgress : Ok; };
    if (!communicator.is_blocking) return defer(communicator, rest);
    call.wait_until([&] { return rest() == Ok; });
    return Ok;
}

EXPORT Result ncclCommDestroy(Communicator* handle) {
    Call call;
    if (live(handle).unfinished) synchronize(call, *handle->device);
    communicators.erase(handle);
    call.wait_until([] { return !endings_block; });
    return Ok;
}

EXPORT Result ncclGroupStart() { return group.depth++, Ok; }

EXPORT Result ncclGroupEnd() {
    Call call;
    return !group.depth ? InvalidUsage : --group.depth ? Ok : submit();
}

EXPORT Result ncclAllReduce(const char* send, char* receive, size_t count, Type type, Operator op,
                            Communicator* handle, void* stream) {
    return add({Operation::AllReduce, send, receive, count, type, op}, handle, stream);
}

EXPORT Result ncclAllGather(const char* send, char* receive, size_t count, Type type,
                            Communicator* handle, void* stream) {
    return add({Operation::AllGather, send, receive, count, type}, handle, stream);
}

EXPORT Result ncclBroadcast(const char* send, char* receive, size_t count, Type type, int root,
                            Communicator* handle, void* stream) {
    return add({Operation::Broadcast, send, receive, count, type, Sum, root}, handle, stream);
}

EXPORT Result ncclSend(const char* send, size_t count, Type type, int peer, Communicator* handle,
                       void* stream) {
    return add({Operation::Send, send, nullptr, count, type, Sum, peer}, handle, stream);
}

EXPORT Result ncclRecv(char* receive, size_t count, Type type, int peer, Communicator* handle,
                       void* stream) {
    return add({Operation::Receive, nullptr, receive, count, type, Sum, peer}, handle, stream);
}

EXPORT const char* ncclGetErrorString(Result result) {
    switch (result) {
        case Ok:
            return "no error";
        case CudaError:
            return "unhandled cuda error";
        case SystemError:
            return "unhandled system error";
        case InvalidArgument:
            return "invalid argument";
        case InvalidUsage:
            return "invalid usage";
        case RemoteError:
            return "remote process exited or there was a network error";
        case InProgress:
            return "NCCL operation in progress";
    }
    return "unknown result code";
}

EXPORT const char* ncclGetLastError(Communicator*) { return ""; }

// From now on, an abort or a destroy does its work and never returns, as behind a stuck kernel.
EXPORT void standin_block_endings() {
    Call call;
    endings_block = true;
}

// Gives a device's communicators the error of a lost connection.
EXPORT void standin_break_link(int ordinal) {
    Call call;
    for (auto& [handle, communicator] : communicators) {
        if (communicator->device->ordinal == ordinal) communicator->error = RemoteError;
    }
}

}  // namespace standin::nccl
