// Small matmuls in bf16 on tensor cores, for compute capability 8.0 and later.
//
// A block copies rows of its operands to shared memory. Each warp then multiplies WARP_ROWS rows of
// the left operand, and keeps the sums in f32, spread over its threads as a `Patch`.
//
// Loops over registers are unrolled, because an array with a variable index would live in memory.

// The number of threads in a block of these kernels. The Rust side has the same constant.
constexpr int TENSOR_THREADS = 128;
constexpr int WARPS = TENSOR_THREADS / WARP_SIZE;
// The rows and the depth of one `mma` instruction.
constexpr int WARP_ROWS = 16;
constexpr int DEPTH = 16;
// This many neighbouring threads share each row of a patch.
constexpr int QUAD = 4;
// The number of bf16 in the 16 bytes that one instruction moves.
constexpr int CHUNK = 8;

// Two bf16 in each word, the earlier one in the lower half.
struct __align__(16) Chunk {
    unsigned pairs[CHUNK / 2];
};

// One PTX instruction each. The tests also build each kernel for the host, and bring their own.
#ifdef __CUDA_ARCH__
INLINE unsigned shared_address(const void* pointer) {
    return __cvta_generic_to_shared(pointer);
}

INLINE void mma_m16n8k16(float& c0, float& c1, float& c2, float& c3, const unsigned (&a)[4],
                         unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE void ldmatrix_x4(unsigned (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

INLINE void ldmatrix_x4_trans(unsigned (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Starts to copy `source_bytes` to shared memory, and to fill the rest of 16 bytes with zeros.
INLINE void cp_async_16(void* target, const void* source, int source_bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)),
                   "r"(source_bytes)
                 : "memory");
}

INLINE void cp_async_wait_all() {
    asm volatile("cp.async.wait_all;" : : : "memory");
}

INLINE unsigned cvt_bf16x2(float upper, float lower) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(upper), "f"(lower));
    return pair;
}

INLINE float ex2_approx(float exponent) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
    return result;
}
#endif

INLINE unsigned bf16_pair(float first, float second) {
    return cvt_bf16x2(second, first);
}

// Element number `index` of `chunk`.
INLINE float element_of(const Chunk& chunk, int index) {
    unsigned pair = chunk.pairs[index / 2];
    return __int_as_float(index % 2 == 0 ? pair << 16 : pair & 0xffff0000);
}

INLINE int lane_index() {
    return threadIdx.x % WARP_SIZE;
}

INLINE int warp_index() {
    return threadIdx.x / WARP_SIZE;
}

// A row in shared memory. WIDTH is a multiple of DEPTH, so with the padding a row has an odd number
// of chunks. The eight rows that `ldmatrix` reads at once then lie in different banks.
template <int WIDTH> struct __align__(16) SharedRow {
    bf16 at[WIDTH + CHUNK];

    INLINE Chunk& chunk(int column) {
        return *(Chunk*)&at[column];
    }
};

template <typename T> constexpr bool IS_BF16 = false;
template <> constexpr bool IS_BF16<bf16> = true;

// The elements of a row from `column` on, rounded to bf16, with zeros past the edges.
template <typename T> INLINE Chunk read_chunk(MatrixOf<T> matrix, int row, int column) {
    Vector<T, CHUNK> elements;
    if (matrix.is_aligned) {
        if (!matrix.contains(row, column)) return {};
        if (IS_BF16<T>) return *(const Chunk*)&matrix.at(row, column);
        elements = load_vector<CHUNK>(&matrix.at(row, column));
    } else {
        UNROLL for (int i = 0; i < CHUNK; i++) elements.at[i] = matrix.at_or_zero(row, column + i);
    }
    Chunk chunk;
    UNROLL for (int i = 0; i < CHUNK; i += 2) {
        chunk.pairs[i / 2] = bf16_pair(to_float(elements.at[i]), to_float(elements.at[i + 1]));
    }
    return chunk;
}

// Starts to copy what `read_chunk` would give to shared memory. It is there after `finish_copies`.
template <typename T> INLINE void copy_chunk(Chunk& target, MatrixOf<T> matrix, int row, int column) {
    if (IS_BF16<T> && matrix.is_aligned) {
        bool is_inside = matrix.contains(row, column);
        const T* source = is_inside ? &matrix.at(row, column) : matrix.data;
        cp_async_16(&target, source, is_inside ? sizeof(Chunk) : 0);
    } else {
        target = read_chunk(matrix, row, column);
    }
}

// The block starts to copy ROWS rows of `matrix`, from `first_row` on.
template <int ROWS, int WIDTH, typename T>
INLINE void copy_rows(SharedRow<WIDTH>* target, MatrixOf<T> matrix, int first_row) {
    constexpr unsigned CHUNKS_PER_ROW = WIDTH / CHUNK;
    // A thread keeps to one column, so its addresses differ by a constant.
    constexpr int ROWS_PER_TURN = TENSOR_THREADS / CHUNKS_PER_ROW;
    int column = threadIdx.x % CHUNKS_PER_ROW * CHUNK;
    int row_in_turn = threadIdx.x / CHUNKS_PER_ROW;
    if (row_in_turn >= ROWS_PER_TURN) return;
    UNROLL for (int start = 0; start < ROWS; start += ROWS_PER_TURN) {
        int row = start + row_in_turn;
        if (ROWS % ROWS_PER_TURN != 0 && row >= ROWS) break;
        copy_chunk(target[row].chunk(column), matrix, first_row + row, column);
    }
}

// Waits until the copies of all threads have arrived. It is a barrier too.
INLINE void finish_copies() {
    cp_async_wait_all();
    __syncthreads();
}

