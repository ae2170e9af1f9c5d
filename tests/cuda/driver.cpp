// A stand-in for NVIDIA's driver. Work runs as late as it may, so that a missing wait shows. New memory
// is NaN, and ends at a page that cannot be touched.

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "stand_in.h"

struct Index { unsigned x, y; };
extern Index blockIdx, gridDim;

using Work = std::function<void()>;
struct Mark {
    CUstream stream;
    bool is_reached;
    std::chrono::steady_clock::time_point time;
};
struct CUctx_st {};
struct CUevent_st { std::shared_ptr<Mark> mark; };
struct CUgraph_st { std::vector<std::function<void(CUstream)>> nodes; };
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
    std::deque<Work> queue;
    CUgraph recording;
};
struct CUfunc_st {
    int (*parameter_count)();
    void (*start_block)();
    void (*run_thread)(unsigned long*);
};

namespace {
constexpr size_t PAGE = 4096;
using Allocations = std::map<const char*, size_t>;
Allocations on_device, pinned;
std::recursive_mutex mutex;
thread_local int contexts;

long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }
size_t rounded(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
size_t total_bytes() { return setting("STAND_IN_MIB", 4096) << 20; }

size_t free_bytes() {
    size_t bytes = total_bytes();
    for (auto allocation : on_device) bytes -= allocation.second;
    return bytes;
}

bool holds(const Allocations& all, const void* start, size_t bytes) {
    auto next = all.upper_bound((const char*)start);
    return next != all.begin() && (--next, (const char*)start + bytes <= next->first + next->second);
}

void* allocate(Allocations& all, size_t bytes) {
    REQUIRE(bytes > 0);
    size_t room = rounded(bytes, PAGE);
    char* pages = (char*)mmap(nullptr, room + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(mprotect(pages, room, PROT_READ | PROT_WRITE) == 0);
    char* start = (char*)memset(pages, 0xff, room) + room - rounded(bytes, 256);
    all[start] = bytes;
    return start;
}

void release(Allocations& all, const void* start) {
    REQUIRE(all.count((const char*)start));
    munmap((void*)((size_t)start / PAGE * PAGE), rounded(all[(const char*)start], PAGE) + PAGE);
    all.erase((const char*)start);
}

void run_next(CUstream stream) {
    Work work = stream->queue.front();
    stream->queue.pop_front();
    work();
}

void reach(std::shared_ptr<Mark> mark) {
    while (mark && !mark->is_reached) run_next(mark->stream);
}

void record(CUevent event, CUstream stream) {
    auto mark = event->mark = std::make_shared<Mark>(Mark{stream, false, {}});
    stream->queue.push_back([=] { mark->is_reached = true, mark->time = std::chrono::steady_clock::now(); });
}

void copy(void* to, const void* from, size_t bytes, CUstream stream) {
    for (const void* side : {(const void*)to, from}) {
        REQUIRE(!stream->recording || holds(on_device, side, bytes) || holds(pinned, side, bytes));
    }
    stand_in::enqueue(stream, [=] { memcpy(to, from, bytes); });
}

CUresult load(CUmodule* module, const void* image) {
    auto header = (const Elf64_Ehdr*)image;
    size_t bytes = header->e_shoff + header->e_shnum * header->e_shentsize;
    // The loader knows a library by its name, which must therefore be new each time.
    static int count;
    std::string path = std::string(getenv("STAND_IN_FOLDER")) + "/" + std::to_string(getpid()) + "-" + std::to_string(count++);
    FILE* file = fopen(path.c_str(), "w");
    fwrite(image, 1, bytes, file), fclose(file);
    *module = (CUmodule)dlopen(path.c_str(), RTLD_NOW);
    unlink(path.c_str());
    return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

void run_grid(CUfunc_st function, Index grid, unsigned threads, std::vector<unsigned long> slots) {
    // A result that depends on the order of threads or blocks differs from run to run.
    static std::mt19937 coin;
    bool is_reversed = coin() & 1;
    gridDim = grid;
    for (size_t done = 0, count = (size_t)grid.x * grid.y; done < count; done++) {
        size_t block = is_reversed ? count - 1 - done : done;
        blockIdx = {unsigned(block % grid.x), unsigned(block / grid.x)};
        function.start_block();
        stand_in::run_block(threads, is_reversed, [&] { function.run_thread(slots.data()); });
    }
}
}  // namespace

void stand_in::enqueue(CUstream stream, Work work) {
    std::lock_guard lock(mutex);
    REQUIRE(contexts > 0);
    if (stream->recording) stream->recording->nodes.push_back([=](CUstream own) { own->queue.push_back(work); });
    else stream->queue.push_back(work);
}

bool stand_in::is_on_device(const void* start, size_t bytes) {
    std::lock_guard lock(mutex);
    return holds(on_device, start, bytes);
}

void stand_in::trace(const char* what, long number) {
    if (FILE* file = getenv("STAND_IN_TRACE") ? fopen(getenv("STAND_IN_TRACE"), "a") : nullptr) {
        fprintf(file, "%s %ld\n", what, number), fclose(file);
    }
}

#define BODY(...) { std::lock_guard lock(mutex); __VA_ARGS__; return CUDA_SUCCESS; }
#define IN_CONTEXT(...) BODY(REQUIRE(contexts > 0); __VA_ARGS__)

CUresult cuGetErrorString(CUresult status, const char** text) BODY(*text = status == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : "failure")
CUresult cuDriverGetVersion(int* version) BODY(*version = setting("STAND_IN_VERSION", 12000))
CUresult cuDeviceGetCount(int* count) BODY(*count = setting("STAND_IN_GPUS", 1))
CUresult cuInit(unsigned) BODY(if (!setting("STAND_IN_GPUS", 1)) return CUDA_ERROR_NO_DEVICE)
CUresult cuDeviceGet(CUdevice* device, int ordinal) BODY(REQUIRE(ordinal < setting("STAND_IN_GPUS", 1)); *device = ordinal)
CUresult cuDeviceGetName(char* name, int len, CUdevice) BODY(strncpy(name, "a stand-in", len))
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) BODY(*uuid = {{(char)device}})
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) BODY(
    long architecture = setting("STAND_IN_ARCHITECTURE", 80);
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? architecture / 10 : architecture % 10)
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) BODY(stand_in::trace("device", device); *context = new CUctx_st)
CUresult cuCtxPushCurrent(CUcontext) BODY(contexts++)
CUresult cuCtxPopCurrent(CUcontext*) IN_CONTEXT(contexts--)

