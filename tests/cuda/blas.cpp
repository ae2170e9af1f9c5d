// A stand-in for cuBLASLt, NVIDIA's library of matmuls.
//
// It computes D = alpha op(A) op(B) + beta C + bias on batches of column-major matrices, where op
// may transpose, and then perhaps ReLU or GELU of that. Before that it checks the rules for shapes, types, alignment, overlap and the
// workspace. The constants and the rules are those of cublasLt.h and its manual.

#include <dlfcn.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <vector>

#include "stand_in.h"

namespace {

constexpr int SUCCESS = 0;

enum DataType { F32 = 0, BF16 = 14 };
enum ComputeType { COMPUTE_32F = 68, COMPUTE_32F_FAST_TF32 = 77 };
// All but the default are bits, which combine.
enum Epilogue {
    EPILOGUE_DEFAULT = 1,
    EPILOGUE_RELU = 2,
    EPILOGUE_BIAS = 4,
    EPILOGUE_GELU = 32,
    EPILOGUE_AUX = 128,
};
enum ReductionScheme { REDUCTION_IN_PLACE = 1, REDUCTION_ANY = 7 };

enum LayoutAttribute { BATCH_COUNT = 5, STRIDED_BATCH_OFFSET = 6 };
enum OperationAttribute {
    TRANSA = 3,
    TRANSB = 4,
    EPILOGUE = 7,
    BIAS_POINTER = 8,
    AUX_POINTER = 11,
    AUX_LD = 12,
};
// The alignments of B, C and D follow that of A.
enum PreferenceAttribute { MAX_WORKSPACE_BYTES = 1, REDUCTION_SCHEME_MASK = 3, MIN_ALIGNMENT_A = 5 };

enum Operand { OPERAND_A, OPERAND_B, OPERAND_C, OPERAND_D, OPERAND_COUNT };

// The attributes of a descriptor. Only declared ones can be set, and only with their exact size.
class Attributes {
  public:
    void declare(int name, size_t bytes, int64_t default_value) {
        attributes[name] = {bytes, default_value};
    }

    int64_t get(int name) const {
        return attributes.at(name).value;
    }

    void set(int name, const void* value, size_t bytes) {
        REQUIRE(attributes.count(name) && attributes[name].bytes == bytes);
        memcpy(&attributes[name].value, value, bytes);
    }

  private:
    struct Attribute {
        size_t bytes;
        int64_t value;
    };
    std::map<int, Attribute> attributes;
};

// How a batch of column-major matrices is stored.
struct Layout : Attributes {
    int type;
    int64_t rows;
    int64_t columns;
    int64_t column_stride;

    size_t element_bytes() const {
        return type == BF16 ? 2 : 4;
    }

    int64_t offset(int64_t batch, int64_t row, int64_t column) const {
        return batch * get(STRIDED_BATCH_OFFSET) + column * column_stride + row;
    }

    // From the first element to the end of the last.
    size_t span_bytes() const {
        int64_t last = offset(get(BATCH_COUNT) - 1, rows - 1, columns - 1);
        return (last + 1) * element_bytes();
    }
};

struct Operation : Attributes {
    int compute_type;
};

// What the heuristic was offered, kept in the 64 opaque bytes of an algorithm.
struct Algorithm {
    uint64_t workspace_bytes;
    uint64_t alignments[OPERAND_COUNT];
    uint64_t unused[3];
};

// One operand of a call.
struct Matrices {
    const void* data;
    Layout layout;

    bool overlaps(const Matrices& other) const {
        const char* start = (const char*)data;
        const char* other_start = (const char*)other.data;
        return start < other_start + other.layout.span_bytes() &&
               other_start < start + layout.span_bytes();
    }

    bool is_same_as(const Matrices& other) const {
        return data == other.data && layout.column_stride == other.layout.column_stride &&
               layout.get(STRIDED_BATCH_OFFSET) == other.layout.get(STRIDED_BATCH_OFFSET);
    }

