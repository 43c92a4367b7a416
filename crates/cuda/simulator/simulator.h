// A machine of simulated GPUs: one library that stands in for the driver, NVRTC, cuBLASLt, cuDNN and NCCL.
//
// It is built against NVIDIA's own headers, and does only what their documents promise, as late or as early as they
// allow. A call that would be an error or undefined on a GPU ends the process with a message.
//
//   GPU_SIM_COUNT       how many GPUs there are (8)
//   GPU_SIM_CAPABILITY  their compute capability (90)
//   GPU_SIM_MEBIBYTES   the memory of each (16384)
//   GPU_SIM_TRACE       a file that is told the name of each kernel and library that ran
//   GPU_SIM_COUNTS      a file that gets a line for each launch, GEMM, collective and host wait of the first GPU
//   GPU_SIM_FAULT       what to do wrong on purpose; see the calls of `fault`
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

namespace sim {

[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : sim::fail(__VA_ARGS__))

long setting(const char *name, long otherwise);
bool fault(const char *name);
void trace(const std::string &name);
// The GPU whose context is current on this thread.
int current_gpu();

extern const bool is_counting;
// Writes a line of the counts.
void count(const char *kind, const std::string &name, size_t bytes = 0);
void count_access(const void *address, size_t bytes, bool is_store);
// Returns the bytes that were read plus those that were written since the last call, each only once, as through a cache.
size_t take_bytes_moved();

// The work runs only when the host waits for it, or for something that depends on it.
void enqueue(CUstream stream, const char *name, std::function<void()> work);
void finish_all_streams();
// A kernel has faulted, and the context reports that from then on.
extern bool context_is_spoilt;
// The name of the running work, for messages.
extern const char *running;

// Fails unless every byte belongs to a live tensor or to pinned memory.
void check_access(const void *address, size_t bytes);
bool gpu_can_reach(const void *address);
// Checks the bytes and fills them with NaN, as a library may do to a workspace.
void clobber(void *address, size_t bytes);

inline float widen(uint16_t bf16) {
    uint32_t bits = uint32_t(bf16) << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

// To nearest, ties to even, keeping the given number of bits of the fraction: 7 for bf16 and 10 for TF32.
inline float rounded(float value, int fraction_bits) {
    uint32_t bits, dropped = 23 - fraction_bits;
    memcpy(&bits, &value, 4);
    bits = value != value ? 0x7fc00000 : (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped;
    memcpy(&value, &bits, 4);
    return value;
}

inline float read(const void *base, int64_t index, bool is_bf16) {
    return is_bf16 ? widen(static_cast<const uint16_t *>(base)[index]) : static_cast<const float *>(base)[index];
}

inline void write(void *base, int64_t index, bool is_bf16, float value) {
    if (!is_bf16) {
        static_cast<float *>(base)[index] = value;
        return;
    }
    value = rounded(value, 7);
    memcpy(static_cast<uint16_t *>(base) + index, reinterpret_cast<char *>(&value) + 2, 2);
}

} // namespace sim
