// CUDA C++ for the host's compiler. The stand-in for NVRTC puts this before the kernels' source.
#pragma once

#include <math.h>

#include <cstddef>
#include <utility>

#define __device__
#define __global__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, blocks)
#define __align__(bytes) alignas(bytes)
// Blocks run one after another.
#define __shared__ static

struct Index {
    unsigned x;
};

struct Entry {
    size_t count;
    const size_t *sizes;
    void (*call)(void **arguments);
};

extern "C" {
extern Index threadIdx, blockIdx, gridDim;
void __syncthreads();
void __syncwarp();
float __shfl_xor_sync(unsigned lanes, float value, int distance);
}

__forceinline__ float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
__forceinline__ unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
__forceinline__ float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? 0.f * a : a / b; }

// Calls a kernel as the driver does: each parameter takes as many bytes from its argument as its type has.
template <auto kernel> struct Export;
template <class... Parameters, void (*kernel)(Parameters...)> struct Export<kernel> {
    static constexpr size_t sizes[] = {sizeof(Parameters)...};

    template <size_t... I> static void spread(void **arguments, std::index_sequence<I...>) {
        kernel(*static_cast<Parameters *>(arguments[I])...);
    }

    static void call(void **arguments) { spread(arguments, std::index_sequence_for<Parameters...>{}); }
    static constexpr Entry entry = {sizeof...(Parameters), sizes, call};
};
