// A stand-in for NVRTC, NVIDIA's run-time compiler.
//
// It first has the real NVRTC compile each kernel, which needs no GPU and shows that the source is
// valid CUDA. It then builds the same source for the host with shim.h, and hands that shared library
// out in place of the GPU's binary. The stand-in for the driver can load and run it.

#include <dlfcn.h>
#include <nvrtc.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "stand_in.h"

struct _nvrtcProgram {
    std::string source;
    std::string log;
    std::string binary;
};

namespace {

// STAND_IN_NVRTC is the path of the real library, which has the same name as this one.
void* real_library() {
    static void* library = dlopen(getenv("STAND_IN_NVRTC"), RTLD_NOW);
    REQUIRE(library != nullptr);
    return library;
}

// The real NVRTC's function of this name.
#define REAL(name) ((decltype(&name))dlsym(real_library(), #name))

// Keeps the GPU's binary, and its source, in the folder that STAND_IN_MACHINE_CODE names, if any.
void save_machine_code(nvrtcProgram real, const std::string& source, const char* target) {
    const char* folder = getenv("STAND_IN_MACHINE_CODE");
    if (!folder) return;
    size_t bytes;
    REAL(nvrtcGetCUBINSize)(real, &bytes);
    std::string binary(bytes, 0);
    REAL(nvrtcGetCUBIN)(real, binary.data());

    std::string stem = folder + ("/" + std::to_string(std::hash<std::string>()(source)));
    std::string architecture = strchr(target, '=') + 1;
    std::ofstream(stem + ".cu") << source;
    std::ofstream(stem + "." + architecture + ".cubin") << binary;
}

// Keeps only the log. The first of the `options` names the architecture.
nvrtcResult compile_for_gpu(nvrtcProgram program, const std::vector<const char*>& options) {
    nvrtcProgram real;
    REAL(nvrtcCreateProgram)(&real, program->source.c_str(), "kernel.cu", 0, nullptr, nullptr);
    nvrtcResult status = REAL(nvrtcCompileProgram)(real, options.size(), options.data());

    size_t log_bytes;
    REAL(nvrtcGetProgramLogSize)(real, &log_bytes);
    program->log.resize(log_bytes);
    REAL(nvrtcGetProgramLog)(real, program->log.data());

    if (status == NVRTC_SUCCESS) {
        size_t binary_bytes;
        REQUIRE(REAL(nvrtcGetCUBINSize)(real, &binary_bytes) == NVRTC_SUCCESS && binary_bytes > 0);
        stand_in::trace(options[0]);
        save_machine_code(real, program->source, options[0]);
    }
    REAL(nvrtcDestroyProgram)(&real);
    return status;
}

std::string in_quotes(const std::string& path) {
    return "'" + path + "'";
}

nvrtcResult compile_for_host(nvrtcProgram program) {
    std::string folder = getenv("STAND_IN_FOLDER");
    // whaam compiles on several threads at once, so each has files of its own.
    std::string stem = folder + "/" + std::to_string(gettid());
    std::string source_path = stem + ".cpp";
    std::string library_path = stem + ".so";
    std::ofstream(source_path) << program->source << "EXPORT(whaam)";

    // whaam forbids NVRTC to fuse multiplications and additions, so the host's compiler must not either.
    std::string flags = "-std=c++17 -O1 -w -ffp-contract=off -fno-strict-aliasing "
                        "-fPIC -shared -nostdlib -include shim.h";
    // A GPU faults on a load or a store that lacks its type's alignment.
    flags += " -fsanitize=alignment -fsanitize-undefined-trap-on-error";
    std::string command = "cd " + in_quotes(folder) + " && c++ " + flags + " " + in_quotes(source_path) +
                          " -o " + in_quotes(library_path) + " libcuda.so -lgcc";
    if (system(command.c_str()) != 0) return NVRTC_ERROR_COMPILATION;

    std::ostringstream contents;
    contents << std::ifstream(library_path).rdbuf();
    program->binary = contents.str();
    unlink(source_path.c_str());
    unlink(library_path.c_str());
    return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
    return REAL(nvrtcVersion)(major, minor);
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int,
                               const char* const*, const char* const*) {
    *program = new _nvrtcProgram{source, "", ""};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
    delete *program;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int option_count,
                                const char* const* given_options) {
    std::vector<const char*> options(given_options, given_options + option_count);
    nvrtcResult status = compile_for_gpu(program, options);
    if (status != NVRTC_SUCCESS) return status;

    // A test may ask that every kernel also compiles for another architecture.
    if (const char* second_target = getenv("STAND_IN_SECOND_TARGET")) {
        options[0] = second_target;
        status = compile_for_gpu(program, options);
        if (status != NVRTC_SUCCESS) return status;
    }
    return compile_for_host(program);
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
    *bytes = program->binary.size();
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* binary) {
    program->binary.copy(binary, program->binary.size());
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* bytes) {
    *bytes = program->log.size();
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
    program->log.copy(log, program->log.size());
    return NVRTC_SUCCESS;
}
