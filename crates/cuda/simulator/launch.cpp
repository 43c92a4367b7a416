// Runs a kernel: its blocks in turn, and each thread of a block as a fibre.
//
// A thread runs until it must wait, and a warp until none of its threads can go on. So a missing barrier lets one
// thread or warp get as far ahead of the others as it ever could.
#undef _FORTIFY_SOURCE // Its longjmp refuses to change stacks.
#include <dlfcn.h>
#include <link.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "memory.h"
#include "simulator.h"
// This is included last, since its macros hide CUDA's keywords.
#include "device.h"

using namespace sim;

struct CUfunc_st {
    std::string name;
    const Entry *entry;
    // Its constants and its static shared memory lie in these.
    std::vector<std::pair<const char *, const char *>> segments;
    // The dynamic shared memory that a launch may ask for.
    unsigned max_shared_bytes = 48 << 10;
};

Index threadIdx, blockIdx, blockDim, gridDim;
alignas(16) char shared_bytes[227 << 10];

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
// The size is not a power of two, or all stacks would compete for the same few lines of the cache.
constexpr size_t STACK_BYTES = (32 << 10) + 448, MOST_ARGUMENTS = 32, ARGUMENT_BYTES = 64;

struct Barrier {
    unsigned arrived, generation;
};

struct Fibre {
    jmp_buf place;
    bool started, finished;
    // The barrier that the thread waits for, if any.
    const Barrier *barrier;
    unsigned generation, exchanges;
};

// Arguments and stacks are the only host memory that a kernel may touch, besides its own shared memory.
struct {
    alignas(16) char arguments[MOST_ARGUMENTS][ARGUMENT_BYTES];
    void *pointers[MOST_ARGUMENTS];
    alignas(16) char stacks[MOST_THREADS][STACK_BYTES];
} own;

Fibre fibres[MOST_THREADS];
jmp_buf scheduler;
const CUfunc_st *kernel;
unsigned block_threads, block_shared_bytes;
Barrier block_barrier, warp_barriers[MOST_THREADS / WARP];

__attribute__((noinline)) void yield() {
    if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void run_threads() {
    for (;;) {
        kernel->entry->call(own.pointers);
        fibres[threadIdx.x].finished = true;
        yield();
    }
}

__attribute__((noinline)) void resume(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (std::exchange(fibres[thread].started, true)) _longjmp(fibres[thread].place, 1);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {own.stacks[thread], 0, STACK_BYTES};
    makecontext(&start, run_threads, 0);
    setcontext(&start);
}

void wait(Barrier &barrier, unsigned threads) {
    if (++barrier.arrived == threads) {
        barrier = {0, barrier.generation + 1};
        return;
    }
    fibres[threadIdx.x].barrier = &barrier;
    fibres[threadIdx.x].generation = barrier.generation;
    yield();
}

// Returns what each lane of the warp gives. Calls alternate between two arrays, so one barrier for each is enough.
template <class T> const T *exchange(const T &value) {
    static T given[2][MOST_THREADS];
    unsigned thread = threadIdx.x;
    T *values = given[fibres[thread].exchanges++ % 2];
    values[thread] = value;
    wait(warp_barriers[thread / WARP], WARP);
    return values + thread / WARP * WARP;
}

// Returns whether any thread ran.
bool run_warp(unsigned first) {
    bool any = false;
    for (bool moved = true; std::exchange(moved, false);) {
        for (unsigned thread = first; thread < first + WARP; thread++) {
            Fibre &fibre = fibres[thread];
            if (fibre.finished || (fibre.barrier && fibre.barrier->generation == fibre.generation)) continue;
            fibre.barrier = nullptr;
            resume(thread);
            any = moved = true;
        }
    }
    return any;
}

void run_block() {
    memset(shared_bytes, 0xff, block_shared_bytes);
    for (unsigned thread = 0; thread < block_threads; thread++) fibres[thread].finished = false, fibres[thread].exchanges = 0;
    for (bool moved = true; std::exchange(moved, false);) {
        for (unsigned first = 0; first < block_threads; first += WARP) moved |= run_warp(first);
    }
    bool all = std::all_of(fibres, fibres + block_threads, [](const Fibre &fibre) { return fibre.finished; });
    REQUIRE(all, "some threads of block %u wait at a barrier that others never reach", blockIdx.x);
}

inline void check(const char *address, size_t bytes, bool is_store) {
    size_t offset = offset_of(address);
    if (offset < SPACE) {
        if (!(shadow[offset] & shadow[offset + bytes - 1])) check_access(address, bytes);
        if (is_counting) count_access(address, bytes, is_store);
        return;
    }
    if (size_t(address - reinterpret_cast<char *>(&own)) < sizeof own) return;
    if (address >= shared_bytes && address + bytes <= shared_bytes + block_shared_bytes) return;
    for (const Index *index : {&threadIdx, &blockIdx, &blockDim, &gridDim}) {
        if (size_t(address - reinterpret_cast<const char *>(index)) < sizeof(Index)) return;
    }
    for (auto [begin, end] : kernel->segments) {
        if (begin <= address && address < end) return;
    }
    check_access(address, bytes);
}

} // namespace

