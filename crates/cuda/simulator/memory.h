// The simulated address space, for the check that every access of a kernel goes through.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sim {

constexpr size_t SPACE = size_t(1) << 36;
extern char *const space, *const shadow;

inline size_t offset_of(const void *address) { return uintptr_t(address) - uintptr_t(space); }

} // namespace sim