// This thread's part of a warp's WARP_ROWS x COLUMNS sums. `at[i][j]` is in row `patch_row(i)` and
// column `patch_column(j)`.
constexpr int PATCH_ROWS = 2;
template <int COLUMNS> struct Patch {
    static constexpr int LEN = COLUMNS / QUAD;
    float at[PATCH_ROWS][LEN];

    INLINE void scale_row(int i, float factor) {
        UNROLL for (int j = 0; j < LEN; j++) at[i][j] *= factor;
    }

    // Adds a product to the 16 columns from `first_column` on. `right` has the two fragments of the
    // first eight columns, and then those of the others.
    INLINE void add_product(int first_column, const unsigned (&left)[4], const unsigned (&right)[4]) {
        UNROLL for (int half = 0; half < 2; half++) {
            int j = first_column / QUAD + 2 * half;
            mma_m16n8k16(at[0][j], at[0][j + 1], at[1][j], at[1][j + 1], left, right[2 * half],
                         right[2 * half + 1]);
        }
    }
};

// Counted from the first row of the block, whose warps lie one below the other.
INLINE int patch_row(int i) {
    return warp_index() * WARP_ROWS + lane_index() / QUAD + 8 * i;
}

INLINE int patch_column(int j) {
    return j / 2 * 8 + lane_index() % QUAD * 2 + j % 2;
}

// A warp's WARP_ROWS rows of a left operand, in registers.
template <int WIDTH> struct LeftRows {
    unsigned fragments[WIDTH / DEPTH][4];

    // `rows` are those of the whole block.
    INLINE void load(const SharedRow<WIDTH>* rows) {
        const SharedRow<WIDTH>& row = rows[warp_index() * WARP_ROWS + lane_index() % WARP_ROWS];
        UNROLL for (int start = 0; start < WIDTH; start += DEPTH) {
            ldmatrix_x4(fragments[start / DEPTH], &row.at[start + lane_index() / WARP_ROWS * CHUNK]);
        }
    }
};

// Adds the dot products of the rows of `left` with COUNT rows of `right` to `dots`.
template <int COUNT, int WIDTH>
INLINE void add_dots(const LeftRows<WIDTH>& left, const SharedRow<WIDTH>* right, Patch<COUNT>& dots) {
    int lane_row = lane_index() / 16 * 8 + lane_index() % 8;
    int lane_column = lane_index() / 8 % 2 * CHUNK;
    UNROLL for (int start = 0; start < WIDTH; start += DEPTH) {
        UNROLL for (int first = 0; first < COUNT; first += 16) {
            unsigned fragments[4];
            ldmatrix_x4(fragments, &right[first + lane_row].at[start + lane_column]);
            dots.add_product(first, left.fragments[start / DEPTH], fragments);
        }
    }
}

// Rounds `weights` to bf16, multiplies them by COUNT rows of `values`, and adds that to `sums`. Sums
// are spread over the threads just as a left operand is, so the weights never leave their registers.
template <int COUNT, int WIDTH>
INLINE void add_weighted_rows(const Patch<COUNT>& weights, const SharedRow<WIDTH>* values,
                              Patch<WIDTH>& sums) {
    int lane_row = lane_index() % DEPTH;
    int lane_column = lane_index() / DEPTH * CHUNK;
    UNROLL for (int start = 0; start < COUNT; start += DEPTH) {
        unsigned left[4];
        UNROLL for (int fragment = 0; fragment < 4; fragment++) {
            const float* pair = &weights.at[fragment % 2][start / QUAD + fragment / 2 * 2];
            left[fragment] = bf16_pair(pair[0], pair[1]);
        }
        UNROLL for (int first = 0; first < WIDTH; first += 16) {
            unsigned fragments[4];
            ldmatrix_x4_trans(fragments, &values[start + lane_row].at[first + lane_column]);
            sums.add_product(first, left, fragments);
        }
    }
}

// Writes the patches of the block to `result`, from `first_row` on. Rows of bf16 pass through
// `staging`, which no warp may still be reading, so that each store has 16 bytes.
template <int WIDTH, typename T>
INLINE void store_rows(const Patch<WIDTH>& patch, SharedRow<WIDTH>* staging, MatrixOf<T> result,
                       int first_row) {
    bool is_staged = IS_BF16<T> && result.is_aligned;
    UNROLL for (int i = 0; i < PATCH_ROWS; i++) {
        UNROLL for (int j = 0; j < patch.LEN; j += 2) {
            int row = first_row + patch_row(i);
            int column = patch_column(j);
            if (is_staged) {
                *(unsigned*)&staging[patch_row(i)].at[column] =
                    bf16_pair(patch.at[i][j], patch.at[i][j + 1]);
                continue;
            }
            Vector<T, 2> pair;
            assign(pair.at[0], patch.at[i][j]);
            assign(pair.at[1], patch.at[i][j + 1]);
            if (result.is_aligned) {
                if (result.contains(row, column)) store_vector(&result.at(row, column), pair);
            } else {
                if (result.contains(row, column)) result.at(row, column) = pair.at[0];
                if (result.contains(row, column + 1)) result.at(row, column + 1) = pair.at[1];
            }
        }
    }
    if (!is_staged) return;

    __syncwarp();
    constexpr unsigned CHUNKS_PER_ROW = WIDTH / CHUNK;
    UNROLL for (int start = 0; start < WARP_ROWS * CHUNKS_PER_ROW; start += WARP_SIZE) {
        int row = warp_index() * WARP_ROWS + (start + lane_index()) / CHUNKS_PER_ROW;
        int column = (start + lane_index()) % CHUNKS_PER_ROW * CHUNK;
        if (result.contains(first_row + row, column)) {
            *(Chunk*)&result.at(first_row + row, column) = staging[row].chunk(column);
        }
    }
}
