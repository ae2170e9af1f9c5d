// What the stand-ins for NVIDIA's driver and libraries share.
//
// The stand-ins let the tests run the GPU back end on a machine without a GPU. Each is a shared
// library that whaam loads in place of the real one. tests/cuda_stand_ins.py builds them.
#pragma once

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <functional>

// Ends the process unless a rule of NVIDIA's documentation holds. A real device might not report
// the breach, and give wrong results only now and then.
#define REQUIRE(rule)                                                                       \
    do {                                                                                    \
        if (!(rule)) {                                                                      \
            fprintf(stderr, "%s:%d: whaam broke the rule %s\n", __FILE__, __LINE__, #rule); \
            abort();                                                                        \
        }                                                                                   \
    } while (false)

// CUDA's built-in variables, without the third axis that whaam never uses. shim.h declares the same
// for the kernels, and threads.cpp defines them.
struct Index {
    unsigned x;
    unsigned y;
};
extern Index threadIdx;
extern Index blockIdx;
extern Index gridDim;

namespace stand_in {

// The order in which blocks, warps and threads run. A correct kernel gives the same result in both.
enum class Order { Rising, Falling };

// The number of the item that runs after `done` others, out of `count`.
inline size_t nth_in_order(size_t done, size_t count, Order order) {
    return order == Order::Rising ? done : count - 1 - done;
}

// Adds work to the stream, or to the graph that the stream is recording.
void enqueue(CUstream stream, std::function<void()> work);

// Whether these bytes lie within one allocation on the device.
bool is_on_device(const void* start, size_t bytes);

// Appends a line to the file that STAND_IN_TRACE names, in which tests count events.
void trace(const char* event, long number = 0);

// Whether kernels and matmuls are checked but not run, as for models that are too large to run here.
inline bool skips_computation() {
    return getenv("STAND_IN_IDLE") != nullptr;
}

// Runs one block of a kernel: `thread_body` once for each value of threadIdx.x below `thread_count`.
void run_block(unsigned thread_count, Order order, const std::function<void()>& thread_body);

}  // namespace stand_in
