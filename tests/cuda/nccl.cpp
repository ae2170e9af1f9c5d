// A stand-in for NCCL, NVIDIA's library of collectives.
//
// Ranks are processes on one host, and exchange their data as files in STAND_IN_FOLDER. In every
// collective each rank writes one file and reads those of all ranks. The constants are nccl.h's.

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "stand_in.h"

namespace {

constexpr int SUCCESS = 0;
constexpr int OPERATION_SUM = 0;
constexpr int TYPE_UINT8 = 1;
constexpr int TYPE_FLOAT32 = 7;

// Holds the start of the names of one job's files.
struct UniqueId {
    char name[128];
};

struct Communicator {
    std::string path_prefix;
    int size;
    int rank;
    // All ranks make the same calls in the same order, so this count tells their files apart.
    int calls;

    std::string path(int call, int writer) const {
        return path_prefix + std::to_string(call) + "-" + std::to_string(writer);
    }
};

// Waits until the file exists, and reads it.
std::string read_when_ready(const std::string& path) {
    while (access(path.c_str(), R_OK) != 0) usleep(200);
    std::ostringstream contents;
    contents << std::ifstream(path).rdbuf();
    return contents.str();
}

// Publishes this rank's bytes, and returns those of each rank.
std::vector<std::string> exchange(Communicator* communicator, const void* source, size_t bytes,
                                  CUstream stream) {
    REQUIRE(stand_in::is_on_device(source, bytes));
    stand_in::trace("nccl");
    // The kernels that compute the source may not have run yet.
    cuStreamSynchronize(stream);

    int call = communicator->calls++;
    std::string path = communicator->path(call, communicator->rank);
    // The file gets its name only once it is whole, so that no rank reads a part.
    std::string draft_path = path + "~";
    std::ofstream(draft_path).write((const char*)source, bytes);
    rename(draft_path.c_str(), path.c_str());

    std::vector<std::string> parts;
    for (int rank = 0; rank < communicator->size; rank++) {
        parts.push_back(read_when_ready(communicator->path(call, rank)));
        REQUIRE(parts.back().size() == bytes);
    }
    return parts;
}

// Sums `count` floats of all ranks' parts, from the float `first` on.
void sum_parts(const std::vector<std::string>& parts, size_t first, size_t count, float* target) {
    REQUIRE(stand_in::is_on_device(target, count * sizeof(float)));
    memset(target, 0, count * sizeof(float));
    for (const std::string& part : parts) {
        const float* terms = (const float*)part.data() + first;
        for (size_t i = 0; i < count; i++) target[i] += terms[i];
    }
}

}  // namespace

extern "C" {

const char* ncclGetErrorString(int) {
    return "failure";
}

int ncclGetUniqueId(UniqueId* id) {
    snprintf(id->name, sizeof id->name, "/nccl-%d-", getpid());
    return SUCCESS;
}

int ncclCommInitRank(Communicator** communicator, int size, UniqueId id, int rank) {
    std::string path_prefix = std::string(getenv("STAND_IN_FOLDER")) + id.name;
    *communicator = new Communicator{path_prefix, size, rank, 0};
    return SUCCESS;
}

int ncclAllReduce(const float* source, float* target, size_t count, int type, int operation,
                  Communicator* communicator, CUstream stream) {
    REQUIRE(type == TYPE_FLOAT32 && operation == OPERATION_SUM);
    auto parts = exchange(communicator, source, count * sizeof(float), stream);
    sum_parts(parts, 0, count, target);
    return SUCCESS;
}

// The source has a block of `count` floats for each rank, and each rank gets the sum of its block.
int ncclReduceScatter(const float* source, float* target, size_t count, int type, int operation,
                      Communicator* communicator, CUstream stream) {
    REQUIRE(type == TYPE_FLOAT32 && operation == OPERATION_SUM);
    auto parts = exchange(communicator, source, communicator->size * count * sizeof(float), stream);
    sum_parts(parts, communicator->rank * count, count, target);
    return SUCCESS;
}

int ncclAllGather(const char* source, char* target, size_t count, int type,
                  Communicator* communicator, CUstream stream) {
    REQUIRE(type == TYPE_UINT8 && stand_in::is_on_device(target, count * communicator->size));
    auto parts = exchange(communicator, source, count, stream);
    for (int rank = 0; rank < communicator->size; rank++) {
        parts[rank].copy(target + rank * count, count);
    }
    return SUCCESS;
}

}  // extern "C"
