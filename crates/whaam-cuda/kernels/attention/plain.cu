// Attention and its gradients in f32, computed a tile at a time so that the scores are never stored.
//
// A block gives TILE rows of one head of a result. It walks over the other sequence in tiles of
// TILE x TILE scores. Its threads form a SIDE x SIDE square, and each keeps a PATCH x PATCH part of
// the tile in registers. Of the result, a thread keeps PATCH rows by COLUMNS columns, where the
// template parameter COLUMNS is the head's width over SIDE, rounded up.
//
// Tiles in which the mask rules out every score are skipped. A small kernel finds those beforehand.
//
// Loops over registers are unrolled, because an array with a variable index would live in memory.

// The Rust side has the same SIDE and MAX_HEAD_WIDTH.
constexpr int SIDE = 16;
constexpr int PATCH = TILE / SIDE;
constexpr int MAX_HEAD_WIDTH = 256;
// How many terms of a dot product pass through shared memory at a time.
constexpr int SLICE = SIDE;
// The padding spreads a column of a shared array over several banks, and keeps rows 16-byte aligned.
constexpr int PADDED_TILE = TILE + 4;

// The columns of the live tiles, which have a row for each tile of queries.
constexpr int FIRST_TILE = 0;
constexpr int END_TILE = 1;

// Some keys, from a multiple of TILE on.
struct KeyRange {
    int start;
    int end;
};

// What all three large kernels take. The Rust side lists the fields in this order.
struct Operands {
    Heads q;
    Heads k;
    Heads v;
    Masks masks;
    Dropout dropout;
    // It is missing if no tile is skipped.
    Heads live_tiles;
    Heads y;
    Heads statistics;
    float scale;
    // Whether a query whose keys are all masked gives zeros, and not NaN.
    bool is_guarded;

    // In grouped-query attention, several query heads share one head of keys and values.
    INLINE int query_heads_per_kv_head() const {
        return q.count / k.count;
    }

    // The keys that the TILE queries from `first_query` on need.
    INLINE KeyRange live_keys(int example, int head, int first_query) const {
        Matrix tiles = live_tiles.matrix(example, head);
        if (!tiles.exists) return {0, k.first.rows};
        int row = first_query / TILE;
        return {(int)tiles.at(row, FIRST_TILE) * TILE, (int)tiles.at(row, END_TILE) * TILE};
    }
};

// In each of these, the first index is the one that is summed over. So the values that a thread
// needs for one term are neighbours, and can be loaded together.
__shared__ __align__(16) float left_slice[SLICE][PADDED_TILE];
__shared__ __align__(16) float right_slice[SLICE][PADDED_TILE];
__shared__ __align__(16) float weight_tile[TILE][PADDED_TILE];
__shared__ __align__(16) float value_slice[SLICE][MAX_HEAD_WIDTH];

// This thread's place in the block's square. The threads of one row are neighbours in a warp.
INLINE int thread_row() {
    return threadIdx.x / SIDE;
}

INLINE int thread_column() {
    return threadIdx.x % SIDE;
}

// Where in the tile row `i` and column `j` of this thread's patch are.
INLINE int tile_row(int i) {
    return thread_row() * PATCH + i;
}

INLINE int tile_column(int j) {
    return thread_column() * PATCH + j;
}

// Finds the tiles of keys that some query of a tile needs. A block gives one row of `live_tiles`.
INLINE void attention_live_tiles(Masks masks, Heads live_tiles) {
    int row = blockIdx.x % live_tiles.first.rows;
    int head = blockIdx.x / live_tiles.first.rows % live_tiles.count;
    int example = blockIdx.x / live_tiles.first.rows / live_tiles.count;
    Mask mask = masks.of(example, head);

    // The first tile is negated, so that the same reduction finds both.
    float minus_first = -INF;
    float end = 0;
    for (int i = 0; i < PATCH; i++) {
        int query = row * TILE + tile_row(i);
        float largest = -INF;
        for (int key = thread_column(); mask.contains(query, key); key += SIDE) {
            largest = larger(largest, mask.bias_of(query, key));
        }
        largest = reduce_lanes<Reduction::Max>(largest, SIDE);
        for (int key = thread_column(); mask.contains(query, key); key += SIDE) {
            if (mask.bias_of(query, key) - largest < -RULED_OUT) continue;
            minus_first = fmaxf(minus_first, (float)-(key / TILE));
            end = fmaxf(end, (float)(key / TILE + 1));
        }
    }
    // No query rules out its largest key, so both are finite.
    minus_first = reduce_lanes<Reduction::Max>(minus_first, THREADS);
    end = reduce_lanes<Reduction::Max>(end, THREADS);
    if (threadIdx.x == 0) {
        Matrix result = live_tiles.matrix(example, head);
        result.at(row, FIRST_TILE) = -minus_first;
        result.at(row, END_TILE) = end;
    }
}

