// What the stand-ins for NVIDIA's libraries share.
#pragma once

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <functional>

// A rule of NVIDIA's documentation, whose breach a real device might not report.
#define REQUIRE(rule)                                                               \
    if (!(rule)) {                                                                  \
        fprintf(stderr, "%s:%d: whaam broke the rule %s\n", __FILE__, __LINE__, #rule); \
        abort();                                                                    \
    }

namespace stand_in {
// Adds work to the stream, or to the graph that it is recording.
void enqueue(CUstream stream, std::function<void()> work);
// Whether these bytes lie in one allocation on the device.
bool is_on_device(const void* start, size_t bytes);
// Appends a line to the file that STAND_IN_TRACE names.
void trace(const char* what, long number = 0);
// Whether kernels and products are only checked, since they are too large to run here.
inline bool is_idle() { return getenv("STAND_IN_IDLE"); }
// Runs one block of `count` threads, in rising or falling order.
void run_block(unsigned count, bool is_reversed, const std::function<void()>& thread);
}  // namespace stand_in
