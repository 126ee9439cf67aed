// Atomics. One thread runs at a time, so they need only be volatile, which tells the race check.
// The empty asm keeps g++ from answering a later plain read with the value that it has just stored.
#pragma once

#include "math.h"

#define STANDIN_ATOMIC(name, next)                                  \
    template <class T> T name(T* address, standin::Same<T> value) { \
        volatile T* word = address;                                 \
        T old = *word;                                              \
        *word = next;                                               \
        asm volatile("" ::: "memory");                              \
        return old;                                                 \
    }
STANDIN_ATOMIC(atomicAdd, old + value)
STANDIN_ATOMIC(atomicSub, old - value)
STANDIN_ATOMIC(atomicExch, value)
STANDIN_ATOMIC(atomicMin, min(old, value))
STANDIN_ATOMIC(atomicMax, max(old, value))
STANDIN_ATOMIC(atomicAnd, old& value)
STANDIN_ATOMIC(atomicOr, old | value)
STANDIN_ATOMIC(atomicXor, old ^ value)
STANDIN_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
STANDIN_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
#undef STANDIN_ATOMIC

template <class T> T atomicCAS(T* address, standin::Same<T> expected, standin::Same<T> value) {
    volatile T* word = address;
    T old = *word;
    *word = old == expected ? value : old;
    asm volatile("" ::: "memory");
    return old;
}
