// A stand-in for NCCL, whose ranks exchange files. Its numbers are those of nccl.h.

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "stand_in.h"

namespace {
enum { SUM = 0, UINT8 = 1, FLOAT32 = 7 };
struct UniqueId { char name[128]; };
struct Communicator {
    std::string prefix;
    int size, rank, calls;
};

// What each rank gives to this call.
std::vector<std::string> exchange(Communicator* all, const void* from, size_t bytes, CUstream stream) {
    REQUIRE(stand_in::is_on_device(from, bytes));
    stand_in::trace("nccl");
    cuStreamSynchronize(stream);
    auto path = [&, call = all->calls++](int rank) { return all->prefix + std::to_string(call) + "-" + std::to_string(rank); };
    std::ofstream(path(all->rank) + "~").write((const char*)from, bytes);
    rename((path(all->rank) + "~").c_str(), path(all->rank).c_str());
    std::vector<std::string> parts;
    for (int rank = 0; rank < all->size; rank++) {
        while (access(path(rank).c_str(), R_OK)) usleep(200);
        parts.push_back((std::ostringstream() << std::ifstream(path(rank)).rdbuf()).str());
        REQUIRE(parts.back().size() == bytes);
    }
    return parts;
}

int sum(const std::vector<std::string>& parts, size_t first, float* to, size_t count, int type, int operation) {
    REQUIRE(type == FLOAT32 && operation == SUM && stand_in::is_on_device(to, 4 * count));
    memset(to, 0, 4 * count);
    for (auto& part : parts) {
        for (size_t at = 0; at < count; at++) to[at] += ((const float*)part.data())[first + at];
    }
    return 0;
}
}  // namespace

extern "C" {
const char* ncclGetErrorString(int) { return "failure"; }

int ncclGetUniqueId(UniqueId* id) {
    snprintf(id->name, sizeof id->name, "/nccl-%d-", getpid());
    return 0;
}

int ncclCommInitRank(Communicator** all, int size, UniqueId id, int rank) {
    *all = new Communicator{std::string(getenv("STAND_IN_FOLDER")) + id.name, size, rank, 0};
    return 0;
}

int ncclAllReduce(const float* from, float* to, size_t count, int type, int operation, Communicator* all, CUstream stream) {
    return sum(exchange(all, from, 4 * count, stream), 0, to, count, type, operation);
}

int ncclReduceScatter(const float* from, float* to, size_t count, int type, int operation, Communicator* all, CUstream stream) {
    return sum(exchange(all, from, 4 * count * all->size, stream), count * all->rank, to, count, type, operation);
}

int ncclAllGather(const char* from, char* to, size_t count, int type, Communicator* all, CUstream stream) {
    REQUIRE(type == UINT8 && stand_in::is_on_device(to, count * all->size));
    for (auto& part : exchange(all, from, count, stream)) to += part.copy(to, count);
    return 0;
}
}