    float element(int64_t batch, int64_t row, int64_t column, bool rounds_to_tf32) const {
        int64_t offset = layout.offset(batch, row, column);
        uint32_t bits;
        if (layout.type == BF16) {
            bits = (uint32_t)((const uint16_t*)data)[offset] << 16;
        } else {
            bits = ((const uint32_t*)data)[offset];
        }
        // TF32 keeps 10 of a float's 23 bits of fraction.
        if (rounds_to_tf32) bits = (bits + 0x1000) & ~0x1fffu;
        float value;
        memcpy(&value, &bits, sizeof value);
        return value;
    }

    // A bf16 is rounded to the nearest, and a tie to the even one.
    void store(int64_t batch, int64_t row, int64_t column, float value) const {
        int64_t offset = layout.offset(batch, row, column);
        if (layout.type == F32) {
            ((float*)data)[offset] = value;
            return;
        }
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        ((uint16_t*)data)[offset] = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }

    // One matrix, or its transpose, in row-major order and rounded as tensor cores would.
    std::vector<float> row_major(int64_t batch, bool transposes, bool rounds_to_tf32) const {
        std::vector<float> values(layout.rows * layout.columns);
        for (int64_t row = 0; row < layout.rows; row++) {
            for (int64_t column = 0; column < layout.columns; column++) {
                int64_t place = transposes ? column * layout.rows + row : row * layout.columns + column;
                values[place] = element(batch, row, column, rounds_to_tf32);
            }
        }
        return values;
    }
};

// One call of cublasLtMatmul. It holds copies of the descriptors, since it runs after the caller
// has destroyed them.
struct Matmul {
    Matrices a;
    Matrices b;
    Matrices c;
    Matrices d;
    bool transposes_a;
    bool transposes_b;
    bool rounds_to_tf32;
    float alpha;
    float beta;
    // A column with one number for each row of D, in D's type. Its data may be null.
    Matrices bias;
    int64_t epilogue;
    // Where GELU's input goes, if the epilogue has the bit for that.
    Matrices aux;

    float activated(float x) const {
        if (epilogue & EPILOGUE_GELU) {
            return 0.5 * x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
        }
        if (!(epilogue & EPILOGUE_RELU)) return x;
        // The manual does not say what becomes of a NaN, so tests try both.
        if (x != x) return getenv("STAND_IN_RELU_DROPS_NAN") ? 0 : x;
        return x > 0 ? x : 0;
    }

    // The length of each dot product.
    int64_t depth() const {
        return transposes_a ? a.layout.rows : a.layout.columns;
    }

    void check_shapes_and_types() const {
        REQUIRE((transposes_a ? a.layout.columns : a.layout.rows) == d.layout.rows);
        REQUIRE((transposes_b ? b.layout.columns : b.layout.rows) == depth());
        REQUIRE((transposes_b ? b.layout.rows : b.layout.columns) == d.layout.columns);
        REQUIRE(c.layout.rows == d.layout.rows && c.layout.columns == d.layout.columns);
        REQUIRE(a.layout.type == b.layout.type && c.layout.type == d.layout.type);
        REQUIRE(d.layout.type == F32 || a.layout.type == BF16);
        REQUIRE(!rounds_to_tf32 || a.layout.type == F32);
    }

    void check_memory(const Algorithm& algorithm) const {
        const Matrices* operands[OPERAND_COUNT] = {&a, &b, &c, &d};
        for (int operand = 0; operand < OPERAND_COUNT; operand++) {
            const Matrices& matrices = *operands[operand];
            uint64_t alignment = algorithm.alignments[operand];
            REQUIRE(matrices.layout.get(BATCH_COUNT) == d.layout.get(BATCH_COUNT));
            REQUIRE(stand_in::is_on_device(matrices.data, matrices.layout.span_bytes()));
            REQUIRE((size_t)matrices.data % alignment == 0);
            REQUIRE(alignment >= matrices.layout.element_bytes());
        }
        REQUIRE(!a.overlaps(d) && !b.overlaps(d));
        REQUIRE(!c.overlaps(d) || c.is_same_as(d));
    }

