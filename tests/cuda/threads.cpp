// Runs the threads of one CUDA block as fibres on one thread of the host.
//
// A fibre runs until it returns from the kernel, or waits at a barrier or at an instruction that its
// warp executes together. Each warp runs all the way to the next barrier before another warp starts.
// That is as far ahead as a real warp could get, so a missing barrier gives a wrong result here.

#include <setjmp.h>
#include <ucontext.h>

#include "stand_in.h"
#include "warp.h"

Index threadIdx;
Index blockIdx;
Index gridDim;

namespace {

using stand_in::nth_in_order;
using stand_in::Order;
using stand_in::MAX_THREADS;
using stand_in::WARP_SIZE;

constexpr unsigned STACK_BYTES = 1 << 16;

// Why a fibre has handed control back to the scheduler.
enum class Pause { Returned, AtInstruction, AtBarrier };

struct Fibre {
    jmp_buf resume_point;
    // Null until the fibre first runs. It is then reused for every block of every kernel.
    void* stack;
    Pause pause;
    // The instruction at which it waits, and its operands.
    stand_in::WarpInstruction instruction;
    void* operands;
};

Fibre fibres[MAX_THREADS];
jmp_buf scheduler;
const std::function<void()>* current_body;
// Whether any thread's predicate was true at the last barrier, and at the coming one.
bool vote;
bool next_vote;

// Switches from the running fibre to the scheduler, and returns once the fibre is resumed.
void pause_fibre(Pause pause) {
    fibres[threadIdx.x].pause = pause;
    if (_setjmp(fibres[threadIdx.x].resume_point) == 0) _longjmp(scheduler, 1);
}

void fibre_main() {
    while (true) {
        (*current_body)();
        // Such a copy could arrive in the shared memory of a later block.
        REQUIRE(!stand_in::has_pending_copies());
        pause_fibre(Pause::Returned);
    }
}

// Runs one thread until its next pause.
void resume_fibre(unsigned thread) {
    threadIdx.x = thread;
    Fibre& fibre = fibres[thread];
    if (_setjmp(scheduler) != 0) return;
    if (fibre.stack != nullptr) _longjmp(fibre.resume_point, 1);

    // A context serves only to get onto a new stack, since each switch to one costs a system call.
    fibre.stack = malloc(STACK_BYTES);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fibre.stack;
    context.uc_stack.ss_flags = 0;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fibre_main, 0);
    setcontext(&context);
}

// Runs a warp, with all that its lanes do together, until it returns or reaches a barrier.
Pause run_warp(unsigned warp, Order order) {
    unsigned first_thread = warp * WARP_SIZE;
    Fibre* lanes = fibres + first_thread;
    while (true) {
        for (unsigned done = 0; done < WARP_SIZE; done++) {
            resume_fibre(first_thread + nth_in_order(done, WARP_SIZE, order));
        }
        // All lanes must take part in an instruction or a barrier.
        Pause pause = lanes[0].pause;
        for (unsigned lane = 0; lane < WARP_SIZE; lane++) REQUIRE(lanes[lane].pause == pause);
        if (pause != Pause::AtInstruction) return pause;

        void* operands[WARP_SIZE];
        for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
            REQUIRE(lanes[lane].instruction == lanes[0].instruction);
            operands[lane] = lanes[lane].operands;
        }
        lanes[0].instruction(operands);
    }
}

}  // namespace

int __syncthreads_or(int predicate) {
    next_vote |= predicate != 0;
    pause_fibre(Pause::AtBarrier);
    return vote;
}

void __syncthreads() {
    __syncthreads_or(false);
}

void stand_in::execute_in_warp(WarpInstruction instruction, void* operands) {
    fibres[threadIdx.x].instruction = instruction;
    fibres[threadIdx.x].operands = operands;
    pause_fibre(Pause::AtInstruction);
}

void stand_in::run_block(unsigned thread_count, Order order,
                         const std::function<void()>& thread_body) {
    REQUIRE(thread_count <= MAX_THREADS && thread_count % WARP_SIZE == 0);
    current_body = &thread_body;
    unsigned warp_count = thread_count / WARP_SIZE;
    while (true) {
        unsigned warps_at_barrier = 0;
        for (unsigned done = 0; done < warp_count; done++) {
            unsigned warp = nth_in_order(done, warp_count, order);
            if (run_warp(warp, order) == Pause::AtBarrier) warps_at_barrier++;
        }
        if (warps_at_barrier == 0) return;
        // No warp may return while others wait at a barrier.
        REQUIRE(warps_at_barrier == warp_count);
        vote = next_vote;
        next_vote = false;
    }
}
