// Has the real NVRTC compile each kernel, and then gives the host's build of it in place of the binary.

#include <dlfcn.h>
#include <nvrtc.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "stand_in.h"

struct _nvrtcProgram { std::string source, log, binary; };

// whaam has loaded it from NVIDIA's Python package by now.
static void* real() {
    void* library = dlopen("libnvrtc.so.12", RTLD_NOW | RTLD_NOLOAD);
    REQUIRE(library);
    return library;
}
#define REAL(name) ((decltype(&name))dlsym(real(), #name))

static nvrtcResult compile_for_gpu(nvrtcProgram own, const std::vector<const char*>& options) {
    nvrtcProgram program;
    size_t len;
    REAL(nvrtcCreateProgram)(&program, own->source.c_str(), "kernel.cu", 0, nullptr, nullptr);
    nvrtcResult status = REAL(nvrtcCompileProgram)(program, options.size(), options.data());
    REAL(nvrtcGetProgramLogSize)(program, &len);
    own->log.resize(len);
    REAL(nvrtcGetProgramLog)(program, own->log.data());
    if (status == NVRTC_SUCCESS) {
        REQUIRE(REAL(nvrtcGetCUBINSize)(program, &len) == NVRTC_SUCCESS && len > 0);
        stand_in::trace(options[0]);
    }
    REAL(nvrtcDestroyProgram)(&program);
    return status;
}

static nvrtcResult compile_for_host(nvrtcProgram own) {
    std::string folder = getenv("STAND_IN_FOLDER"), path = folder + "/" + std::to_string(gettid());
    std::ofstream(path + ".cpp") << own->source << "EXPORT(whaam)";
    std::string command = "cd '" + folder + "' && c++ -std=c++17 -O1 -w -ffp-contract=off -fno-strict-aliasing -fPIC -shared -nostdlib -include shim.h '" +
                          path + ".cpp' -o '" + path + ".so' libcuda.so -lgcc";
    if (system(command.c_str())) return NVRTC_ERROR_COMPILATION;
    own->binary = (std::ostringstream() << std::ifstream(path + ".so").rdbuf()).str();
    unlink((path + ".cpp").c_str()), unlink((path + ".so").c_str());
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* given) {
    std::vector<const char*> options(given, given + count);
    nvrtcResult status = compile_for_gpu(program, options);
    if (status == NVRTC_SUCCESS && (options[0] = getenv("STAND_IN_SECOND_TARGET"))) status = compile_for_gpu(program, options);
    return status == NVRTC_SUCCESS ? compile_for_host(program) : status;
}

#define BODY(...) { __VA_ARGS__; return NVRTC_SUCCESS; }

nvrtcResult nvrtcVersion(int* major, int* minor) { return REAL(nvrtcVersion)(major, minor); }
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int, const char* const*, const char* const*) BODY(*program = new _nvrtcProgram{source, "", ""})
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) BODY(delete *program)
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* len) BODY(*len = program->binary.size())
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* bytes) BODY(program->binary.copy(bytes, program->binary.size()))
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* len) BODY(*len = program->log.size())
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* text) BODY(program->log.copy(text, program->log.size()))
