// A stand-in for cuBLASLt, which computes D = alpha op(A) op(B) + beta C + bias on column-major
// matrices. Its numbers and rules are those of cublasLt.h and its manual.

#include <cstdint>
#include <cstring>
#include <map>
#include <vector>

#include "stand_in.h"

namespace {
enum { F32 = 0, BF16 = 14 };
enum { COMPUTE_32F = 68, COMPUTE_32F_FAST_TF32 = 77 };
enum { BATCH_COUNT = 5, STRIDED_BATCH_OFFSET = 6 };
enum { TRANSA = 3, TRANSB = 4, EPILOGUE = 7, BIAS_POINTER = 8 };
enum { MAX_WORKSPACE_BYTES = 1, REDUCTION_SCHEME_MASK = 3, MIN_ALIGNMENT_A = 5 };
enum { EPILOGUE_DEFAULT = 1, EPILOGUE_BIAS = 4, REDUCTION_IN_PLACE = 1 };

struct Attributes {
    struct Attribute { size_t bytes; int64_t value; };
    std::map<int, Attribute> all;
    int64_t operator[](int name) const { return all.at(name).value; }
    int set(int name, const void* value, size_t bytes) {
        REQUIRE(all.count(name) && all[name].bytes == bytes);
        memcpy(&all[name].value, value, bytes);
        return 0;
    }
};

struct Layout : Attributes {
    int type;
    int64_t rows, columns, leading;
    size_t element_bytes() const { return type == BF16 ? 2 : 4; }
    int64_t at(int64_t batch, int64_t row, int64_t column) const { return batch * (*this)[STRIDED_BATCH_OFFSET] + column * leading + row; }
    size_t bytes() const { return (at((*this)[BATCH_COUNT] - 1, rows - 1, columns - 1) + 1) * element_bytes(); }
};

struct Operation : Attributes { int compute; };

// What the search promised, in the 64 bytes of an algorithm.
struct Algorithm { uint64_t workspace_bytes, alignments[4], unused[3]; };

// op(matrix), in row-major order, as tensor cores would round it.
std::vector<float> rows_of(const Layout& layout, const void* data, int64_t batch, bool is_transposed, bool is_tf32) {
    std::vector<float> values(layout.rows * layout.columns);
    for (int64_t row = 0; row < layout.rows; row++) {
        for (int64_t column = 0; column < layout.columns; column++) {
            int64_t at = layout.at(batch, row, column);
            uint32_t bits = layout.type == BF16 ? (uint32_t)((const uint16_t*)data)[at] << 16 : ((const uint32_t*)data)[at];
            bits = is_tf32 ? (bits + 0x1000) & ~0x1fffu : bits;
            memcpy(&values[is_transposed ? column * layout.rows + row : row * layout.columns + column], &bits, 4);
        }
    }
    return values;
}
}  // namespace

#define BODY(...) { __VA_ARGS__; return 0; }

extern "C" {
int cublasLtCreate(int** handle) BODY(*handle = new int)
int cublasLtDestroy(int* handle) BODY(delete handle)

int cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t columns, int64_t leading) BODY(
    REQUIRE((type == F32 || type == BF16) && rows > 0 && columns > 0 && leading >= (int64_t)rows);
    *layout = new Layout{{{{BATCH_COUNT, {4, 1}}, {STRIDED_BATCH_OFFSET, {8, 0}}}}, type, (int64_t)rows, (int64_t)columns, leading})
int cublasLtMatrixLayoutSetAttribute(Layout* layout, int name, const void* value, size_t bytes) { return layout->set(name, value, bytes); }
int cublasLtMatrixLayoutDestroy(Layout* layout) BODY(delete layout)

int cublasLtMatmulDescCreate(Operation** operation, int compute, int scale_type) BODY(
    REQUIRE((compute == COMPUTE_32F || compute == COMPUTE_32F_FAST_TF32) && scale_type == F32);
    *operation = new Operation{{{{TRANSA, {4, 0}}, {TRANSB, {4, 0}}, {EPILOGUE, {4, EPILOGUE_DEFAULT}}, {BIAS_POINTER, {8, 0}}}}, compute})
int cublasLtMatmulDescSetAttribute(Operation* operation, int name, const void* value, size_t bytes) { return operation->set(name, value, bytes); }
int cublasLtMatmulDescDestroy(Operation* operation) BODY(delete operation)

