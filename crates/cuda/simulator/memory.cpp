// Device memory and pinned memory, with a shadow byte for each byte that says whether it may be touched.
#include "memory.h"

#include <sys/mman.h>

#include <map>

#include "simulator.h"

namespace sim {

static char *map_space() {
    void *start = mmap(nullptr, SPACE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(start != MAP_FAILED, "cannot map the simulated address space");
    return static_cast<char *>(start);
}

char *const space = map_space(), *const shadow = map_space();

struct Block {
    size_t bytes;
    bool pinned;
};
static std::map<char *, Block> blocks;
static size_t next_offset, device_bytes;
// A new tensor starts as NaN, up to this size; only workspaces are larger.
constexpr size_t MOST_POISONED = 4 << 20;

static size_t total_bytes() { return setting("GPU_SIM_MEBIBYTES", 16384) << 20; }

// Addresses are never used twice, and dead pages lie between blocks.
static char *allocate(size_t bytes, bool pinned) {
    current_gpu();
    REQUIRE(bytes > 0 && next_offset + bytes < SPACE, "cannot allocate %zu bytes", bytes);
    char *start = space + next_offset;
    next_offset += (bytes + 8191) / 4096 * 4096;
    blocks[start] = {bytes, pinned};
    trace((pinned ? "pinned block " : "device block ") + std::to_string(next_offset));
    return start;
}

static CUresult release(char *start, bool pinned) {
    finish_all_streams();
    auto found = blocks.find(start);
    REQUIRE(found != blocks.end() && found->second.pinned == pinned, "%p was not allocated so", start);
    for (char *base : {space, shadow}) madvise(base + (start - space), found->second.bytes, MADV_DONTNEED);
    device_bytes -= pinned ? 0 : found->second.bytes;
    blocks.erase(found);
    return CUDA_SUCCESS;
}

bool gpu_can_reach(const void *address) { return offset_of(address) < SPACE; }

void check_access(const void *address, size_t bytes) {
    REQUIRE(gpu_can_reach(address), "%p is not the GPU's memory", address);
    const char *marks = shadow + offset_of(address), *dead = static_cast<const char *>(memchr(marks, 0, bytes));
    REQUIRE(!dead, "byte %td of %zu at %p belongs to no live tensor", dead - marks, bytes, address);
}

void clobber(void *address, size_t bytes) {
    if (bytes == 0) return;
    check_access(address, 1);
    check_access(static_cast<char *>(address) + bytes - 1, 1);
    memset(address, 0xff, std::min<size_t>(bytes, 4096));
}

} // namespace sim

using namespace sim;

// The back end says when a piece of a block becomes a tensor, and when it stops being one. Both happen in stream
// order, so another stream that uses a tensor too early or too late is caught.
extern "C" void simulatorAnnotate(char *start, size_t bytes, bool live, CUstream stream) {
    enqueue(stream, "an allocation", [=] {
        memset(shadow + offset_of(start), live, bytes);
        if (live) memset(start, 0xff, std::min(bytes, MOST_POISONED));
    });
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) {
    *bytes = total_bytes();
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    *total = total_bytes();
    *free = *total - device_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    if (device_bytes + bytes > total_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
    device_bytes += bytes;
    *address = reinterpret_cast<CUdeviceptr>(allocate(bytes, false));
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned) {
    *address = allocate(bytes, true);
    memset(shadow + offset_of(*address), 1, bytes);
    memset(*address, 0xff, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) { return release(reinterpret_cast<char *>(address), false); }

CUresult cuMemFreeHost(void *address) { return release(static_cast<char *>(address), true); }

// Even to or from ordinary memory, the copy happens only in its turn.
CUresult cuMemcpyAsync(CUdeviceptr to_address, CUdeviceptr from_address, size_t bytes, CUstream stream) {
    char *to = reinterpret_cast<char *>(to_address), *from = reinterpret_cast<char *>(from_address);
    enqueue(stream, "a copy", [=] {
        for (char *side : {to, from}) {
            if (gpu_can_reach(side)) check_access(side, bytes);
        }
        memcpy(to, from, bytes);
    });
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
    enqueue(stream, "a memset", [=] {
        count("kernel", "memset", bytes);
        check_access(reinterpret_cast<void *>(address), bytes);
        memset(reinterpret_cast<void *>(address), value, bytes);
    });
    return CUDA_SUCCESS;
}
