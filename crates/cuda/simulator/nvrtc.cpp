// Compiles the source that it is given for the host, with a call before every load and store. The "cubin" is the
// length of a shared library, and then that library.
#include <nvrtc.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "simulator.h"

struct _nvrtcProgram {
    std::string source, log, code;
};

static std::string contents(const std::string &path) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
}

static std::string exports(const std::string &source) {
    std::istringstream lines(source);
    std::string text, prefix = "KERNEL ";
    for (std::string line; getline(lines, line);) {
        if (!line.starts_with(prefix)) continue;
        std::string name = line.substr(prefix.size(), line.find('(') - prefix.size());
        text += "extern \"C\" const Entry entry_" + name + " = Export<" + name + ">::entry;\n";
    }
    return text;
}

nvrtcResult nvrtcVersion(int *major, int *minor) {
    *major = CUDA_VERSION / 1000;
    *minor = CUDA_VERSION % 1000 / 10;
    return NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult) { return "the simulator's compiler failed"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *, int, const char *const *,
                               const char *const *) {
    *program = new _nvrtcProgram{source, "", ""};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    std::string wanted = "--gpu-architecture=sm_" + std::to_string(sim::setting("GPU_SIM_CAPABILITY", 90));
    REQUIRE(count > 0 && options[0] == wanted, "the code would not run on this GPU");
    sim::trace("NVRTC");
    std::string folder = std::filesystem::temp_directory_path() / "gpu-sim-XXXXXX";
    REQUIRE(mkdtemp(folder.data()), "cannot make %s", folder.c_str());
    std::ofstream(folder + "/kernels.cpp") << contents(SIMULATOR_FOLDER "/device.h") << program->source << exports(program->source);
    std::string command = "cd '" + folder +
                          "' && g++ -std=c++20 -O1 -fno-strict-aliasing -shared -fPIC -w -fsanitize=kernel-address,alignment "
                          "-fno-sanitize-recover=alignment --param asan-instrumentation-with-call-threshold=0 "
                          "--param asan-stack=0 --param asan-globals=0 -c kernels.cpp 2>log && "
                          "g++ -shared kernels.o -o kernels.so '" SIMULATOR_FOLDER "/libsimulator.so' 2>log";
    bool compiled = system(command.c_str()) == 0;
    std::string library = contents(folder + "/kernels.so");
    uint64_t bytes = library.size();
    program->code = std::string(reinterpret_cast<char *>(&bytes), sizeof bytes) + library;
    program->log = contents(folder + "/log");
    std::filesystem::remove_all(folder);
    return compiled ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *bytes) {
    *bytes = program->log.size() + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) {
    strcpy(log, program->log.c_str());
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *bytes) {
    *bytes = program->code.size();
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *code) {
    program->code.copy(code, program->code.size());
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) {
    delete *program;
    *program = nullptr;
    return NVRTC_SUCCESS;
}
