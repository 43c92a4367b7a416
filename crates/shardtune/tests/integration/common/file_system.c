// Preloaded, this makes the file system one without links if NO_LINKS is set. Its `flock` succeeds for everyone,
// or is missing if NO_LOCKS is set.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

int flock(int file, int operation) {
    errno = ENOSYS;
    return getenv("NO_LOCKS") ? -1 : 0;
}

int symlink(const char *target, const char *name) {
    errno = EPERM;
    return getenv("NO_LINKS") ? -1 : symlinkat(target, AT_FDCWD, name);
}