extern "C" {

void __syncthreads() { wait(block_barrier, block_threads); }

float __shfl_xor_sync(unsigned lanes, float value, int distance) {
    REQUIRE(lanes == ~0u && unsigned(distance) < WARP, "only shuffles of a whole warp are simulated");
    return ::exchange(value)[threadIdx.x % WARP ^ distance];
}

// Each eight lanes give the rows of one 8 x 8 matrix. Lane 4g + t gets elements 2t and 2t + 1 of each one's row g, or
// if transposed of its column g.
void ldmatrix_x4(unsigned *registers, const void *row, bool transposed) {
    size_t offset = static_cast<const char *>(row) - shared_bytes;
    REQUIRE(offset % 16 == 0 && offset < block_shared_bytes, "ldmatrix: %p is no row in shared memory", row);
    // The row is read before the warp meets, since a lane that goes on first may overwrite it.
    const auto *rows = ::exchange(*static_cast<const std::array<uint16_t, 8> *>(row));
    unsigned g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    for (unsigned matrix = 0; matrix < 4; matrix++, rows += 8) {
        auto element = [&](unsigned i) -> unsigned { return transposed ? rows[2 * t + i][g] : rows[g][2 * t + i]; };
        registers[matrix] = element(0) | element(1) << 16;
    }
}

// Lane 4g + t holds depths 2t, 2t + 1, 2t + 8 and 2t + 9 of A's rows g and g + 8 and of B's column g, and columns 2t
// and 2t + 1 of those rows of the sums.
void mma_m16n8k16(float *sums, const unsigned *a, unsigned b_low, unsigned b_high) {
    struct Fragments {
        float rows[2][4], column[4];
    };
    auto low = [](unsigned pair) { return __uint_as_float(pair << 16); };
    auto high = [](unsigned pair) { return __uint_as_float(pair & 0xffff0000u); };
    const Fragments *lanes = ::exchange(Fragments{
        {{low(a[0]), high(a[0]), low(a[2]), high(a[2])}, {low(a[1]), high(a[1]), low(a[3]), high(a[3])}},
        {low(b_low), high(b_low), low(b_high), high(b_high)},
    });
    unsigned g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    for (unsigned i = 0; i < 4; i++) {
        const Fragments *of_row = lanes + 4 * g, *of_column = lanes + 4 * (2 * t + i % 2);
        float terms[4] = {};
        for (unsigned part = 0; part < 4; part++) {
            for (unsigned k = 0; k < 4; k++) terms[k] += of_row[part].rows[i / 2][k] * of_column[part].column[k];
        }
        sums[i] += (terms[0] + terms[1]) + (terms[2] + terms[3]);
    }
}

// The compiler calls these before each access.
#define CHECKS(bytes)                                                                                                  \
    void __asan_load##bytes##_noabort(const char *address) { check(address, bytes, false); }                           \
    void __asan_store##bytes##_noabort(const char *address) { check(address, bytes, true); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __asan_loadN_noabort(const char *address, size_t bytes) { check(address, bytes, false); }
void __asan_storeN_noabort(const char *address, size_t bytes) { check(address, bytes, true); }
void __asan_handle_no_return() {}
void __ubsan_handle_type_mismatch_v1_abort(void *, void *address) { fail("%p is misaligned", address); }
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    current_gpu();
    uint64_t bytes;
    memcpy(&bytes, image, sizeof bytes);
    int file = memfd_create("kernels", MFD_CLOEXEC);
    REQUIRE(write(file, static_cast<const char *>(image) + sizeof bytes, bytes) == ssize_t(bytes), "cannot write");
    std::string path = "/proc/self/fd/" + std::to_string(file);
    void *library = dlopen(path.c_str(), RTLD_NOW);
    REQUIRE(library, "%s", dlerror());
    *module = static_cast<CUmodule>(library);
    return CUDA_SUCCESS;
}

