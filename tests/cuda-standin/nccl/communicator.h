// NCCL between the threads of one process.
#pragma once

#include <map>

#include "../driver/machine.h"

namespace standin::nccl {

enum Result {
    Ok = 0,
    CudaError = 1,
    SystemError = 2,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
    InProgress = 7
};
enum Type { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16 };
enum Operator { Sum = 0, Max = 2 };

inline size_t size_of(Type type) { return "\1\1\4\4\10\10\2\4\10\2"[type]; }

struct Operation {
    enum Kind { AllReduce, AllGather, Broadcast, Send, Receive } kind;
    const char* send;
    char* receive;
    size_t count;
    Type type;
    Operator op = Sum;
    // The root of a broadcast.
    int peer = 0;
};

// One rank's part in one collective: a single operation, or a group of sends and receives.
struct Part {
    std::vector<Operation> operations;
    Device* device = nullptr;
    Mark mark = {};
    bool has_arrived = false;
};

struct Collective {
    std::vector<Part> parts;
    bool is_done = false;
};

struct Clique {
    std::vector<Device*> devices;
    // By sequence number.
    std::map<uint64_t, std::shared_ptr<Collective>> collectives;
    size_t finalized = 0;
};

struct Communicator {
    std::shared_ptr<Clique> clique;
    int rank;
    Device* device;
    bool is_blocking;
    // What a non-blocking call has left to do. It is done only when the caller polls.
    std::function<Result()> pending = {};
    int polls_left = 0;
    Result error = Ok;
    uint64_t enqueued = 0, unfinished = 0;
    bool is_aborted = false;
};

// Moves the data, once every rank's stream has come to the collective.
void carry_out(const Collective& collective);

}  // namespace standin::nccl
