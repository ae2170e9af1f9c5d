// Weights that stay in memory as small integer codes, with a scale and a zero point for each block.

// The Rust side has the same three constants.
// How many codes a thread decodes at a time. No block ends inside such a run.
constexpr int RUN = 8;
// How many bytes of codes a thread of `multiply_rows` loads at a time. No block ends inside them.
constexpr int LOADED_BYTES = 16;
// How many columns of the result a block of `multiply_rows` gives.
constexpr int BLOCK_COLUMNS = 16;

// A weight with a row for each column of the result. Its bytes are read without their sign.
template <int BITS, bool IS_SIGNED, int BLOCK, typename Scale, typename Zero> struct QuantizedWeight {
    static constexpr int CODES_PER_BYTE = 8 / BITS;
    static constexpr int CODES_PER_WORD = 32 / BITS;
    static constexpr float OFFSET = (1 << BITS) + (IS_SIGNED ? 128 : 0);

    MatrixOf<unsigned char> codes;
    MatrixOf<Scale> scales;
    MatrixOf<Zero> zero_points;

    // OFFSET plus code number `index` of `word`. Converting an integer is slow, so the code's bits
    // become the top of the fraction of the float 2^BITS.
    INLINE static float offset_code(unsigned word, int index) {
        if (IS_SIGNED) word ^= 0x80808080;
        int shift = 23 - BITS - index * BITS;
        unsigned moved = shift >= 0 ? word << shift : word >> -shift;
        unsigned fraction = moved & ((1 << BITS) - 1) << (23 - BITS);
        return __int_as_float((127 + BITS) << 23 | fraction);
    }

    // A BLOCK of 0 stands for a whole row.
    INLINE static int block_of(unsigned term) {
        return BLOCK == 0 ? 0 : term / (BLOCK == 0 ? 1 : BLOCK);
    }

    INLINE float scale(int row, int term) const {
        return to_float(scales.at(row, block_of(term)));
    }

    INLINE float offset_zero_point(int row, int term) const {
        return to_float(zero_points.at(row, block_of(term))) + OFFSET;
    }

    // Writes run number `run` of a row as floats. `target` has room for whole runs.
    template <typename T> INLINE void decode(MatrixOf<T> target, int row, int run) const {
        constexpr int BYTES = RUN / CODES_PER_BYTE;
        Vector<unsigned char, BYTES> bytes;
        if (codes.is_aligned) {
            bytes = load_vector<BYTES>(&codes.at(row, run * BYTES));
        } else {
            UNROLL for (int i = 0; i < BYTES; i++) bytes.at[i] = codes.at_or_zero(row, run * BYTES + i);
        }
        float run_scale = scale(row, run * RUN);
        float zero_point = offset_zero_point(row, run * RUN);
        Vector<T, RUN> values;
        UNROLL for (int i = 0; i < RUN; i++) {
            float code = offset_code(bytes.at[i / CODES_PER_BYTE], i % CODES_PER_BYTE);
            assign(values.at[i], (code - zero_point) * run_scale);
        }
        store_vector(&target.at(row, run * RUN), values);
    }

    // y = x w' for up to ROWS rows, decoding in registers. The rows of `x` and of the codes are
    // aligned, and end where a load does.
    //
    // Four neighbouring threads load 64 bytes of a row of codes, and a warp does so for BLOCK_COLUMNS
    // rows. The warps divide the depth among them. So a warp's loads of `x` touch few cache lines.
    template <int ROWS, typename X, typename Y>
    INLINE void multiply_rows(MatrixOf<X> x, MatrixOf<Y> y, int first_column) const {
        constexpr int LANES = 4;
        constexpr int COLUMNS_AT_ONCE = WARP_SIZE / LANES;
        constexpr int THREAD_COLUMNS = BLOCK_COLUMNS / COLUMNS_AT_ONCE;
        constexpr int WARPS = THREADS / WARP_SIZE;
        constexpr int LOADED_CODES = LOADED_BYTES * CODES_PER_BYTE;
        int warp = threadIdx.x / WARP_SIZE;
        int lane = threadIdx.x % LANES;
        int column_in_block = threadIdx.x % WARP_SIZE / LANES;

        float sums[THREAD_COLUMNS][ROWS] = {};
        for (int term = (warp * LANES + lane) * LOADED_CODES; term < x.columns;
             term += WARPS * LANES * LOADED_CODES) {
            Vector<unsigned, LOADED_BYTES / 4> words[THREAD_COLUMNS];
            float block_scales[THREAD_COLUMNS];
            float block_zero_points[THREAD_COLUMNS];
            UNROLL for (int j = 0; j < THREAD_COLUMNS; j++) {
                int column = smaller(first_column + column_in_block + j * COLUMNS_AT_ONCE, y.columns - 1);
                words[j] = load_vector<4>((const unsigned*)&codes.at(column, term / CODES_PER_BYTE));
                block_scales[j] = scale(column, term);
                block_zero_points[j] = offset_zero_point(column, term);
            }

            float dots[THREAD_COLUMNS][ROWS] = {};
            UNROLL for (int start = 0; start < LOADED_CODES; start += RUN) {
                UNROLL for (int row = 0; row < ROWS; row++) {
                    auto inputs = load_vector<RUN>(&x.at(smaller(row, x.rows - 1), term + start));
                    UNROLL for (int j = 0; j < THREAD_COLUMNS; j++) {
                        UNROLL for (int i = 0; i < RUN; i++) {
                            unsigned word = words[j].at[(start + i) / CODES_PER_WORD];
                            float code = offset_code(word, (start + i) % CODES_PER_WORD);
                            float steps = code - block_zero_points[j];
                            dots[j][row] = fmaf(to_float(inputs.at[i]), steps, dots[j][row]);
                        }
                    }
                }
            }
            UNROLL for (int j = 0; j < THREAD_COLUMNS; j++) {
                UNROLL for (int row = 0; row < ROWS; row++) {
                    sums[j][row] = fmaf(dots[j][row], block_scales[j], sums[j][row]);
                }
            }
        }

        __shared__ float warp_sums[WARPS][ROWS][BLOCK_COLUMNS];
        UNROLL for (int j = 0; j < THREAD_COLUMNS; j++) {
            UNROLL for (int row = 0; row < ROWS; row++) {
                float sum = reduce_lanes<Reduction::Sum>(sums[j][row], LANES);
                if (lane == 0) warp_sums[warp][row][column_in_block + j * COLUMNS_AT_ONCE] = sum;
            }
        }
        __syncthreads();
        int row = threadIdx.x / BLOCK_COLUMNS;
        int column = threadIdx.x % BLOCK_COLUMNS;
        if (!y.contains(row, first_column + column)) return;
        float total = 0;
        UNROLL for (int part = 0; part < WARPS; part++) total += warp_sums[part][row][column];
        assign(y.at(row, first_column + column), total);
    }
};
