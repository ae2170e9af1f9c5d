// The matmul of one time step of a recurrent layer, whose product stays in shared memory for the cell.
//
// Such a matmul is small, so its time is mostly the wait for its loads. The warps therefore divide
// the depth among them, and load their operands straight to registers, with no barrier in between.

// The Rust side has the same BLOCK_EXAMPLES and SLICE.
constexpr int BLOCK_EXAMPLES = 32;
// How many terms of a dot product a warp takes at a time: a chunk for each thread of a quad.
constexpr int SLICE = QUAD * CHUNK;
constexpr int ROW_WARPS = BLOCK_EXAMPLES / WARP_ROWS;
constexpr int DEPTH_WARPS = THREADS / WARP_SIZE / ROW_WARPS;
constexpr int MAX_COLUMNS = 64;

// The padding puts the rows that a warp writes at once in different banks.
__shared__ __align__(8) float partial_sums[DEPTH_WARPS][BLOCK_EXAMPLES][MAX_COLUMNS + 8];

// An element of the state. One past the edges is moved onto them, so that it can be loaded.
struct Place {
    int example;
    int unit;
    bool is_inside;
};

// A block's part of a step: BLOCK_EXAMPLES examples, and UNITS hidden units of each of GATES gates.
template <int GATES, int UNITS> struct StepTile {
    static constexpr int COLUMNS = GATES * UNITS;
    static_assert(COLUMNS <= MAX_COLUMNS && UNITS % 8 == 0);

    int examples;
    int units;
    unsigned example_block;
    unsigned unit_block;

    // Multiplies `left` by the transpose of `weights`. Their rows are aligned, and WIDTH long.
    template <int WIDTH> INLINE void multiply(MatrixOf<bf16> left, MatrixOf<bf16> weights) const {
        int row = warp_index() % ROW_WARPS * WARP_ROWS + lane_index() / QUAD;
        int depth_warp = warp_index() / ROW_WARPS;
        Patch<COLUMNS> sums = {};
        _Pragma("unroll 4") for (int start = 0; start < WIDTH; start += DEPTH_WARPS * SLICE) {
            if (WIDTH % (DEPTH_WARPS * SLICE) != 0 && start + depth_warp * SLICE >= WIDTH) break;
            // `mma` expects other terms in this thread. But both operands are reordered alike, which
            // leaves their dot products as they are.
            int term = start + depth_warp * SLICE + lane_index() % QUAD * CHUNK;
            Chunk upper = *(const Chunk*)&left.at(at(row, 0).example, term);
            Chunk lower = *(const Chunk*)&left.at(at(row + 8, 0).example, term);
            UNROLL for (int first = 0; first < COLUMNS; first += 8) {
                int unit = at(0, first % UNITS + lane_index() / QUAD).unit;
                Chunk right = *(const Chunk*)&weights.at(first / UNITS * units + unit, term);
                int j = first / QUAD;
                UNROLL for (int pair = 0; pair < CHUNK / 2; pair += 2) {
                    unsigned fragments[4] = {upper.pairs[pair], lower.pairs[pair],
                                             upper.pairs[pair + 1], lower.pairs[pair + 1]};
                    mma_m16n8k16(sums.at[0][j], sums.at[0][j + 1], sums.at[1][j], sums.at[1][j + 1],
                                 fragments, right.pairs[pair], right.pairs[pair + 1]);
                }
            }
        }

        UNROLL for (int i = 0; i < PATCH_ROWS; i++) {
            UNROLL for (int j = 0; j < sums.LEN; j += 2) {
                Vector<float, 2> pair = {{sums.at[i][j], sums.at[i][j + 1]}};
                store_vector(&partial_sums[depth_warp][row + 8 * i][patch_column(j)], pair);
            }
        }
        __syncthreads();
    }

    // The threads take the tile's elements in turns.
    INLINE Place place(int turn) const {
        return at(row_in_turn(turn), threadIdx.x % UNITS);
    }

    // One gate's product at that place.
    INLINE float product(int turn, int gate) const {
        float sum = 0;
        UNROLL for (int part = 0; part < DEPTH_WARPS; part++) {
            sum += partial_sums[part][row_in_turn(turn)][gate * UNITS + threadIdx.x % UNITS];
        }
        return sum;
    }

    INLINE static int row_in_turn(int turn) {
        return (turn * THREADS + threadIdx.x) / UNITS;
    }

    INLINE Place at(int row, int column) const {
        int example = example_block * BLOCK_EXAMPLES + row;
        int unit = unit_block * UNITS + column;
        bool is_inside = example < examples && unit < units;
        return {smaller(example, examples - 1), smaller(unit, units - 1), is_inside};
    }
};
