// Collectives among the processes of this machine, through a file that all of them map.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>

#include "simulator.h"

using namespace sim;

namespace {

constexpr int MOST_RANKS = 64;
constexpr size_t ROUND_BYTES = 1 << 20;

struct Call {
    char name[32];
    size_t count;
    ncclDataType_t type;
};

struct Member {
    char place[128];
    Call call;
    char data[ROUND_BYTES];
};

struct SharedState {
    std::atomic<uint64_t> arrivals;
    Member members[MOST_RANKS];
};

size_t element_bytes(ncclDataType_t type) {
    REQUIRE(type == ncclBfloat16 || type == ncclFloat32 || type == ncclUint32, "type %d is not simulated", type);
    return type == ncclBfloat16 ? 2 : 4;
}

} // namespace

struct ncclComm {
    SharedState *shared;
    int rank, size;
    uint64_t barriers = 0;
    std::atomic<ncclResult_t> error{ncclSuccess};

    // Like the real thing, it waits for ever.
    void barrier() {
        shared->arrivals++;
        for (barriers++; shared->arrivals < barriers * size;) usleep(50);
    }

    // Shows `count` elements of each member to all, a round at a time: use(first element, elements).
    void share(const Call &call, const char *sent, size_t count, std::function<void(size_t, size_t)> use) {
        size_t bytes = element_bytes(call.type);
        check_access(sent, count * bytes);
        for (size_t first = 0; first < count; first += ROUND_BYTES / bytes) {
            size_t len = std::min(count - first, ROUND_BYTES / bytes);
            shared->members[rank].call = call;
            memcpy(shared->members[rank].data, sent + first * bytes, len * bytes);
            barrier();
            const Call &other = shared->members[(rank + 1) % size].call;
            REQUIRE(!strcmp(other.name, call.name) && other.count == call.count && other.type == call.type,
                    "rank %d is in %s of %zu, and the next in %s of %zu", rank, call.name, call.count, other.name, other.count);
            use(first, len);
            barrier();
        }
    }

    // Each partial sum is rounded to the dtype, as in a ring reduction.
    void sum(const Call &call, const void *sent, void *received) {
        REQUIRE(call.type != ncclUint32, "sums of integers are not simulated");
        bool is_bf16 = call.type == ncclBfloat16;
        share(call, static_cast<const char *>(sent), call.count, [&](size_t first, size_t len) {
            for (size_t i = 0; received && i < len; i++) {
                float total = 0;
                for (int member = 0; member < size; member++) {
                    total += read(shared->members[member].data, i, is_bf16);
                    if (is_bf16) total = rounded(total, 7);
                }
                write(received, first + i, is_bf16, total);
            }
        });
    }

    ncclResult_t queue(const char *name, size_t count, ncclDataType_t type, cudaStream_t stream, std::function<void(const Call &)> work) {
        Call call = {"", count, type};
        strcpy(call.name, name);
        enqueue(stream, name, [=, this] {
            trace(name);
            // In a ring, a rank sends all but its own part once, or in an all-reduce twice.
            size_t part = strcmp(name, "ncclAllReduce") ? count : 2 * (count / size);
            sim::count("collective", name, part * (size - 1) * element_bytes(type));
            if (rank == 1 && !strcmp(name, "ncclReduceScatter")) {
                if (fault("collective-fails")) error = ncclRemoteError;
                while (error != ncclSuccess || fault("collective-stalls")) pause();
            }
            work(call);
        });
        return ncclSuccess;
    }

    // A part and the whole may overlap only if the part is this rank's own.
    void check_in_place(const void *part, const void *whole, size_t bytes) const {
        ptrdiff_t offset = static_cast<const char *>(part) - static_cast<const char *>(whole), len = bytes;
        REQUIRE(offset == rank * len || offset <= -len || offset >= size * len, "the buffers overlap");
    }
};

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t status) {
    return status == ncclInvalidUsage ? "invalid usage" : "remote process exited or there was a network error";
}

const char *ncclGetLastError(ncclComm_t) { return ""; }

// The id is the file's path.
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%s/gpu-sim-XXXXXX", std::filesystem::temp_directory_path().c_str());
    int file = mkstemp(id->internal);
    return file >= 0 && ftruncate(file, sizeof(SharedState)) == 0 && close(file) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    if (setting("NCCL_COMM_BLOCKING", 1) == 0) return ncclInProgress;
    if (rank < 0 || rank >= size || size > MOST_RANKS) return ncclInvalidArgument;
    int file = open(id.internal, O_RDWR | O_CLOEXEC);
    void *shared = mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED) return ncclSystemError;
    close(file);
    ncclComm_t comm = *made = new ncclComm{static_cast<SharedState *>(shared), rank, size};
    Member *members = comm->shared->members;
    snprintf(members[rank].place, sizeof members[rank].place, "%d on %s", current_gpu(), getenv("NCCL_HOSTID") ?: "this host");
    comm->barrier();
    unlink(id.internal);
    for (int member = 0; member < size; member++) {
        if (member != rank && !strcmp(members[member].place, members[rank].place)) return ncclInvalidUsage;
    }
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    finish_all_streams();
    comm->barrier();
    munmap(comm->shared, sizeof(SharedState));
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    *error = comm->error;
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void *sent, void *received, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    size_t bytes = element_bytes(type);
    comm->check_in_place(sent, received, count * bytes);
    return comm->queue("ncclAllGather", count, type, stream, [=](const Call &call) {
        check_access(received, comm->size * count * bytes);
        comm->share(call, static_cast<const char *>(sent), count, [&](size_t first, size_t len) {
            for (int member = 0; member < comm->size; member++) {
                memcpy(static_cast<char *>(received) + (member * count + first) * bytes, comm->shared->members[member].data, len * bytes);
            }
        });
    });
}

ncclResult_t ncclReduceScatter(const void *sent, void *received, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                               ncclComm_t comm, cudaStream_t stream) {
    REQUIRE(operation == ncclSum, "only sums are simulated");
    size_t bytes = count * element_bytes(type);
    comm->check_in_place(received, sent, bytes);
    return comm->queue("ncclReduceScatter", count, type, stream, [=](const Call &call) {
        check_access(received, bytes);
        for (int owner = 0; owner < comm->size; owner++) {
            comm->sum(call, static_cast<const char *>(sent) + owner * bytes, owner == comm->rank ? received : nullptr);
        }
    });
}

ncclResult_t ncclAllReduce(const void *sent, void *received, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
    REQUIRE(operation == ncclSum, "only sums are simulated");
    return comm->queue("ncclAllReduce", count, type, stream, [=](const Call &call) {
        check_access(received, count * element_bytes(type));
        comm->sum(call, sent, received);
    });
}
