// Attention that stores no scores. A block works on TILE x TILE of them at a time, and each of its
// 16 x 16 threads on 4 x 4. A thread holds SHARE columns of four rows of a result.

constexpr int TILE = 64, SLICE = 16, PADDED = TILE + 4, WIDEST = 256;

struct Matrix {
    float* data;
    int rows, columns, row_stride, column_stride;
    INLINE bool has(int row, int column) const { return row < rows && column < columns; }
    INLINE float& at(int row, int column) const { return data[row * row_stride + column * column_stride]; }
    INLINE float or_zero(int row, int column) const { return has(row, column) ? at(row, column) : 0; }
};

struct Heads {
    Matrix first;
    int count, batch_stride, head_stride;
    INLINE Matrix of(int example, int head) const {
        Matrix own = first;
        own.data += example * batch_stride + head * head_stride;
        return own;
    }
};

struct Operands {
    Heads q, k, v, mask, y, statistics;
    float scale;
    bool is_guarded;
};

// Which TILE rows of which head a block gives.
struct Task {
    int example, head, first;
    INLINE Task(Heads result) {
        int tiles = (result.first.rows + TILE - 1) / TILE;
        first = blockIdx.x % tiles * TILE, head = blockIdx.x / tiles % result.count, example = blockIdx.x / tiles / result.count;
    }
};

__shared__ __align__(16) float left_slice[SLICE][PADDED], right_slice[SLICE][PADDED];
__shared__ __align__(16) float weight_tile[TILE][PADDED], value_slice[SLICE][WIDEST];

#define ACROSS (int)(threadIdx.x % 16)
#define DOWN (int)(threadIdx.x / 16)
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

// The products of TILE rows of `left` with TILE rows of `right`.
INLINE void row_products(Matrix left, int first_left, Matrix right, int first_right, float (&products)[4][4]) {
    EACH(i, 4) EACH(j, 4) products[i][j] = 0;
    for (int start = 0; start < left.columns; start += SLICE) {
        __syncthreads();
        EACH(i, 4) {
            int row = DOWN + 16 * i;
            left_slice[ACROSS][row] = left.or_zero(first_left + row, start + ACROSS);
            right_slice[ACROSS][row] = right.or_zero(first_right + row, start + ACROSS);
        }
        __syncthreads();
        EACH(step, SLICE) EACH(i, 4) EACH(j, 4) {
            products[i][j] = fmaf(left_slice[step][DOWN * 4 + i], right_slice[step][ACROSS * 4 + j], products[i][j]);
        }
    }
}

// Adds the tile of `weights` times TILE rows of `values`.
template <int SHARE> INLINE void add_weighted(const float (&weights)[4][4], Matrix values, int first, float (&sums)[4][SHARE]) {
    __syncthreads();
    EACH(i, 4) EACH(j, 4) weight_tile[ACROSS * 4 + j][DOWN * 4 + i] = weights[i][j];
    for (int start = 0; start < TILE && first + start < values.rows; start += SLICE) {
        EACH(c, SHARE) value_slice[DOWN][ACROSS + 16 * c] = values.or_zero(first + start + DOWN, ACROSS + 16 * c);
        __syncthreads();
        EACH(step, SLICE) EACH(i, 4) EACH(c, SHARE) {
            sums[i][c] = fmaf(weight_tile[start + step][DOWN * 4 + i], value_slice[step][ACROSS * SHARE + c], sums[i][c]);
        }
        __syncthreads();
    }
}

template <int SHARE> INLINE void store(const float (&sums)[4][SHARE], Matrix result, int first) {
    EACH(i, 4) EACH(c, SHARE) {
        int row = first + DOWN * 4 + i, column = ACROSS * SHARE + c;
        if (result.has(row, column)) result.at(row, column) = sums[i][c];
    }
}

