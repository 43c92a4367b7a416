// This is as much of libcuda.so.1 as cuDNN's planner needs. It prints a hash of the machine code of each kernel that
// it is given. offline.py adds the driver's other functions, which all fail.
#include <elf.h>
#include <stdio.h>
#include <string.h>

static int fake_handle(void **handle) {
    *handle = (void *)8;
    return 0;
}

static int load(void **module, const unsigned char *image) {
    if (memcmp(image, ELFMAG, SELFMAG) != 0) return fake_handle(module);
    const Elf64_Ehdr *header = (const void *)image;
    const Elf64_Shdr *sections = (const void *)(image + header->e_shoff);
    const char *names = (const char *)image + sections[header->e_shstrndx].sh_offset;
    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        if (strncmp(names + section->sh_name, ".text.", 6) != 0) continue;
        unsigned long hash = 0xcbf29ce484222325ul;
        for (size_t i = 0; i < section->sh_size; i++) hash = (hash ^ image[section->sh_offset + i]) * 0x100000001b3ul;
        printf("code %016lx %zu %s\n", hash, section->sh_size, names + section->sh_name + 6);
    }
    fflush(stdout);
    return fake_handle(module);
}

int cuLibraryLoadData(void **library, const void *image) { return load(library, image); }
int cuModuleLoadData(void **module, const void *image) { return load(module, image); }
int cuModuleLoadDataEx(void **module, const void *image) { return load(module, image); }
int cuLibraryGetKernel(void **kernel) { return fake_handle(kernel); }
int cuLibraryGetModule(void **module) { return fake_handle(module); }
int cuKernelGetFunction(void **function) { return fake_handle(function); }
int cuModuleGetFunction(void **function) { return fake_handle(function); }
int cuFuncSetAttribute(void) { return 0; }
int cuKernelSetAttribute(void) { return 0; }
int cuLibraryUnload(void) { return 0; }
int cuModuleUnload(void) { return 0; }
