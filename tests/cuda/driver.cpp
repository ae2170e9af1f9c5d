// A stand-in for NVIDIA's driver, which runs kernels on the host. It is built to expose mistakes:
//
// - A stream's work runs only once something waits for it, so a missing wait gives stale data.
// - New memory is filled with NaN, and ends at a page that cannot be touched.
// - Each launch runs its blocks and threads in rising or falling order, chosen at random.
//
// Tests describe the machine with STAND_IN_GPUS, STAND_IN_MIB, STAND_IN_VERSION and
// STAND_IN_ARCHITECTURE.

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

using Work = std::function<void()>;

// The place in a stream at which an event was recorded.
struct Marker {
    CUstream stream;
    bool is_reached;
    std::chrono::steady_clock::time_point time;
};

// The types behind the handles, which cuda.h only declares.

struct CUctx_st {};

struct CUevent_st {
    // Null until the event is recorded. Recording it again does not affect those who already wait.
    std::shared_ptr<Marker> marker;
};

struct CUgraph_st {
    // Each adds its work to the stream on which the graph is launched.
    std::vector<std::function<void(CUstream)>> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
    std::deque<Work> queue;
    // The graph that takes its work during a capture, or else null.
    CUgraph capture;
};

// The functions that EXPORT in shim.h defines for a kernel.
struct CUfunc_st {
    int (*parameter_count)();
    void (*poison_shared_memory)();
    void (*run_thread)(unsigned long* arguments);
};

namespace {

constexpr size_t PAGE_BYTES = 4096;
// What the real driver guarantees for an allocation.
constexpr size_t ALIGNMENT = 256;

size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

// The live allocations of one kind of memory.
class Heap {
  public:
    void* allocate(size_t bytes) {
        REQUIRE(bytes > 0);
        size_t usable_bytes = round_up(bytes, PAGE_BYTES);
        // The extra page stays without access.
        char* pages = (char*)mmap(nullptr, usable_bytes + PAGE_BYTES, PROT_NONE,
                                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        REQUIRE(mprotect(pages, usable_bytes, PROT_READ | PROT_WRITE) == 0);
        // All ones are NaN in every float type.
        memset(pages, 0xff, usable_bytes);
        // The allocation ends as close to the extra page as its alignment allows.
        char* start = pages + usable_bytes - round_up(bytes, ALIGNMENT);
        sizes[start] = bytes;
        return start;
    }

    void release(const void* start) {
        auto allocation = sizes.find((const char*)start);
        REQUIRE(allocation != sizes.end());
        void* pages = (void*)((size_t)start / PAGE_BYTES * PAGE_BYTES);
        munmap(pages, round_up(allocation->second, PAGE_BYTES) + PAGE_BYTES);
        sizes.erase(allocation);
    }

    // Whether these bytes lie within one allocation.
    bool holds(const void* start, size_t bytes) const {
        auto next = sizes.upper_bound((const char*)start);
        if (next == sizes.begin()) return false;
        auto [allocation_start, allocation_bytes] = *std::prev(next);
        return (const char*)start + bytes <= allocation_start + allocation_bytes;
    }

    size_t used_bytes() const {
        size_t total = 0;
        for (auto [start, bytes] : sizes) total += bytes;
        return total;
    }

  private:
    std::map<const char*, size_t> sizes;
};

Heap device_memory;
Heap pinned_memory;

// Guards all state of the driver. It is recursive because some functions call others.
std::recursive_mutex driver_mutex;
thread_local int context_depth;

// Held during a call that needs a current context: it takes the lock, and checks for one.
struct ContextGuard {
    std::lock_guard<std::recursive_mutex> lock{driver_mutex};

