// Barriers, fences and warp-wide operations.
#pragma once

#include "../abi.h"

inline void __syncthreads(int line = __builtin_LINE()) { standin::barrier(false, line); }
inline int __syncthreads_count(int predicate, int line = __builtin_LINE()) {
    return standin::barrier(predicate, line).votes;
}
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
    return standin::barrier(predicate, line).votes != 0;
}
inline int __syncthreads_and(int predicate, int line = __builtin_LINE()) {
    return standin::barrier(!predicate, line).votes == 0;
}
inline void __syncwarp(unsigned mask = ~0u) { standin::warp_op(standin::WarpOp::Sync, mask, 0, 0); }

inline void __threadfence() { standin::fence(); }
inline void __threadfence_system() { standin::fence(); }
inline void __threadfence_block() {}

namespace standin {

template <class T> Bits to_bits(T value) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8);
    if constexpr (sizeof(T) == 4)
        return __builtin_bit_cast(unsigned, value);
    else
        return __builtin_bit_cast(Bits, value);
}

template <class T> T shuffle(unsigned mask, T value, unsigned source_lane) {
    Bits bits = warp_op(WarpOp::Shuffle, mask, to_bits(value), source_lane);
    if constexpr (sizeof(T) == 4)
        return __builtin_bit_cast(T, unsigned(bits));
    else
        return __builtin_bit_cast(T, bits);
}

}  // namespace standin

// Unary plus promotes a narrow integer, as CUDA's overloads do.
template <class T> auto __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return standin::shuffle(mask, +value,
                            (standin::lane_index() & -width) | (source & (width - 1)));
}
template <class T> auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    unsigned lane = standin::lane_index();
    return standin::shuffle(mask, +value, (lane & (width - 1)) >= delta ? lane - delta : lane);
}
template <class T> auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    unsigned lane = standin::lane_index();
    return standin::shuffle(mask, +value,
                            (lane & (width - 1)) + delta < unsigned(width) ? lane + delta : lane);
}
template <class T> auto __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
    unsigned lane = standin::lane_index(), source = lane ^ bits;
    return standin::shuffle(mask, +value, source <= (lane | (width - 1)) ? source : lane);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
    return standin::warp_op(standin::WarpOp::Ballot, mask, predicate != 0, 0);
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }
template <class T> unsigned __match_any_sync(unsigned mask, T value) {
    return standin::warp_op(standin::WarpOp::Match, mask, standin::to_bits(+value), 0);
}

// A GPU promises no convergence, so this is the least that it may answer.
inline unsigned __activemask() { return 1u << standin::lane_index(); }

#define STANDIN_REDUCE(name, op)                                                                 \
    template <class T> T __reduce_##name##_sync(unsigned mask, T value) {                        \
        return T(standin::warp_op(standin::WarpOp::op, mask, static_cast<long long>(value), 0)); \
    }
STANDIN_REDUCE(add, Add)
STANDIN_REDUCE(min, Min)
STANDIN_REDUCE(max, Max)
STANDIN_REDUCE(and, And)
STANDIN_REDUCE(or, Or)
STANDIN_REDUCE(xor, Xor)
#undef STANDIN_REDUCE
