// The instructions that a warp executes together, and the others that kernels write in PTX.
//
// Each follows its section of NVIDIA's "Parallel Thread Execution ISA", and uses the manual's names.
// Nothing here knows how whaam's kernels lay out their tiles.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "stand_in.h"
#include "warp.h"

// The bounds of the running kernel's shared memory. shim.h declares the same.
struct SharedMemory {
    const char* start;
    const char* end;
};

namespace {

using stand_in::execute_in_warp;
using stand_in::WARP_SIZE;

// Whether an instruction may move 16 bytes to or from `address`.
bool is_aligned_in(SharedMemory shared, const void* address) {
    auto start = (const char*)address;
    return (size_t)start % 16 == 0 && start >= shared.start && start + 16 <= shared.end;
}

struct Shuffle {
    unsigned long sent;
    int distance;
    unsigned long received;
};

void execute_shuffle(void* const* operands) {
    auto lanes = (Shuffle* const*)operands;
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        lanes[lane]->received = lanes[lane ^ lanes[lane]->distance]->sent;
    }
}

void execute_any(void* const* operands) {
    auto predicates = (bool* const*)operands;
    bool any = false;
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) any |= *predicates[lane];
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) *predicates[lane] = any;
}

// One lane's fragments. A register holds two bf16, the one with the lower number in its low half.
struct Mma {
    uint32_t a[4];
    uint32_t b[2];
    float c[4];
};

float element(const uint32_t* registers, int i) {
    uint32_t bits = registers[i / 2] >> (i % 2 * 16) << 16;
    return __builtin_bit_cast(float, bits);
}

// "Matrix Fragments for mma.m16n8k16 with floating point type"
void execute_mma(void* const* operands) {
    auto lanes = (Mma* const*)operands;
    float a[16][16];
    float b[16][8];
    for (unsigned laneid = 0; laneid < WARP_SIZE; laneid++) {
        int group_id = laneid >> 2;
        int thread_in_group = laneid % 4;
        for (int i = 0; i < 8; i++) {
            int row = i < 2 || (4 <= i && i < 6) ? group_id : group_id + 8;
            int column = thread_in_group * 2 + (i & 1) + (i < 4 ? 0 : 8);
            a[row][column] = element(lanes[laneid]->a, i);
        }
        for (int i = 0; i < 4; i++) {
            int row = thread_in_group * 2 + (i & 1) + (i < 2 ? 0 : 8);
            b[row][group_id] = element(lanes[laneid]->b, i);
        }
    }

    // The manual promises at least single precision, and leaves the order of the sum open.
    float product[16][8] = {};
    for (int row = 0; row < 16; row++) {
        for (int k = 0; k < 16; k++) {
            for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
        }
    }

    for (unsigned laneid = 0; laneid < WARP_SIZE; laneid++) {
        int group_id = laneid >> 2;
        int thread_in_group = laneid % 4;
        for (int i = 0; i < 4; i++) {
            int row = i < 2 ? group_id : group_id + 8;
            lanes[laneid]->c[i] += product[row][thread_in_group * 2 + (i & 1)];
        }
    }
}

struct Ldmatrix {
    const uint16_t* row;
    unsigned* r;
};

// "Warp-level matrix load instruction: ldmatrix". Threads 8n to 8n + 7 give the rows of matrix n,
// which goes to register n. Each group of four threads receives one row, or with .trans one column.
template <bool IS_TRANSPOSED> void execute_ldmatrix(void* const* operands) {
    auto lanes = (Ldmatrix* const*)operands;
    for (int matrix = 0; matrix < 4; matrix++) {
        Ldmatrix* const* rows = lanes + 8 * matrix;
        // A bank conflict gives the right result, but late. There are 32 banks of 4 bytes.
        bool banks_are_taken[8] = {};
        for (int row = 0; row < 8; row++) {
            size_t banks = (size_t)rows[row]->row % 128 / 16;
            REQUIRE(!banks_are_taken[banks]);
            banks_are_taken[banks] = true;
        }

        auto at = [&](int row, int column) -> unsigned {
            return IS_TRANSPOSED ? rows[column]->row[row] : rows[row]->row[column];
        };
        for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
            int row = lane / 4;
            int column = lane % 4 * 2;
            lanes[lane]->r[matrix] = at(row, column) | at(row, column + 1) << 16;
        }
    }
}