CUresult cuMemGetInfo(size_t* free, size_t* total) IN_CONTEXT(*free = free_bytes(), *total = total_bytes())
CUresult cuMemAlloc(CUdeviceptr* start, size_t bytes) IN_CONTEXT(
    if (bytes > free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
    *start = (CUdeviceptr)allocate(on_device, bytes))
CUresult cuMemFree(CUdeviceptr start) IN_CONTEXT(release(on_device, (void*)start))
CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned) IN_CONTEXT(*start = allocate(pinned, bytes))
CUresult cuMemFreeHost(void* start) IN_CONTEXT(release(pinned, start))
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) IN_CONTEXT(
    REQUIRE(holds(on_device, (void*)to, bytes));
    stand_in::trace(holds(pinned, from, bytes) ? "pinned upload" : "upload");
    copy((void*)to, from, bytes, stream))
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) IN_CONTEXT(
    REQUIRE(holds(on_device, (void*)from, bytes));
    stand_in::trace("download");
    copy(to, (void*)from, bytes, stream))
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) IN_CONTEXT(
    REQUIRE(holds(on_device, (void*)to, bytes) && holds(on_device, (void*)from, bytes));
    copy((void*)to, (void*)from, bytes, stream))
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) IN_CONTEXT(
    REQUIRE(holds(on_device, (void*)to, bytes));
    stand_in::enqueue(stream, [=] { memset((void*)to, value, bytes); }))

CUresult cuStreamCreate(CUstream* stream, unsigned) IN_CONTEXT(*stream = new CUstream_st{})
CUresult cuStreamSynchronize(CUstream stream) IN_CONTEXT(REQUIRE(!stream->recording); while (!stream->queue.empty()) run_next(stream))
CUresult cuStreamDestroy(CUstream stream) IN_CONTEXT(cuStreamSynchronize(stream); delete stream)
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) IN_CONTEXT(
    REQUIRE(!stream->recording);
    stream->queue.push_back([mark = event->mark] { reach(mark); }))
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) IN_CONTEXT(REQUIRE(!stream->recording); stream->recording = new CUgraph_st)
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) IN_CONTEXT(*graph = stream->recording, stream->recording = nullptr)
CUresult cuGraphDestroy(CUgraph graph) IN_CONTEXT(delete graph)
CUresult cuGraphInstantiateWithFlags(CUgraphExec* runnable, CUgraph graph, unsigned long long) IN_CONTEXT(
    stand_in::trace("record");
    *runnable = new CUgraphExec_st{*graph})
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) IN_CONTEXT(stand_in::trace("launch"); for (auto& node : graph->nodes) node(stream))
CUresult cuGraphExecDestroy(CUgraphExec graph) IN_CONTEXT(delete graph)

CUresult cuEventCreate(CUevent* event, unsigned) IN_CONTEXT(*event = new CUevent_st)
CUresult cuEventDestroy(CUevent event) IN_CONTEXT(delete event)
CUresult cuEventRecord(CUevent event, CUstream stream) IN_CONTEXT(REQUIRE(!stream->recording); record(event, stream))
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) IN_CONTEXT(
    REQUIRE(stream->recording && flags == CU_EVENT_RECORD_EXTERNAL);
    stream->recording->nodes.push_back([=](CUstream own) { record(event, own); }))
CUresult cuEventSynchronize(CUevent event) IN_CONTEXT(reach(event->mark))
// Later headers give this name to a second version.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) IN_CONTEXT(
    REQUIRE(start->mark->is_reached && end->mark->is_reached);
    *milliseconds = std::chrono::duration<float, std::milli>(end->mark->time - start->mark->time).count())

CUresult cuModuleLoadData(CUmodule* module, const void* image) IN_CONTEXT(return load(module, image))
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) IN_CONTEXT(
    if (!dlsym(module, name)) return CUDA_ERROR_NOT_FOUND;
    *function = new CUfunc_st{(int (*)())dlsym(module, "parameter_count"), (void (*)())dlsym(module, "start_block"),
                              (void (*)(unsigned long*))dlsym(module, "run_thread")})
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                        unsigned threads_z, unsigned shared_bytes, CUstream stream, void** arguments, void** extra) IN_CONTEXT(
    REQUIRE(x > 0 && x < 1u << 31 && y > 0 && y <= 65535 && z * threads_y * threads_z == 1 && !shared_bytes && !extra);
    if (!stream->recording) stand_in::trace("launch");
    std::vector<unsigned long> slots(function->parameter_count());
    for (auto& slot : slots) slot = *(unsigned long*)*arguments++;
    if (!stand_in::is_idle()) stand_in::enqueue(stream, [=] { run_grid(*function, {x, y}, threads, slots); }))