// Sets this thread's patch of the dot products of TILE rows of `left` with TILE rows of `right`.
INLINE void dot_rows(Matrix left, int first_left, Matrix right, int first_right,
                     float (&dots)[PATCH][PATCH]) {
    UNROLL for (int i = 0; i < PATCH; i++) {
        UNROLL for (int j = 0; j < PATCH; j++) dots[i][j] = 0;
    }
    for (int start = 0; start < left.columns; start += SLICE) {
        // Slower threads may still be reading the last slices.
        __syncthreads();
        // Neighbouring threads load neighbouring columns, so that their loads coalesce.
        UNROLL for (int i = 0; i < PATCH; i++) {
            int row = thread_row() + SIDE * i;
            int term = thread_column();
            left_slice[term][row] = left.at_or_zero(first_left + row, start + term);
            right_slice[term][row] = right.at_or_zero(first_right + row, start + term);
        }
        __syncthreads();
        UNROLL for (int term = 0; term < SLICE; term++) {
            UNROLL for (int i = 0; i < PATCH; i++) {
                UNROLL for (int j = 0; j < PATCH; j++) {
                    float from_left = left_slice[term][tile_row(i)];
                    float from_right = right_slice[term][tile_column(j)];
                    dots[i][j] = fmaf(from_left, from_right, dots[i][j]);
                }
            }
        }
    }
}

// Multiplies the block's tile of `weights` by TILE rows of `values`, and adds that to `sums`.
template <int COLUMNS>
INLINE void add_weighted_rows(const float (&weights)[PATCH][PATCH], Matrix values, int first_row,
                              float (&sums)[PATCH][COLUMNS]) {
    // A thread needs whole rows of the weights, of which other threads hold the most.
    __syncthreads();
    UNROLL for (int i = 0; i < PATCH; i++) {
        UNROLL for (int j = 0; j < PATCH; j++) {
            weight_tile[tile_column(j)][tile_row(i)] = weights[i][j];
        }
    }
    for (int start = 0; start < TILE && first_row + start < values.rows; start += SLICE) {
        UNROLL for (int j = 0; j < COLUMNS; j++) {
            int term = thread_row();
            int column = thread_column() + SIDE * j;
            value_slice[term][column] = values.at_or_zero(first_row + start + term, column);
        }
        __syncthreads();
        UNROLL for (int term = 0; term < SLICE; term++) {
            UNROLL for (int i = 0; i < PATCH; i++) {
                UNROLL for (int j = 0; j < COLUMNS; j++) {
                    float weight = weight_tile[start + term][tile_row(i)];
                    float value = value_slice[term][thread_column() * COLUMNS + j];
                    sums[i][j] = fmaf(weight, value, sums[i][j]);
                }
            }
        }
        __syncthreads();
    }
}

// Writes this thread's part of the TILE rows of `result` from `first_row` on.
template <int COLUMNS>
INLINE void store_rows(const float (&sums)[PATCH][COLUMNS], Matrix result, int first_row) {
    UNROLL for (int i = 0; i < PATCH; i++) {
        UNROLL for (int j = 0; j < COLUMNS; j++) {
            int row = first_row + tile_row(i);
            int column = thread_column() * COLUMNS + j;
            if (result.contains(row, column)) result.at(row, column) = sums[i][j];
        }
    }
}