    ContextGuard() {
        REQUIRE(context_depth > 0);
    }
};

long setting(const char* name, long default_value) {
    const char* text = getenv(name);
    return text ? atol(text) : default_value;
}

long gpu_count() {
    return setting("STAND_IN_GPUS", 1);
}

size_t total_bytes() {
    return setting("STAND_IN_MIB", 4096) << 20;
}

size_t free_bytes() {
    return total_bytes() - device_memory.used_bytes();
}

void run_next(CUstream stream) {
    Work work = stream->queue.front();
    stream->queue.pop_front();
    work();
}

// Runs the marker's stream up to the marker, and no further.
void run_until(std::shared_ptr<Marker> marker) {
    // Waiting for an event that was never recorded does nothing.
    if (!marker) return;
    while (!marker->is_reached) run_next(marker->stream);
}

void record_event(CUevent event, CUstream stream) {
    auto marker = std::make_shared<Marker>(Marker{stream, false, {}});
    event->marker = marker;
    stream->queue.push_back([marker] {
        marker->is_reached = true;
        marker->time = std::chrono::steady_clock::now();
    });
}

void enqueue_copy(void* target, const void* source, size_t bytes, CUstream stream) {
    // A graph cannot copy to or from pageable memory.
    if (stream->capture) {
        REQUIRE(device_memory.holds(target, bytes) || pinned_memory.holds(target, bytes));
        REQUIRE(device_memory.holds(source, bytes) || pinned_memory.holds(source, bytes));
    }
    stand_in::enqueue(stream, [=] { memcpy(target, source, bytes); });
}

void run_grid(CUfunc_st function, Index grid, unsigned threads_per_block,
              std::vector<unsigned long> arguments) {
    // A result that depends on the order of threads or blocks then differs from launch to launch.
    static std::mt19937 coin;
    auto order = coin() & 1 ? stand_in::Order::Falling : stand_in::Order::Rising;

    gridDim = grid;
    size_t block_count = (size_t)grid.x * grid.y;
    for (size_t done = 0; done < block_count; done++) {
        size_t block = stand_in::nth_in_order(done, block_count, order);
        blockIdx = {unsigned(block % grid.x), unsigned(block / grid.x)};
        function.poison_shared_memory();
        stand_in::run_block(threads_per_block, order, [&] { function.run_thread(arguments.data()); });
    }
}

}  // namespace

void stand_in::enqueue(CUstream stream, Work work) {
    ContextGuard guard;
    if (stream->capture) {
        stream->capture->nodes.push_back([work](CUstream target) { target->queue.push_back(work); });
    } else {
        stream->queue.push_back(work);
    }
}

bool stand_in::is_on_device(const void* start, size_t bytes) {
    std::lock_guard lock(driver_mutex);
    return device_memory.holds(start, bytes);
}

void stand_in::trace(const char* event, long number) {
    const char* path = getenv("STAND_IN_TRACE");
    if (!path) return;
    if (FILE* file = fopen(path, "a")) {
        fprintf(file, "%s %ld\n", event, number);
        fclose(file);
    }
}

// Devices and contexts

CUresult cuGetErrorString(CUresult status, const char** text) {
    *text = status == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : "failure";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = setting("STAND_IN_VERSION", 12000);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) {
    return gpu_count() == 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    *count = gpu_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    REQUIRE(ordinal < gpu_count());
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int capacity, CUdevice) {
    strncpy(name, "a stand-in", capacity);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
    *uuid = {};
    uuid->bytes[0] = device;
    return CUDA_SUCCESS;
}

// whaam asks only for the two parts of the compute capability.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    long architecture = setting("STAND_IN_ARCHITECTURE", 80);
    bool wants_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    *value = wants_major ? architecture / 10 : architecture % 10;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    stand_in::trace("device", device);
    *context = new CUctx_st;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext) {
    context_depth++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
    ContextGuard guard;
    context_depth--;
    return CUDA_SUCCESS;
}