template <int SHARE> INLINE void attention(Operands all) {
    Task task(all.y);
    int shared = task.head / (all.q.count / all.k.count);
    Matrix q = all.q.of(task.example, task.head), k = all.k.of(task.example, shared), v = all.v.of(task.example, shared);
    Matrix mask = all.mask.of(task.example, task.head), statistics = all.statistics.of(task.example, task.head);
    float largest[4] = {-INF, -INF, -INF, -INF}, total[4] = {}, sums[4][SHARE] = {}, scores[4][4];
    for (int first_key = 0; first_key < k.rows; first_key += TILE) {
        row_products(q, task.first, k, first_key, scores);
        EACH(i, 4) {
            float next = largest[i];
            EACH(j, 4) {
                int query = task.first + DOWN * 4 + i, key = first_key + ACROSS * 4 + j;
                scores[i][j] = mask.has(query, key) ? fmaf(scores[i][j], all.scale, mask.at(query, key)) : -INF;
                next = fmaxf(next, scores[i][j]);
            }
            next = across<true>(next, 16);
            float base = next == -INF ? 0 : next, shrink = expf(largest[i] - base);
            largest[i] = next, total[i] *= shrink;
            EACH(j, 4) total[i] += scores[i][j] = expf(scores[i][j] - base);
            EACH(c, SHARE) sums[i][c] *= shrink;
        }
        add_weighted(scores, v, first_key, sums);
    }
    EACH(i, 4) {
        float whole = across<false>(total[i], 16), inverse = whole == 0 ? INF - INF : 1 / whole;
        EACH(c, SHARE) sums[i][c] = all.is_guarded && inverse != inverse ? 0 : sums[i][c] * inverse;
        int query = task.first + DOWN * 4 + i;
        if (statistics.has(query, ACROSS)) statistics.at(query, ACROSS) = ACROSS ? inverse : largest[i];
    }
    store(sums, all.y.of(task.example, task.head), task.first);
}

// What both gradient kernels know of one head's scores. The `means` are each query's sum of y * dy.
struct Scores {
    Matrix mask, statistics, means;
    float scale;
    bool is_guarded;
    INLINE Scores(Operands all, Heads means, int example, int head)
        : mask(all.mask.of(example, head)), statistics(all.statistics.of(example, head)),
          means(means.of(example, head)), scale(all.scale), is_guarded(all.is_guarded) {}

    // Turns the product of a query and a key into its weight, and the weight's gradient into the product's.
    INLINE void undo(int query, int key, float& product, float& gradient) const {
        if (!mask.has(query, key)) {
            product = gradient = 0;
            return;
        }
        float weight = expf(fmaf(product, scale, mask.at(query, key)) - statistics.at(query, 0)) * statistics.at(query, 1);
        product = is_guarded && weight != weight ? 0 : weight;
        gradient = product * (gradient - means.at(query, 0)) * scale;
    }
};

template <int SHARE> INLINE void attention_query_grad(Operands all, Heads dy, Heads means, Heads dq) {
    Task task(dq);
    int shared = task.head / (all.q.count / all.k.count);
    Matrix k = all.k.of(task.example, shared), v = all.v.of(task.example, shared);
    Scores scores(all, means, task.example, task.head);
    float sums[4][SHARE] = {}, weights[4][4], gradients[4][4];
    for (int first_key = 0; first_key < k.rows; first_key += TILE) {
        row_products(all.q.of(task.example, task.head), task.first, k, first_key, weights);
        row_products(dy.of(task.example, task.head), task.first, v, first_key, gradients);
        EACH(i, 4) EACH(j, 4) scores.undo(task.first + DOWN * 4 + i, first_key + ACROSS * 4 + j, weights[i][j], gradients[i][j]);
        add_weighted(gradients, k, first_key, sums);
    }
    store(sums, dq.of(task.example, task.head), task.first);
}

// The same on transposed tiles, so that one block sums all that reaches a key.
template <int SHARE> INLINE void attention_key_grad(Operands all, Heads dy, Heads means, Heads dk, Heads dv) {
    Task task(dk);
    int served = all.q.count / all.k.count;
    float key_sums[4][SHARE] = {}, value_sums[4][SHARE] = {}, weights[4][4], gradients[4][4];
    for (int head = task.head * served; head < (task.head + 1) * served; head++) {
        Matrix q = all.q.of(task.example, head), own_dy = dy.of(task.example, head);
        Scores scores(all, means, task.example, head);
        for (int first_query = 0; first_query < q.rows; first_query += TILE) {
            row_products(all.k.of(task.example, task.head), task.first, q, first_query, weights);
            row_products(all.v.of(task.example, task.head), task.first, own_dy, first_query, gradients);
            EACH(i, 4) EACH(j, 4) scores.undo(first_query + ACROSS * 4 + j, task.first + DOWN * 4 + i, weights[i][j], gradients[i][j]);
            add_weighted(weights, own_dy, first_query, value_sums);
            add_weighted(gradients, q, first_query, key_sums);
        }
    }
    store(key_sums, dk.of(task.example, task.head), task.first);
    store(value_sums, dv.of(task.example, task.head), task.first);
}
