// Devices, contexts, streams and events.
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <deque>
#include <fstream>
#include <set>
#include <sstream>
#include <utility>

#include "simulator.h"

struct CUctx_st {
    int gpu;
};

// A point in a stream: it has passed when the stream has run that number of items.
struct CUevent_st {
    CUstream stream = nullptr;
    size_t count = 0;
};

struct CUstream_st {
    struct Item {
        const char *name;
        std::function<void()> work;
        CUevent_st after;
    };
    std::deque<Item> waiting;
    std::atomic<size_t> finished{0};
    size_t queued = 0;
    int gpu;
    bool urgent;
};

namespace sim {

const char *running = "a call from the host";
bool context_is_spoilt;
static thread_local CUcontext context;
static std::vector<CUstream> streams;
static std::vector<int> visible;

void fail(const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "simulated GPU, in %s: %s\n", running, message);
    _exit(70);
}

long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

bool fault(const char *name) {
    static const char *chosen = getenv("GPU_SIM_FAULT");
    return chosen && !strcmp(chosen, name);
}

void trace(const std::string &name) {
    static std::set<std::string> seen;
    static const char *path = getenv("GPU_SIM_TRACE");
    if (path && seen.insert(name).second) std::ofstream(path, std::ios::app) << name + "\n";
}

int current_gpu() {
    REQUIRE(context, "this thread has no current context");
    return context->gpu;
}

static void append(CUstream stream, CUstream_st::Item item) {
    REQUIRE(stream, "the default stream is not ordered with ours");
    REQUIRE(stream->gpu == current_gpu(), "the stream is of another GPU");
    stream->waiting.push_back(std::move(item));
    stream->queued++;
}

void enqueue(CUstream stream, const char *name, std::function<void()> work) { append(stream, {name, work, {}}); }

// Runs what the point depends on and nothing else, other streams' work first. So work that lacks a wait runs before
// what it needs, and work that nobody waits for does not run at all.
static void reach(CUevent_st point) {
    CUstream stream = point.stream;
    if (!stream) return;
    for (size_t count = point.count; count > stream->finished; count--) {
        reach(stream->waiting[count - 1 - stream->finished].after);
    }
    while (stream->finished < point.count) {
        auto item = std::move(stream->waiting.front());
        stream->waiting.pop_front();
        const char *before = std::exchange(running, item.name);
        if (item.work) item.work();
        running = before;
        stream->finished++;
    }
}

void finish_all_streams() {
    for (CUstream stream : streams) reach({stream, stream->queued});
}

} // namespace sim

using namespace sim;

CUresult cuInit(unsigned) {
    int count = setting("GPU_SIM_COUNT", 8);
    visible.clear();
    if (const char *list = getenv("CUDA_VISIBLE_DEVICES")) {
        // The list ends at its first invalid entry.
        std::istringstream entries(list);
        for (int gpu; entries >> gpu && gpu >= 0 && gpu < count; entries.ignore()) visible.push_back(gpu);
    } else {
        for (int gpu = 0; gpu < count; gpu++) visible.push_back(gpu);
    }
    return visible.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = fault("old-driver") ? 11080 : CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **meaning) {
    *meaning = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "simulated error";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = visible.size();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return size_t(ordinal) < visible.size() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    snprintf(name, room, fault("is-an-h100") ? "Simulated H100 %d" : "Simulated GPU %d", visible.at(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    int capability = setting("GPU_SIM_CAPABILITY", 90);
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = capability / 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = capability % 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = fault("is-an-h100") ? 132 : 2;
    else fail("device attribute %d is not simulated", attribute);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *made, CUdevice device) {
    *made = new CUctx_st{visible.at(device)};
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext chosen) {
    context = chosen;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, "streams that wait for the default stream are not simulated");
    *stream = streams.emplace_back(new CUstream_st);
    (*stream)->gpu = current_gpu();
    (*stream)->urgent = priority < 0;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    reach({stream, stream->queued});
    count("host wait", "stream");
    return context_is_spoilt ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    // These faults spare the exchanges that set a job up, so that training itself must show them.
    static int waits;
    bool skipped = ++waits > 24 && fault(stream->urgent ? "collectives-skip-waits" : "compute-skips-waits");
    if (!skipped) append(stream, {"a wait", {}, *event});
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned) {
    current_gpu();
    *event = new CUevent_st;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    *event = {stream, stream->queued};
    return CUDA_SUCCESS;
}

// A query does not wait, so it runs no queued work.
CUresult cuEventQuery(CUevent event) {
    while (fault("driver-hangs")) pause();
    current_gpu();
    return !event->stream || event->stream->finished >= event->count ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    reach(*event);
    return CUDA_SUCCESS;
}

// The header would rename it to a version that only newer drivers have. Each item of a stream takes a microsecond.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    if (cuEventQuery(start) || cuEventQuery(end)) return CUDA_ERROR_NOT_READY;
    *milliseconds = 1e-3f * (end->count - start->count);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}
