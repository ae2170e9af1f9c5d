// What threads.cpp and instructions.cpp need of each other.
#pragma once

namespace stand_in {

constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned WARP_SIZE = 32;

// Executes one instruction for a whole warp, given the operands of each lane.
using WarpInstruction = void (*)(void* const* operands);

// Waits until all lanes of the running thread's warp have reached `instruction`, and executes it.
void execute_in_warp(WarpInstruction instruction, void* operands);

// Whether the running thread has started a `cp.async` for which it has not waited.
bool has_pending_copies();

}  // namespace stand_in