// Memory

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    ContextGuard guard;
    *free = free_bytes();
    *total = total_bytes();
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t bytes) {
    ContextGuard guard;
    if (bytes > free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
    *start = (CUdeviceptr)device_memory.allocate(bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr start) {
    ContextGuard guard;
    device_memory.release((void*)start);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned) {
    ContextGuard guard;
    *start = pinned_memory.allocate(bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* start) {
    ContextGuard guard;
    pinned_memory.release(start);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
    ContextGuard guard;
    REQUIRE(device_memory.holds((void*)target, bytes));
    stand_in::trace(pinned_memory.holds(source, bytes) ? "pinned upload" : "upload", bytes);
    enqueue_copy((void*)target, source, bytes, stream);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
    ContextGuard guard;
    REQUIRE(device_memory.holds((void*)source, bytes));
    stand_in::trace("download", bytes);
    enqueue_copy(target, (void*)source, bytes, stream);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
    ContextGuard guard;
    REQUIRE(device_memory.holds((void*)target, bytes) && device_memory.holds((void*)source, bytes));
    enqueue_copy((void*)target, (void*)source, bytes, stream);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream stream) {
    ContextGuard guard;
    REQUIRE(device_memory.holds((void*)target, bytes));
    stand_in::enqueue(stream, [=] { memset((void*)target, value, bytes); });
    return CUDA_SUCCESS;
}

// Streams and graphs

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    ContextGuard guard;
    *stream = new CUstream_st{};
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ContextGuard guard;
    REQUIRE(!stream->capture);
    while (!stream->queue.empty()) run_next(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    ContextGuard guard;
    // The real driver also lets the stream's work finish.
    cuStreamSynchronize(stream);
    delete stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    ContextGuard guard;
    REQUIRE(!stream->capture);
    stream->queue.push_back([marker = event->marker] { run_until(marker); });
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    ContextGuard guard;
    REQUIRE(!stream->capture);
    stream->capture = new CUgraph_st;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    ContextGuard guard;
    *graph = stream->capture;
    stream->capture = nullptr;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    ContextGuard guard;
    delete graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    ContextGuard guard;
    stand_in::trace("record");
    *executable = new CUgraphExec_st{*graph};
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    ContextGuard guard;
    stand_in::trace("launch");
    for (auto& node : graph->nodes) node(stream);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    ContextGuard guard;
    delete graph;
    return CUDA_SUCCESS;
}

// Events

CUresult cuEventCreate(CUevent* event, unsigned) {
    ContextGuard guard;
    *event = new CUevent_st;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    ContextGuard guard;
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ContextGuard guard;
    REQUIRE(!stream->capture);
    record_event(event, stream);
    return CUDA_SUCCESS;
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    ContextGuard guard;
    // Without this flag, the host could not wait for an event inside a graph.
    REQUIRE(stream->capture && flags == CU_EVENT_RECORD_EXTERNAL);
    stream->capture->nodes.push_back([event](CUstream target) { record_event(event, target); });
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    ContextGuard guard;
    run_until(event->marker);
    return CUDA_SUCCESS;
}

// Later headers give this name to a second version, and whaam calls the first.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    ContextGuard guard;
    REQUIRE(start->marker->is_reached && end->marker->is_reached);
    std::chrono::duration<float, std::milli> elapsed = end->marker->time - start->marker->time;
    *milliseconds = elapsed.count();
    return CUDA_SUCCESS;
}

// Kernels

// The image is the shared library that the stand-in for NVRTC has built.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    ContextGuard guard;
    // The call gives no size, but the table of sections is the last part of the file.
    auto header = (const Elf64_Ehdr*)image;
    size_t bytes = header->e_shoff + header->e_shnum * header->e_shentsize;

    // The loader knows a library by its path, which must therefore be new each time.
    static int modules_loaded;
    std::string name = std::to_string(getpid()) + "-" + std::to_string(modules_loaded++);
    std::string path = std::string(getenv("STAND_IN_FOLDER")) + "/" + name;
    FILE* file = fopen(path.c_str(), "w");
    fwrite(image, 1, bytes, file);
    fclose(file);
    *module = (CUmodule)dlopen(path.c_str(), RTLD_NOW);
    unlink(path.c_str());
    return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* found, CUmodule module, const char* name) {
    ContextGuard guard;
    if (!dlsym(module, name)) return CUDA_ERROR_NOT_FOUND;
    CUfunction function = new CUfunc_st;
    function->parameter_count = (int (*)())dlsym(module, "parameter_count");
    function->poison_shared_memory = (void (*)())dlsym(module, "poison_shared_memory");
    function->run_thread = (void (*)(unsigned long*))dlsym(module, "run_thread");
    *found = function;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads_x, unsigned threads_y, unsigned threads_z,
                        unsigned dynamic_shared_bytes, CUstream stream, void** argument_pointers,
                        void** extra) {
    ContextGuard guard;
    REQUIRE(blocks_x > 0 && blocks_x < 1u << 31 && blocks_y > 0 && blocks_y <= 65535);
    // whaam uses none of these, so the stand-in lacks them.
    REQUIRE(blocks_z == 1 && threads_y == 1 && threads_z == 1 && !dynamic_shared_bytes && !extra);
    if (!stream->capture) stand_in::trace("launch");

    // The real driver also copies the arguments before it returns. whaam keeps each in 64 bits.
    std::vector<unsigned long> arguments(function->parameter_count());
    for (size_t i = 0; i < arguments.size(); i++) arguments[i] = *(unsigned long*)argument_pointers[i];

    if (stand_in::skips_computation()) return CUDA_SUCCESS;
    Index grid = {blocks_x, blocks_y};
    stand_in::enqueue(stream, [=] { run_grid(*function, grid, threads_x, arguments); });
    return CUDA_SUCCESS;
}