int cublasLtMatmulPreferenceCreate(Attributes** wishes) BODY(
    *wishes = new Attributes{{{MAX_WORKSPACE_BYTES, {8, 0}}, {REDUCTION_SCHEME_MASK, {4, 7}}}};
    for (int operand = 0; operand < 4; operand++) (*wishes)->all[MIN_ALIGNMENT_A + operand] = {4, 256})
int cublasLtMatmulPreferenceSetAttribute(Attributes* wishes, int name, const void* value, size_t bytes) { return wishes->set(name, value, bytes); }
int cublasLtMatmulPreferenceDestroy(Attributes* wishes) BODY(delete wishes)

// The algorithm needs all the workspace and all the alignment that it is offered.
int cublasLtMatmulAlgoGetHeuristic(int*, Operation*, Layout*, Layout*, Layout*, Layout*, Attributes* wishes, int wanted, Algorithm* best, int* found) BODY(
    REQUIRE(wanted > 0 && !((*wishes)[REDUCTION_SCHEME_MASK] & REDUCTION_IN_PLACE));
    *found = 1, best->workspace_bytes = (*wishes)[MAX_WORKSPACE_BYTES];
    for (int operand = 0; operand < 4; operand++) best->alignments[operand] = (*wishes)[MIN_ALIGNMENT_A + operand])

int cublasLtMatmul(int*, Operation* operation, const float* alpha, const void* a, Layout* on_a, const void* b, Layout* on_b, const float* beta,
                   const float* c, Layout* on_c, float* d, Layout* on_d, Algorithm* algorithm, void* workspace, size_t workspace_bytes, CUstream stream) {
    const Layout A = *on_a, B = *on_b, C = *on_c, D = *on_d;
    bool flips_a = (*operation)[TRANSA], flips_b = (*operation)[TRANSB], is_tf32 = operation->compute == COMPUTE_32F_FAST_TF32;
    int64_t m = D.rows, n = D.columns, k = flips_a ? A.rows : A.columns;
    REQUIRE((flips_a ? A.columns : A.rows) == m && (flips_b ? B.columns : B.rows) == k && (flips_b ? B.rows : B.columns) == n);
    REQUIRE(C.rows == m && C.columns == n && A.type == B.type && C.type == F32 && D.type == F32 && !(is_tf32 && A.type != F32));
    REQUIRE(workspace_bytes >= algorithm->workspace_bytes && (size_t)workspace % 256 == 0 && stand_in::is_on_device(workspace, workspace_bytes));
    const void* data[] = {a, b, c, d};
    const Layout* layouts[] = {&A, &B, &C, &D};
    for (int at = 0; at < 4; at++) {
        const Layout& layout = *layouts[at];
        REQUIRE(layout[BATCH_COUNT] == D[BATCH_COUNT] && stand_in::is_on_device(data[at], layout.bytes()));
        REQUIRE((size_t)data[at] % algorithm->alignments[at] == 0 && algorithm->alignments[at] >= layout.element_bytes());
        bool is_apart = (const char*)data[at] + layout.bytes() <= (char*)d || (char*)d + D.bytes() <= (const char*)data[at];
        bool is_result = at >= 2 && data[at] == d && layout.leading == D.leading && layout[STRIDED_BATCH_OFFSET] == D[STRIDED_BATCH_OFFSET];
        REQUIRE(is_apart || is_result);
    }
    auto bias = (*operation)[EPILOGUE] == EPILOGUE_BIAS ? (const float*)(*operation)[BIAS_POINTER] : nullptr;
    REQUIRE(bias ? stand_in::is_on_device(bias, 4 * m) : (*operation)[EPILOGUE] == EPILOGUE_DEFAULT);
    stand_in::trace(A.type == BF16 ? "bf16" : is_tf32 ? "tf32" : "f32");
    if (stand_in::is_idle()) return 0;
    stand_in::enqueue(stream, [=, alpha = *alpha, beta = *beta] {
        for (int64_t batch = 0; batch < D[BATCH_COUNT]; batch++) {
            auto left = rows_of(A, a, batch, flips_a, is_tf32), right = rows_of(B, b, batch, !flips_b, is_tf32);
            for (int64_t column = 0; column < n; column++) {
                const float* addend = c + C.at(batch, 0, column);
                float* result = d + D.at(batch, 0, column);
                for (int64_t row = 0; row < m; row++) {
                    double sum = 0;
                    for (int64_t step = 0; step < k; step++) sum += (double)left[row * k + step] * right[column * k + step];
                    result[row] = alpha * sum + (beta == 0 ? 0 : beta * addend[row]) + (bias ? bias[row] : 0);
                }
            }
        }
    });
    return 0;
}
}