// y = softmax(q k' * scale + mask) v, with an online softmax: each query's sums are kept relative to
// its largest score so far, and are rescaled whenever a tile brings a larger one.
template <int COLUMNS> INLINE void attention(Operands operands) {
    BlockTask task(operands.y);
    int kv_head = task.head / operands.query_heads_per_kv_head();
    Matrix q = operands.q.matrix(task.example, task.head);
    Matrix k = operands.k.matrix(task.example, kv_head);
    Matrix v = operands.v.matrix(task.example, kv_head);
    Mask mask = operands.masks.of(task.example, task.head);
    Matrix statistics = operands.statistics.matrix(task.example, task.head);

    float largest[PATCH] = {-INF, -INF, -INF, -INF};
    // Only over the keys of this thread's patches. The threads of a row add theirs up at the end.
    float weight_sums[PATCH] = {};
    float y[PATCH][COLUMNS] = {};
    // First the dot products, then the scores, and then the weights.
    float patch[PATCH][PATCH];

    KeyRange live = operands.live_keys(task.example, task.head, task.first_row);
    for (int first_key = live.start; first_key < live.end; first_key += TILE) {
        dot_rows(q, task.first_row, k, first_key, patch);
        UNROLL for (int i = 0; i < PATCH; i++) {
            int query = task.first_row + tile_row(i);
            float new_largest = largest[i];
            UNROLL for (int j = 0; j < PATCH; j++) {
                int key = first_key + tile_column(j);
                if (mask.contains(query, key)) {
                    patch[i][j] = mask.score(query, key, patch[i][j], operands.scale);
                } else {
                    patch[i][j] = -INF;
                }
                new_largest = fmaxf(new_largest, patch[i][j]);
            }
            new_largest = reduce_lanes<Reduction::Max>(new_largest, SIDE);

            // While all keys so far are masked, subtracting the largest score would give NaN.
            float base = new_largest == -INF ? 0 : new_largest;
            float rescale = expf(largest[i] - base);
            largest[i] = new_largest;
            weight_sums[i] *= rescale;
            UNROLL for (int j = 0; j < PATCH; j++) {
                patch[i][j] = expf(patch[i][j] - base);
                weight_sums[i] += patch[i][j];
                int key = first_key + tile_column(j);
                patch[i][j] *= operands.dropout.of(task.example, task.head, query).factor(key);
            }
            UNROLL for (int j = 0; j < COLUMNS; j++) y[i][j] *= rescale;
        }
        add_weighted_rows(patch, v, first_key, y);
    }

    UNROLL for (int i = 0; i < PATCH; i++) {
        float weight_sum = reduce_lanes<Reduction::Sum>(weight_sums[i], SIDE);
        // The softmax of a query whose keys are all masked is NaN.
        float inverse_sum = weight_sum == 0 ? INF - INF : 1 / weight_sum;
        bool gives_zeros = operands.is_guarded && inverse_sum != inverse_sum;
        UNROLL for (int j = 0; j < COLUMNS; j++) y[i][j] = gives_zeros ? 0 : y[i][j] * inverse_sum;

        // The first two threads of each row write one statistic each.
        int query = task.first_row + tile_row(i);
        int statistic = thread_column();
        if (statistics.contains(query, statistic)) {
            statistics.at(query, statistic) = statistic == LARGEST_SCORE ? largest[i] : inverse_sum;
        }
    }
    store_rows(y, operands.y.matrix(task.example, task.head), task.first_row);
}

// The backward pass of one head's softmax, which both gradient kernels need.
struct SoftmaxBackward {
    int example;
    int head;
    Mask mask;
    Dropout dropout;
    Matrix statistics;
    // Each query's sum of y * dy. That equals the weighted mean of its weights' gradients, which the
    // softmax's gradient subtracts and no single tile could give.
    Matrix deltas;
    float scale;
    bool is_guarded;

    INLINE SoftmaxBackward(Operands operands, Heads all_deltas, int example, int head)
        : example(example),
          head(head),
          mask(operands.masks.of(example, head)),
          dropout(operands.dropout),
          statistics(operands.statistics.matrix(example, head)),
          deltas(all_deltas.matrix(example, head)),
          scale(operands.scale),
          is_guarded(operands.is_guarded) {}

