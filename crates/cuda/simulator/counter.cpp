// Counts what a process really asks of its GPU, so that the cost model's counts can be checked against it.
#include <fcntl.h>
#include <unistd.h>

#include <map>

#include "simulator.h"

namespace sim {

const bool is_counting = getenv("GPU_SIM_COUNTS");

void count(const char *kind, const std::string &name, size_t bytes) {
    // Only the first GPU's rank writes.
    if (!is_counting || current_gpu() != 0) return;
    static int file = open(getenv("GPU_SIM_COUNTS"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    dprintf(file, "%s\t%s\t%zu\n", kind, name.c_str(), bytes);
}

// The bytes of each 64 that the running kernel has read, and then those that it has written.
static std::map<uintptr_t, uint64_t> touched[2];

void count_access(const void *address, size_t bytes, bool is_store) {
    for (uintptr_t byte = uintptr_t(address); byte < uintptr_t(address) + bytes; byte++) {
        touched[is_store][byte / 64] |= uint64_t(1) << byte % 64;
    }
}

size_t take_bytes_moved() {
    size_t bytes = 0;
    for (auto &lines : touched) {
        for (auto [line, mask] : lines) bytes += __builtin_popcountll(mask);
        lines.clear();
    }
    return bytes;
}

} // namespace sim
