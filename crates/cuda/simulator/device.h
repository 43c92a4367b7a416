// CUDA C++ for the host's compiler. The stand-in for NVRTC puts this before a kernel's source. It includes no header,
// since every instance of a kernel is compiled by itself.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
// Blocks run one after another.
#define __shared__ static

struct Index {
    unsigned x, y, z;
};

struct Entry {
    unsigned long count;
    const unsigned long *sizes;
    void (*call)(void **arguments);
};

#pragma GCC visibility push(default)
extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
// The block's dynamic shared memory.
extern char shared_bytes[];
void __syncthreads();
float __shfl_xor_sync(unsigned lanes, float value, int distance);
// These are the PTX instructions of the same names, for 16-bit elements.
void ldmatrix_x4(unsigned *registers, const void *row, bool transposed);
void mma_m16n8k16(float *sums, const unsigned *a, unsigned b_low, unsigned b_high);
float expf(float) noexcept, logf(float) noexcept, sqrtf(float) noexcept, erff(float) noexcept;
float tanhf(float) noexcept, log1pf(float) noexcept;
float fabsf(float) noexcept, fminf(float, float) noexcept, fmaxf(float, float) noexcept;
}
#pragma GCC visibility pop

__forceinline__ float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
__forceinline__ unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
__forceinline__ float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? 0.f * a : a / b; }

template <unsigned long...> struct Indices {};

// Calls a kernel as the driver does: each parameter takes as many bytes from its argument as its type has.
template <auto kernel> struct Export;
template <class... Parameters, void (*kernel)(Parameters...)> struct Export<kernel> {
    static constexpr unsigned long sizes[] = {sizeof(Parameters)...};

    template <unsigned long... I> static void spread(void **arguments, Indices<I...>) {
        kernel(*static_cast<Parameters *>(arguments[I])...);
    }

    static void call(void **arguments) { spread(arguments, Indices<__integer_pack(sizeof...(Parameters))...>{}); }
    static constexpr Entry entry = {sizeof...(Parameters), sizes, call};
};
