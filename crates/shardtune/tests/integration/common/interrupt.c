// Preloaded into a job, this raises INTERRUPT_SIGNAL just before a process's call number INTERRUPT_CALL, from 1, of
// those that add, move or remove a name. Only calls whose last path contains INTERRUPT_PATH count.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static void count(const char *path) {
    static atomic_int calls;
    if (strstr(path, getenv("INTERRUPT_PATH")) && ++calls == atoi(getenv("INTERRUPT_CALL"))) {
        raise(atoi(getenv("INTERRUPT_SIGNAL")));
    }
}

#define COUNTED(name, parameters, arguments)                    \
    int name parameters {                                       \
        count(path);                                            \
        int(*real) parameters = dlsym(RTLD_NEXT, #name);        \
        return real arguments;                                  \
    }

COUNTED(rename, (const char *from, const char *path), (from, path))
COUNTED(linkat, (int at, const char *from, int to, const char *path, int flags), (at, from, to, path, flags))
COUNTED(unlink, (const char *path), (path))
COUNTED(unlinkat, (int at, const char *path, int flags), (at, path, flags))
COUNTED(rmdir, (const char *path), (path))