struct PendingCopy {
    void* target;
    const void* source;
    int source_bytes;
};

std::vector<PendingCopy> pending_copies[stand_in::MAX_THREADS];

// Rounds to the nearest, and a tie to the even one. NaN becomes the canonical NaN.
unsigned round_to_bf16(float value) {
    if (std::isnan(value)) return 0x7fff;
    auto bits = __builtin_bit_cast(uint32_t, value);
    uint32_t kept = bits >> 16;
    uint32_t rest = bits & 0xffff;
    return rest > 0x8000 || (rest == 0x8000 && kept % 2 == 1) ? kept + 1 : kept;
}

}  // namespace

unsigned long shuffle_xor(unsigned mask, unsigned long bits, int distance) {
    REQUIRE(mask == ~0u && distance < (int)WARP_SIZE);
    Shuffle operands = {bits, distance, 0};
    execute_in_warp(execute_shuffle, &operands);
    return operands.received;
}

int __any_sync(unsigned mask, int predicate) {
    REQUIRE(mask == ~0u);
    bool operand = predicate;
    execute_in_warp(execute_any, &operand);
    return operand;
}

void __syncwarp() {
    execute_in_warp([](void* const*) {}, nullptr);
}

void mma_m16n8k16(float& c0, float& c1, float& c2, float& c3, const unsigned (&a)[4], unsigned b0,
                  unsigned b1) {
    Mma operands = {{a[0], a[1], a[2], a[3]}, {b0, b1}, {c0, c1, c2, c3}};
    execute_in_warp(execute_mma, &operands);
    c0 = operands.c[0];
    c1 = operands.c[1];
    c2 = operands.c[2];
    c3 = operands.c[3];
}

void ldmatrix(unsigned (&r)[4], const void* row, bool is_transposed, SharedMemory shared) {
    REQUIRE(is_aligned_in(shared, row));
    Ldmatrix operands = {(const uint16_t*)row, r};
    execute_in_warp(is_transposed ? execute_ldmatrix<true> : execute_ldmatrix<false>, &operands);
}

// A real copy may arrive at any time until the wait. So the old contents are lost at once here, and
// the new ones come last: a read that is too early or too late finds NaN.
void cp_async(void* target, const void* source, int source_bytes, SharedMemory shared) {
    REQUIRE(is_aligned_in(shared, target) && (size_t)source % 16 == 0);
    REQUIRE(0 <= source_bytes && source_bytes <= 16 && stand_in::is_on_device(source, source_bytes));
    memset(target, 0xff, 16);
    pending_copies[threadIdx.x].push_back({target, source, source_bytes});
}

// It waits only for the running thread's copies.
void cp_async_wait_all() {
    for (PendingCopy copy : pending_copies[threadIdx.x]) {
        memset(copy.target, 0, 16);
        memcpy(copy.target, copy.source, copy.source_bytes);
    }
    pending_copies[threadIdx.x].clear();
}

bool stand_in::has_pending_copies() {
    return !pending_copies[threadIdx.x].empty();
}

unsigned cvt_bf16x2(float upper, float lower) {
    return round_to_bf16(upper) << 16 | round_to_bf16(lower);
}

// The real one may be 2 units in the last place off. With .ftz, a subnormal result becomes zero.
float ex2_approx(float exponent) {
    float result = exp2f(exponent);
    return std::fpclassify(result) == FP_SUBNORMAL ? 0 : result;
}