// A module holds one kernel, and the stand-in for NVRTC lowers its name to itself.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    auto instance = static_cast<const char *>(dlsym(module, "instance"));
    if (!instance || strcmp(instance, name)) return CUDA_ERROR_NOT_FOUND;
    *function = new CUfunc_st{{name, strcspn(name, "<")}, static_cast<const Entry *>(dlsym(module, "entry")), {}};
    auto note_segments = [](dl_phdr_info *info, size_t, void *made) {
        auto function = static_cast<CUfunction>(made);
        bool is_its_library = false;
        function->segments.clear();
        for (int i = 0; i < info->dlpi_phnum; i++) {
            if (info->dlpi_phdr[i].p_type != PT_LOAD) continue;
            const char *begin = reinterpret_cast<const char *>(info->dlpi_addr + info->dlpi_phdr[i].p_vaddr);
            function->segments.emplace_back(begin, begin + info->dlpi_phdr[i].p_memsz);
            is_its_library |= size_t(reinterpret_cast<const char *>(function->entry) - begin) < info->dlpi_phdr[i].p_memsz;
        }
        return int(is_its_library);
    };
    dl_iterate_phdr(note_segments, *function);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "attribute %d is not simulated", attribute);
    long capability = setting("GPU_SIM_CAPABILITY", 90);
    if (value > (capability == 80 ? 163 : capability / 10 == 9 || capability / 10 == 10 ? 227 : 99) << 10) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    function->max_shared_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
    bool grid_fits = grid_x - 1 < (1u << 31) - 1 && grid_y - 1 < 65535 && grid_z - 1 < 65535;
    if (!grid_fits || block_x - 1 >= MOST_THREADS || shared > function->max_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
    REQUIRE(block_y * block_z == 1 && block_x % WARP == 0 && !extra, "only whole warps in one dimension are simulated");
    std::vector<std::string> copies;
    for (size_t i = 0; i < function->entry->count; i++) {
        REQUIRE(i < MOST_ARGUMENTS && function->entry->sizes[i] <= ARGUMENT_BYTES, "the arguments are too large");
        copies.emplace_back(static_cast<char *>(arguments[i]), function->entry->sizes[i]);
    }
    enqueue(stream, function->name.c_str(), [=] {
        trace(function->name);
        // This fault has one kernel spoil the context, and another end the process.
        context_is_spoilt |= fault("kernels-fault") && function->name == "rope";
        REQUIRE(!fault("kernels-fault") || function->name != "gather_rows", "a crash");
        for (size_t i = 0; i < copies.size(); i++) own.pointers[i] = memcpy(own.arguments[i], copies[i].data(), copies[i].size());
        kernel = function;
        block_threads = block_x;
        block_shared_bytes = shared;
        blockDim = {block_x, 1, 1};
        gridDim = {grid_x, grid_y, grid_z};
        // Blocks run last to first, since nothing may count on their order.
        for (blockIdx.z = grid_z; blockIdx.z-- > 0;) {
            for (blockIdx.y = grid_y; blockIdx.y-- > 0;) {
                for (blockIdx.x = grid_x; blockIdx.x-- > 0;) run_block();
            }
        }
        count("kernel", function->name, take_bytes_moved());
    });
    return CUDA_SUCCESS;
}
