// A block's threads as fibres. Each warp runs as far ahead as it may, so that a missing barrier shows.

#include <setjmp.h>
#include <ucontext.h>

#include "stand_in.h"

struct Index { unsigned x, y; };
Index threadIdx, blockIdx, gridDim;

namespace {
constexpr unsigned MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 1 << 16;

enum State { RETURNED, AT_SHUFFLE, AT_BARRIER };
struct Fibre {
    jmp_buf place;
    void* stack;
    State state;
    float given, taken;
    int distance;
} fibres[MOST_THREADS];

jmp_buf scheduler;
const std::function<void()>* body;

void pause(State state) {
    fibres[threadIdx.x].state = state;
    if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void live() {
    for (;;) (*body)(), pause(RETURNED);
}

// A context only starts a fibre, since switching to one costs a system call.
void resume(unsigned thread) {
    Fibre& fibre = fibres[threadIdx.x = thread];
    if (_setjmp(scheduler)) return;
    if (fibre.stack) _longjmp(fibre.place, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fibre.stack = malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, live, 0);
    setcontext(&context);
}

State run_warp(unsigned first, bool is_reversed) {
    for (Fibre* lanes = fibres + first;;) {
        for (unsigned lane = 0; lane < WARP; lane++) resume(first + (is_reversed ? WARP - 1 - lane : lane));
        for (unsigned lane = 0; lane < WARP; lane++) REQUIRE(lanes[lane].state == lanes[0].state);
        if (lanes[0].state != AT_SHUFFLE) return lanes[0].state;
        for (unsigned lane = 0; lane < WARP; lane++) lanes[lane].taken = lanes[lane ^ lanes[lane].distance].given;
    }
}
}  // namespace

void __syncthreads() { pause(AT_BARRIER); }

float __shfl_xor_sync(unsigned mask, float value, int distance) {
    REQUIRE(mask == ~0u && distance < (int)WARP);
    fibres[threadIdx.x].given = value, fibres[threadIdx.x].distance = distance;
    pause(AT_SHUFFLE);
    return fibres[threadIdx.x].taken;
}

void stand_in::run_block(unsigned count, bool is_reversed, const std::function<void()>& thread) {
    REQUIRE(count <= MOST_THREADS && count % WARP == 0);
    body = &thread;
    for (unsigned waiting = count; waiting;) {
        waiting = 0;
        for (unsigned first = 0; first < count; first += WARP) {
            waiting += WARP * (run_warp(is_reversed ? count - WARP - first : first, is_reversed) == AT_BARRIER);
        }
        REQUIRE(waiting == 0 || waiting == count);
    }
}