    void compute_batch(int64_t batch) const {
        // Both are laid out so that the terms of a dot product are neighbours.
        std::vector<float> left = a.row_major(batch, transposes_a, rounds_to_tf32);
        std::vector<float> right = b.row_major(batch, !transposes_b, rounds_to_tf32);
        int64_t terms = depth();
        for (int64_t column = 0; column < d.layout.columns; column++) {
            for (int64_t row = 0; row < d.layout.rows; row++) {
                double dot = 0;
                for (int64_t term = 0; term < terms; term++) {
                    dot += (double)left[row * terms + term] * right[column * terms + term];
                }
                // With beta = 0 the library does not read C, which may hold NaN.
                float scaled_addend = beta == 0 ? 0 : beta * c.element(batch, row, column, false);
                float row_bias = bias.data ? bias.element(0, row, 0, false) : 0;
                float sum = alpha * dot + scaled_addend + row_bias;
                if (epilogue & EPILOGUE_AUX) aux.store(batch, row, column, sum);
                d.store(batch, row, column, activated(sum));
            }
        }
    }

    const char* precision_name() const {
        if (a.layout.type == BF16) return "bf16";
        return rounds_to_tf32 ? "tf32" : "f32";
    }
};

}  // namespace

extern "C" {

// Each version of CUDA has a copy of this library, whose name ends in that version.
size_t cublasLtGetVersion() {
    Dl_info library;
    dladdr((void*)&cublasLtGetVersion, &library);
    return 10000 * atoi(strrchr(library.dli_fname, '.') + 1);
}

int cublasLtCreate(int** handle) {
    *handle = new int;
    return SUCCESS;
}

int cublasLtDestroy(int* handle) {
    delete handle;
    return SUCCESS;
}

int cublasLtMatrixLayoutCreate(Layout** created, int type, uint64_t rows, uint64_t columns,
                               int64_t column_stride) {
    REQUIRE(type == F32 || type == BF16);
    REQUIRE(rows > 0 && columns > 0 && column_stride >= (int64_t)rows);
    Layout* layout = new Layout;
    layout->type = type;
    layout->rows = rows;
    layout->columns = columns;
    layout->column_stride = column_stride;
    layout->declare(BATCH_COUNT, sizeof(int32_t), 1);
    layout->declare(STRIDED_BATCH_OFFSET, sizeof(int64_t), 0);
    *created = layout;
    return SUCCESS;
}

int cublasLtMatrixLayoutSetAttribute(Layout* layout, int name, const void* value, size_t bytes) {
    layout->set(name, value, bytes);
    return SUCCESS;
}

int cublasLtMatrixLayoutDestroy(Layout* layout) {
    delete layout;
    return SUCCESS;
}

int cublasLtMatmulDescCreate(Operation** created, int compute_type, int scale_type) {
    REQUIRE(compute_type == COMPUTE_32F || compute_type == COMPUTE_32F_FAST_TF32);
    REQUIRE(scale_type == F32);
    Operation* operation = new Operation;
    operation->compute_type = compute_type;
    operation->declare(TRANSA, sizeof(int32_t), 0);
    operation->declare(TRANSB, sizeof(int32_t), 0);
    operation->declare(EPILOGUE, sizeof(uint32_t), EPILOGUE_DEFAULT);
    operation->declare(BIAS_POINTER, sizeof(void*), 0);
    operation->declare(AUX_POINTER, sizeof(void*), 0);
    operation->declare(AUX_LD, sizeof(int64_t), 0);
    *created = operation;
    return SUCCESS;
}

int cublasLtMatmulDescSetAttribute(Operation* operation, int name, const void* value, size_t bytes) {
    operation->set(name, value, bytes);
    return SUCCESS;
}

int cublasLtMatmulDescDestroy(Operation* operation) {
    delete operation;
    return SUCCESS;
}

int cublasLtMatmulPreferenceCreate(Attributes** created) {
    Attributes* preference = new Attributes;
    preference->declare(MAX_WORKSPACE_BYTES, sizeof(uint64_t), 0);
    preference->declare(REDUCTION_SCHEME_MASK, sizeof(uint32_t), REDUCTION_ANY);
    for (int operand = 0; operand < OPERAND_COUNT; operand++) {
        preference->declare(MIN_ALIGNMENT_A + operand, sizeof(uint32_t), 256);
    }
    *created = preference;
    return SUCCESS;
}

int cublasLtMatmulPreferenceSetAttribute(Attributes* preference, int name, const void* value,
                                         size_t bytes) {
    preference->set(name, value, bytes);
    return SUCCESS;
}

int cublasLtMatmulPreferenceDestroy(Attributes* preference) {
    delete preference;
    return SUCCESS;
}

// Gives the most demanding algorithm that the preference allows: it needs all the workspace and all
// the alignment that it is offered. So a caller that promises more than it has is caught.
int cublasLtMatmulAlgoGetHeuristic(int*, Operation*, Layout*, Layout*, Layout*, Layout*,
                                   Attributes* preference, int wanted, Algorithm* algorithm,
                                   int* found) {
    REQUIRE(wanted > 0);
    // A reduction in place adds in no fixed order, so runs would differ.
    REQUIRE(!(preference->get(REDUCTION_SCHEME_MASK) & REDUCTION_IN_PLACE));
    algorithm->workspace_bytes = preference->get(MAX_WORKSPACE_BYTES);
    for (int operand = 0; operand < OPERAND_COUNT; operand++) {
        algorithm->alignments[operand] = preference->get(MIN_ALIGNMENT_A + operand);
    }
    *found = 1;
    return SUCCESS;
}

int cublasLtMatmul(int*, Operation* operation, const float* alpha, const void* a, Layout* a_layout,
                   const void* b, Layout* b_layout, const float* beta, const float* c,
                   Layout* c_layout, float* d, Layout* d_layout, Algorithm* algorithm,
                   void* workspace, size_t workspace_bytes, CUstream stream) {
    Matmul matmul;
    matmul.a = {a, *a_layout};
    matmul.b = {b, *b_layout};
    matmul.c = {c, *c_layout};
    matmul.d = {d, *d_layout};
    matmul.transposes_a = operation->get(TRANSA);
    matmul.transposes_b = operation->get(TRANSB);
    matmul.rounds_to_tf32 = operation->compute_type == COMPUTE_32F_FAST_TF32;
    matmul.alpha = *alpha;
    matmul.beta = *beta;
    matmul.epilogue = operation->get(EPILOGUE);
    int64_t activation = matmul.epilogue & ~EPILOGUE_BIAS;
    REQUIRE(matmul.epilogue == EPILOGUE_DEFAULT || matmul.epilogue == EPILOGUE_BIAS ||
            activation == EPILOGUE_RELU || (activation & ~EPILOGUE_AUX) == EPILOGUE_GELU);
    if (matmul.epilogue & EPILOGUE_AUX) {
        Matrices& aux = matmul.aux = {(const void*)operation->get(AUX_POINTER), *d_layout};
        aux.layout.column_stride = operation->get(AUX_LD);
        REQUIRE(aux.layout.column_stride % 8 == 0 && aux.layout.column_stride >= d_layout->rows);
        REQUIRE(d_layout->get(BATCH_COUNT) == 1);
        REQUIRE(stand_in::is_on_device(aux.data, aux.layout.span_bytes()));
        for (const Matrices& other : {matmul.a, matmul.b, matmul.c, matmul.d}) {
            REQUIRE(!aux.overlaps(other));
        }
    }
    if (matmul.epilogue & EPILOGUE_BIAS) {
        matmul.bias = {(const void*)operation->get(BIAS_POINTER), *d_layout};
        REQUIRE(stand_in::is_on_device(matmul.bias.data, d_layout->rows * d_layout->element_bytes()));
    } else {
        matmul.bias.data = nullptr;
    }

    matmul.check_shapes_and_types();
    matmul.check_memory(*algorithm);
    REQUIRE(workspace_bytes >= algorithm->workspace_bytes && (size_t)workspace % 256 == 0);
    REQUIRE(stand_in::is_on_device(workspace, workspace_bytes));

    stand_in::trace(matmul.precision_name());
    if (stand_in::skips_computation()) return SUCCESS;
    stand_in::enqueue(stream, [matmul] {
        for (int64_t batch = 0; batch < matmul.d.layout.get(BATCH_COUNT); batch++) {
            matmul.compute_batch(batch);
        }
    });
    return SUCCESS;
}

}  // extern "C"
