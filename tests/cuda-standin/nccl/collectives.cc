#include <algorithm>

#include "../halves.h"
#include "communicator.h"

namespace standin::nccl {

template <class T> static T combine(T x, T y, Operator op) {
    if (op == Max) return x > y || y != y ? x : y;
    if constexpr (std::is_integral_v<T>)
        return T(uint64_t(x) + uint64_t(y));
    else
        return x + y;
}

template <class T, class Combine>
static void accumulate(char* total, const Operation& from, Combine combine) {
    auto to = reinterpret_cast<T*>(total);
    std::transform(to, to + from.count, reinterpret_cast<const T*>(from.send), to,
                   [&](T x, T y) { return combine(x, y, from.op); });
}

// Halves are rounded at each hop, as in a ring.
static void accumulate(char* total, const Operation& from) {
    using Half = unsigned short;
    switch (from.type) {
        case I8:
            return accumulate<int8_t>(total, from, combine<int8_t>);
        case U8:
            return accumulate<uint8_t>(total, from, combine<uint8_t>);
        case I32:
            return accumulate<int32_t>(total, from, combine<int32_t>);
        case U32:
            return accumulate<uint32_t>(total, from, combine<uint32_t>);
        case I64:
            return accumulate<int64_t>(total, from, combine<int64_t>);
        case U64:
            return accumulate<uint64_t>(total, from, combine<uint64_t>);
        case F32:
            return accumulate<float>(total, from, combine<float>);
        case F64:
            return accumulate<double>(total, from, combine<double>);
        case F16:
            return accumulate<Half>(total, from, [](Half x, Half y, Operator op) {
                return to_f16(combine(from_f16(x), from_f16(y), op));
            });
        case BF16:
            return accumulate<Half>(total, from, [](Half x, Half y, Operator op) {
                return to_bf16(combine(from_bf16(x), from_bf16(y), op));
            });
    }
}

static void copy(const Part& to_rank, char* to, const Part& from_rank, const char* from,
                 size_t bytes) {
    require_device_memory(*to_rank.device, to, bytes, "an NCCL receive buffer");
    require_device_memory(*from_rank.device, from, bytes, "an NCCL send buffer");
    if (executes() && bytes) copy_on_device(to, from, bytes);
}

static std::vector<Operation> with_peer(const Part& part, Operation::Kind kind, size_t peer) {
    std::vector<Operation> found;
    for (const Operation& operation : part.operations) {
        if (operation.kind < Operation::Send)
            fault("ranks disagree on a collective, which NCCL leaves undefined");
        if (operation.kind == kind && size_t(operation.peer) == peer) found.push_back(operation);
    }
    return found;
}

static void exchange_pairs(const std::vector<Part>& parts) {
    for (size_t from = 0; from < parts.size(); from++) {
        for (size_t to = 0; to < parts.size(); to++) {
            auto sends = with_peer(parts[from], Operation::Send, to),
                 receives = with_peer(parts[to], Operation::Receive, from);
            auto match = [](auto& x, auto& y) { return x.count == y.count && x.type == y.type; };
            if (!std::equal(sends.begin(), sends.end(), receives.begin(), receives.end(), match)) {
                fault(
                    "ranks disagree on what rank %zu sends to rank %zu, which NCCL leaves "
                    "undefined",
                    from, to);
            }
            for (size_t i = 0; i < sends.size(); i++) {
                copy(parts[to], receives[i].receive, parts[from], sends[i].send,
                     sends[i].count * size_of(sends[i].type));
            }
        }
    }
}

void carry_out(const Collective& collective) {
    auto& parts = collective.parts;
    const Operation& first = parts[0].operations[0];
    size_t bytes = first.count * size_of(first.type);
    open_device_memory();
    if (first.kind >= Operation::Send) return exchange_pairs(parts);
    for (const Part& part : parts) {
        const Operation& own = part.operations[0];
        if (own.kind != first.kind || own.count != first.count || own.type != first.type ||
            own.op != first.op || own.peer != first.peer) {
            fault("ranks disagree on a collective, which NCCL leaves undefined");
        }
    }
    for (size_t rank = 0; rank < parts.size(); rank++) {
        const Part& part = parts[rank];
        const Operation& own = part.operations[0];
        if (first.kind == Operation::Broadcast) {
            copy(part, own.receive, parts[first.peer], parts[first.peer].operations[0].send, bytes);
        } else if (first.kind == Operation::AllGather) {
            for (const Part& to : parts)
                copy(to, to.operations[0].receive + rank * bytes, part, own.send, bytes);
        } else if (rank == 0) {
            copy(part, own.receive, part, own.send, bytes);
        } else {
            require_device_memory(*part.device, own.send, bytes, "an NCCL send buffer");
            if (executes()) accumulate(first.receive, own);
        }
    }
    if (first.kind != Operation::AllReduce) return;
    for (const Part& part : parts)
        copy(part, part.operations[0].receive, parts[0], first.receive, bytes);
}

}  // namespace standin::nccl
