// Compiles the source that it is given for the host, with a call before every load and store. The "cubin" is the
// length of a shared library, and then that library.
#include <nvrtc.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "simulator.h"

struct _nvrtcProgram {
    std::string source, instance, log, code;
};

static std::string contents(const std::string &path) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
}

static std::string exports(const std::string &instance) {
    std::string exported = "\nextern \"C\" __attribute__((visibility(\"default\"))) const ";
    return exported + "char instance[] = \"" + instance + "\";" + exported + "Entry entry = Export<&" + instance + " >::entry;\n";
}

static bool compile(_nvrtcProgram &program, const std::string &path) {
    std::string folder = SIMULATOR_FOLDER "/draft-XXXXXX";
    REQUIRE(mkdtemp(folder.data()), "cannot make %s", folder.c_str());
    std::ofstream(folder + "/kernels.cpp") << "#include \"../device.h\"\n" << program.source << exports(program.instance);
    std::string command = "cd '" + folder + "' && exec 2>log && "
                          "g++ -std=c++20 -O2 -fpeel-loops -fno-strict-aliasing -fPIC -fvisibility=hidden -fno-plt -w -c kernels.cpp "
                          "-fsanitize=kernel-address,alignment -fno-sanitize-recover=alignment --param asan-stack=0 "
                          "--param asan-globals=0 --param asan-instrumentation-with-call-threshold=0 && "
                          "g++ -shared -nostdlib kernels.o -lm '" SIMULATOR_FOLDER "/libsimulator.so' -o kernels.so";
    bool compiled = system(command.c_str()) == 0;
    program.log = contents(folder + "/log");
    if (compiled) std::filesystem::rename(folder + "/kernels.so", path);
    std::filesystem::remove_all(folder);
    return compiled;
}

nvrtcResult nvrtcVersion(int *major, int *minor) {
    *major = CUDA_VERSION / 1000;
    *minor = CUDA_VERSION % 1000 / 10;
    return NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult) { return "the simulator's compiler failed"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *, int, const char *const *,
                               const char *const *) {
    *program = new _nvrtcProgram{source, "", "", ""};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcAddNameExpression(nvrtcProgram program, const char *const expression) {
    REQUIRE(program->instance.empty(), "only one kernel in a program is simulated");
    program->instance = expression;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetLoweredName(nvrtcProgram program, const char *const expression, const char **symbol) {
    *symbol = program->instance.c_str();
    return program->instance == expression && !program->code.empty() ? NVRTC_SUCCESS : NVRTC_ERROR_NAME_EXPRESSION_NOT_VALID;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *options) {
    std::string wanted = "--gpu-architecture=sm_" + std::to_string(sim::setting("GPU_SIM_CAPABILITY", 90));
    REQUIRE(count > 0 && options[0] == wanted, "the code would not run on this GPU");
    sim::trace("NVRTC");
    // Kept beside the simulator, since tests give shardtune an empty cache.
    std::string kept = SIMULATOR_FOLDER "/kernels-" + std::to_string(std::hash<std::string>()(program->source + program->instance));
    if (!std::filesystem::exists(kept) && !compile(*program, kept)) return NVRTC_ERROR_COMPILATION;
    std::string library = contents(kept);
    uint64_t bytes = library.size();
    program->code = std::string(reinterpret_cast<char *>(&bytes), sizeof bytes) + library;
    return NVRTC_SUCCESS;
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