    // On entry `weight` holds the dot product of the query and the key, and `gradient` the gradient
    // of their weight. On return they hold that weight after dropout, and the gradient of the
    // dot product.
    INLINE void apply(int query, int key, float& weight, float& gradient) const {
        if (!mask.contains(query, key)) {
            weight = 0;
            gradient = 0;
            return;
        }
        float score = mask.score(query, key, weight, scale);
        float exponential = expf(score - statistics.at(query, LARGEST_SCORE));
        weight = exponential * statistics.at(query, INVERSE_SUM);
        if (is_guarded && weight != weight) weight = 0;
        float factor = dropout.of(example, head, query).factor(key);
        gradient = weight * (gradient * factor - deltas.at(query, 0)) * scale;
        weight *= factor;
        if (!mask.keeps_dot(query, key)) gradient = 0;
    }
};

// The gradient of TILE queries, summed over all keys.
template <int COLUMNS>
INLINE void attention_query_grad(Operands operands, Heads all_dy, Heads deltas, Heads all_dq) {
    BlockTask task(all_dq);
    int kv_head = task.head / operands.query_heads_per_kv_head();
    Matrix q = operands.q.matrix(task.example, task.head);
    Matrix k = operands.k.matrix(task.example, kv_head);
    Matrix v = operands.v.matrix(task.example, kv_head);
    Matrix dy = all_dy.matrix(task.example, task.head);
    SoftmaxBackward softmax(operands, deltas, task.example, task.head);

    float dq[PATCH][COLUMNS] = {};
    float weights[PATCH][PATCH];
    float gradients[PATCH][PATCH];
    KeyRange live = operands.live_keys(task.example, task.head, task.first_row);
    for (int first_key = live.start; first_key < live.end; first_key += TILE) {
        dot_rows(q, task.first_row, k, first_key, weights);
        dot_rows(dy, task.first_row, v, first_key, gradients);
        UNROLL for (int i = 0; i < PATCH; i++) {
            UNROLL for (int j = 0; j < PATCH; j++) {
                int query = task.first_row + tile_row(i);
                int key = first_key + tile_column(j);
                softmax.apply(query, key, weights[i][j], gradients[i][j]);
            }
        }
        add_weighted_rows(gradients, k, first_key, dq);
    }
    store_rows(dq, all_dq.matrix(task.example, task.head), task.first_row);
}

// The gradients of TILE keys and their values, summed over all queries of all heads that share
// them. The tiles are transposed here: rows are keys, and columns are queries.
template <int COLUMNS>
INLINE void attention_key_grad(Operands operands, Heads all_dy, Heads deltas, Heads all_dk,
                               Heads all_dv) {
    BlockTask task(all_dk);
    Matrix k = operands.k.matrix(task.example, task.head);
    Matrix v = operands.v.matrix(task.example, task.head);
    int group_size = operands.query_heads_per_kv_head();

    float dk[PATCH][COLUMNS] = {};
    float dv[PATCH][COLUMNS] = {};
    float weights[PATCH][PATCH];
    float gradients[PATCH][PATCH];
    for (int head = task.head * group_size; head < (task.head + 1) * group_size; head++) {
        Matrix q = operands.q.matrix(task.example, head);
        Matrix dy = all_dy.matrix(task.example, head);
        SoftmaxBackward softmax(operands, deltas, task.example, head);
        for (int first_query = 0; first_query < q.rows; first_query += TILE) {
            // All threads of the block agree on this, so none is left waiting for the others.
            KeyRange live = operands.live_keys(task.example, head, first_query);
            if (task.first_row < live.start || task.first_row >= live.end) continue;
            dot_rows(k, task.first_row, q, first_query, weights);
            dot_rows(v, task.first_row, dy, first_query, gradients);
            UNROLL for (int i = 0; i < PATCH; i++) {
                UNROLL for (int j = 0; j < PATCH; j++) {
                    int key = task.first_row + tile_row(i);
                    int query = first_query + tile_column(j);
                    softmax.apply(query, key, weights[i][j], gradients[i][j]);
                }
            }
            add_weighted_rows(weights, dy, first_query, dv);
            add_weighted_rows(gradients, q, first_query, dk);
        }
    }
    store_rows(dk, all_dk.matrix(task.example, task.head), task.first_row);
    store_rows(dv, all_dv.matrix(task.example, task.head), task.first_row);
}
