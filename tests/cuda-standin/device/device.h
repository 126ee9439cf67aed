// The part of CUDA C++ that NVRTC gives a kernel with no #include, for g++.
#pragma once

#include "../abi.h"
#include "atomics.h"
#include "math.h"
#include "ptx.h"
#include "sync.h"
#include "vectors.h"

// translate.py finds kernels and shared memory by these marks, after preprocessing.
#define __global__ __standin_kernel__
#define __shared__ __standin_shared__
#define __launch_bounds__(threads, ...) __standin_bounds__(threads)

#define __CUDA_ARCH__ 800
#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : ::standin::trap())

#define threadIdx (::standin::thread_index())
#define blockIdx (::standin::block_index())
#define blockDim (::standin::block_size())
#define gridDim (::standin::grid_size())

using size_t = standin::Size;
using ptrdiff_t = __PTRDIFF_TYPE__;
constexpr int warpSize = 32;

[[noreturn]] inline void __trap() { standin::trap(); }
extern "C" int printf(const char* format, ...);
#define memcpy __builtin_memcpy
#define memset __builtin_memset

template <class T> T __ldg(const T* from) { return *from; }
template <class T> T __ldca(const T* from) { return *from; }
template <class T> T __ldcg(const T* from) { return *from; }
template <class T> T __ldcs(const T* from) { return *from; }
template <class T> T __ldlu(const T* from) { return *from; }
template <class T> void __stcg(T* to, standin::Same<T> value) { *to = value; }
template <class T> void __stcs(T* to, standin::Same<T> value) { *to = value; }
template <class T> void __stwb(T* to, standin::Same<T> value) { *to = value; }
template <class T> void __stwt(T* to, standin::Same<T> value) { *to = value; }

namespace standin {

// One `__shared__` variable. It gets the alignment that it asks for and no more.
template <class T> T& shared(Size alignment, const char* name) {
    return *static_cast<T*>(static_shared(sizeof(T), alignment, name));
}

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;

template <auto function> struct Registration;

template <class... Arguments, void (*function)(Arguments...)> struct Registration<function> {
    explicit Registration(const char* name, unsigned max_threads) {
        static const Parameter parameters[] = {{sizeof(Arguments), is_pointer<Arguments>}..., {}};
        register_kernel({name, max_threads, sizeof...(Arguments), parameters,
                         run<__integer_pack(sizeof...(Arguments))...>});
    }

    template <Size... position> [[gnu::no_sanitize("thread")]] static void run(void** arguments) {
        function(*static_cast<Arguments*>(arguments[position])...);
    }
};

}  // namespace standin
