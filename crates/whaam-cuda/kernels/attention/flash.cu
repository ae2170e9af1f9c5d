// Attention and its gradients on tensor cores, by the method of Dao's "FlashAttention-2".
//
// A block keeps TILE rows of one sequence in registers, WARP_ROWS in each warp. It walks over the
// other sequence in steps of STEP rows, and copies the next step to shared memory while it works on
// this one. Operands, weights and the gradients of dot products are rounded to bf16. Scores and all
// sums are f32. WIDTH is the head's width, rounded up to a multiple of DEPTH.
//
// The backward pass has two kernels. The first gives the gradient of the queries, and leaves what
// the second needs for those of the keys and values.

static_assert(TILE == WARPS * WARP_ROWS, "each warp has one patch of a tile");

// The backward pass has two patches of scores, so it has registers only for short steps.
constexpr int SHORT_STEP = 32;
constexpr float LOG2_E = 1.44269504f;

#define ROLLED _Pragma("unroll 1")

// The block's shared memory: two stages, each with a step of two matrices. Before and after the
// walk, it holds up to two whole tiles.
template <int WIDTH, int STEP> struct Stages {
    static_assert(4 * STEP >= 2 * TILE && TILE % STEP == 0);
    SharedRow<WIDTH> rows[4 * STEP];

    INLINE SharedRow<WIDTH>* step(int stage, int matrix) {
        return rows + (2 * stage + matrix) * STEP;
    }

    INLINE SharedRow<WIDTH>* tile(int matrix) {
        return rows + matrix * TILE;
    }
};

// All that turns dot products into weights. The Rust side lists the fields in this order.
struct Scoring {
    Masks masks;
    Dropout dropout;
    float scale;
    // Whether a query whose keys are all masked gives zeros, and not NaN.
    bool is_guarded;
};

// The difference is taken first, because a masked score times LOG2_E could overflow.
INLINE float exp_of_difference(float left, float right) {
    return ex2_approx((left - right) * LOG2_E);
}

// Calls `copy(stage, start)` and later `visit(stage, start)` for each step of a sequence of `len`
// rows, but for those in hidden tiles. It begins and ends with a barrier.
template <int STEP, typename Copy, typename Visit> INLINE void walk(int len, Copy copy, Visit visit) {
    int stage = 0;
    int start = -STEP;
    while (true) {
        // After this the step is there, and no warp is still reading the other stage.
        finish_copies();
        if (start >= len) return;
        int next = start + STEP;
        while (next < len && tile_kinds[(unsigned)next / TILE] == HIDDEN) next += STEP;
        if (next < len) copy(stage ^ 1, next);
        if (start >= 0) visit(stage, start);
        stage ^= 1;
        start = next;
    }
}

// A truth value for each element of a patch.
struct PatchFlags {
    unsigned bits = ~0u;

    INLINE bool get(int i, int j) const {
        return bits & 1u << (j * PATCH_ROWS + i);
    }

    INLINE void clear_unless(bool condition, int i, int j) {
        bits &= ~((unsigned)!condition << (j * PATCH_ROWS + i));
    }
};

// The gradient of the keys works on transposed tiles.
enum class Rows { AreQueries, AreKeys };

// Turns a step's dot products into scores, and returns which of them the mask keeps.
template <Rows ROWS, int STEP>
INLINE PatchFlags to_scores(Patch<STEP>& patch, Mask mask, float scale, int first_row, int start) {
    PatchFlags kept_dots;
    if (tile_kinds[(unsigned)start / TILE] == UNMASKED) {
        UNROLL for (int i = 0; i < PATCH_ROWS; i++) patch.scale_row(i, scale);
        return kept_dots;
    }
    UNROLL for (int j = 0; j < patch.LEN; j++) {
        UNROLL for (int i = 0; i < PATCH_ROWS; i++) {
            int row = first_row + patch_row(i);
            int column = start + patch_column(j);
            int query = ROWS == Rows::AreQueries ? row : column;
            int key = ROWS == Rows::AreQueries ? column : row;
            bool is_inside = mask.contains(query, key);
            // Without a branch, the loads of many elements overlap.
            query = smaller(query, mask.queries - 1);
            key = smaller(key, mask.bias.columns - 1);
            float score = mask.score(query, key, patch.at[i][j], scale);
            patch.at[i][j] = is_inside ? score : -INF;
            kept_dots.clear_unless(mask.keeps_dot(query, key), i, j);
        }
    }
    return kept_dots;
}

// Which weights of a step dropout keeps. The draws are long, so their loops stay rolled.
template <Rows ROWS, int STEP>
INLINE PatchFlags draw_dropout(Dropout dropout, int example, int head, int first_row, int start) {
    PatchFlags kept;
    if (!dropout.exists()) return kept;
    if (ROWS == Rows::AreQueries) {
        ROLLED for (int i = 0; i < PATCH_ROWS; i++) {
            QueryDropout draws = dropout.of(example, head, first_row + patch_row(i));
            if (draws.ratio == 0) continue;
            _Pragma("unroll 2") for (int j = 0; j < Patch<STEP>::LEN; j++) {
                kept.clear_unless(draws.keeps(start + patch_column(j)), i, j);
            }
        }
    } else {
        ROLLED for (int j = 0; j < Patch<STEP>::LEN; j++) {
            QueryDropout draws = dropout.of(example, head, start + patch_column(j));
            if (draws.ratio == 0) continue;
            UNROLL for (int i = 0; i < PATCH_ROWS; i++) {
                kept.clear_unless(draws.keeps(first_row + patch_row(i)), i, j);
            }
        }
    }
    return kept;
}

// y = softmax(q k' * scale + mask) v, with an online softmax: each query's sums are kept relative to
// its largest score so far, and are rescaled whenever a step brings a larger one.
template <int WIDTH, int STEP, typename Q, typename K, typename V, typename Y>
INLINE void flash_attention(Stages<WIDTH, STEP>& stages, Scoring scoring, HeadsOf<Q> all_q,
                            HeadsOf<K> all_k, HeadsOf<V> all_v, HeadsOf<Y> all_y,
                            Heads all_statistics) {
    BlockTask task(all_y);
    int kv_head = task.head / (all_q.count / all_k.count);
    MatrixOf<K> k = all_k.matrix(task.example, kv_head);
    MatrixOf<V> v = all_v.matrix(task.example, kv_head);
    Mask mask = scoring.masks.of(task.example, task.head);

    copy_rows<TILE>(stages.tile(0), all_q.matrix(task.example, task.head), task.first_row);
    classify_key_tiles(mask, task.first_row);
    finish_copies();
    LeftRows<WIDTH> q;
    q.load(stages.tile(0));

    float largest[PATCH_ROWS] = {-INF, -INF};
    // Only over the keys of this thread's patches. The threads of a row add theirs up at the end.
    float weight_sums[PATCH_ROWS] = {};
    Patch<WIDTH> y = {};
    auto copy = [&](int stage, int start) {
        copy_rows<STEP>(stages.step(stage, 0), k, start);
        copy_rows<STEP>(stages.step(stage, 1), v, start);
    };
    auto visit = [&](int stage, int start) {
        PatchFlags kept = draw_dropout<Rows::AreQueries, STEP>(scoring.dropout, task.example,
                                                               task.head, task.first_row, start);
        // First the dot products, then the scores, and then the weights.
        Patch<STEP> patch = {};
        add_dots(q, stages.step(stage, 0), patch);
        to_scores<Rows::AreQueries>(patch, mask, scoring.scale, task.first_row, start);
        UNROLL for (int i = 0; i < PATCH_ROWS; i++) {
            float new_largest = largest[i];
            UNROLL for (int j = 0; j < patch.LEN; j++) new_largest = fmaxf(new_largest, patch.at[i][j]);
            new_largest = reduce_lanes<Reduction::Max>(new_largest, QUAD);

            // While all keys so far are masked, subtracting the largest score would give NaN.
            float base = new_largest == -INF ? 0 : new_largest;
            float rescale = exp_of_difference(largest[i], base);
            largest[i] = new_largest;
            weight_sums[i] *= rescale;
            y.scale_row(i, rescale);
            UNROLL for (int j = 0; j < patch.LEN; j++) {
                float weight = exp_of_difference(patch.at[i][j], base);
                weight_sums[i] += weight;
                patch.at[i][j] = kept.get(i, j) ? weight : 0;
            }
        }
        add_weighted_rows(patch, stages.step(stage, 1), y);
    };

    // A second walk takes the hidden tiles, if a query has turned out to be blind.
    ROLLED for (int walks = 1;; walks++) {
        walk<STEP>(k.rows, copy, visit);
        bool has_blind_query = false;
        UNROLL for (int i = 0; i < PATCH_ROWS; i++) {
            has_blind_query |= task.first_row + patch_row(i) < mask.queries && is_blind(largest[i]);
        }
        if (walks == 2 || !__syncthreads_or(has_blind_query)) break;
        ROLLED for (int tile = threadIdx.x; tile < count_tiles(k.rows); tile += TENSOR_THREADS) {
            tile_kinds[tile] = tile_kinds[tile] == HIDDEN ? MASKED : HIDDEN;
        }
    }

    Matrix statistics = all_statistics.matrix(task.example, task.head);
    UNROLL for (int i = 0; i < PATCH_ROWS; i++) {
        int query = task.first_row + patch_row(i);
        float weight_sum = reduce_lanes<Reduction::Sum>(weight_sums[i], QUAD);
        // The softmax of a query whose keys are all masked is NaN.
        float inverse_sum = weight_sum == 0 ? INF - INF : 1 / weight_sum;
        y.scale_row(i, inverse_sum * scoring.dropout.of(task.example, task.head, query).gain());
        if (scoring.is_guarded && inverse_sum != inverse_sum) {
            UNROLL for (int j = 0; j < y.LEN; j++) y.at[i][j] = 0;
        }

        // The first two threads of each row write one statistic each.
        int statistic = lane_index() % QUAD;
        if (statistics.contains(query, statistic)) {
            statistics.at(query, statistic) = statistic == LARGEST_SCORE ? largest[i] : inverse_sum;
        }
    }
    store_rows(y, stages.tile(0), all_y.matrix(task.example, task.head), task.first_row);
}

// What the backward pass needs to know of one query. Past the last query, it is all zeros.
struct __align__(16) QueryTerms {
    float largest_score;
    float inverse_sum;
    // The sum of y * dy. That equals the weighted mean of the weights' gradients, which the
    // softmax's gradient subtracts and no single step could give.
    float delta;
    float dropout_gain;

    INLINE float weight(float score, const Scoring& scoring) const {
        float weight = exp_of_difference(score, largest_score) * inverse_sum;
        // Of NaN and 0, this gives 0.
        return scoring.is_guarded ? fmaxf(weight, 0) : weight;
    }

    // Dropout is linear, so this serves both a weight and its gradient.
    INLINE float dropped(float value, bool is_kept, const Scoring& scoring) const {
        if (!scoring.dropout.exists()) return value;
        return is_kept ? value * dropout_gain : 0;
    }
};

// What the first backward kernel leaves for the second. The Rust side lists the fields in this order.
struct Handover {
    // A row of QueryTerms for each query.
    Heads terms;
    // A row for each tile of queries, and a column for each tile of keys.
    HeadsOf<TileKind> tile_kinds;
};

// The dot product of row `row` of both matrices, which the threads of a quad share.
template <int WIDTH, typename Left, typename Right>
INLINE float dot_in_quad(MatrixOf<Left> left, MatrixOf<Right> right, int row) {
    float dot = 0;
    UNROLL for (int start = 0; start < WIDTH; start += QUAD * CHUNK) {
        int column = start + lane_index() % QUAD * CHUNK;
        Chunk from_left = read_chunk(left, row, column);
        Chunk from_right = read_chunk(right, row, column);
        UNROLL for (int index = 0; index < CHUNK; index++) {
            dot = fmaf(element_of(from_left, index), element_of(from_right, index), dot);
        }
    }
    return reduce_lanes<Reduction::Sum>(dot, QUAD);
}

// The gradient of TILE queries, summed over all keys.
template <int WIDTH, typename Q, typename K, typename V, typename Y, typename Dy, typename Dq>
INLINE void flash_query_grad(Stages<WIDTH, SHORT_STEP>& stages, Scoring scoring, HeadsOf<Q> all_q,
                             HeadsOf<K> all_k, HeadsOf<V> all_v, HeadsOf<Y> all_y,
                             Heads all_statistics, HeadsOf<Dy> all_dy, Handover handover,
                             HeadsOf<Dq> all_dq) {
    constexpr int STEP = SHORT_STEP;
    BlockTask task(all_dq);
    int kv_head = task.head / (all_q.count / all_k.count);
    MatrixOf<K> k = all_k.matrix(task.example, kv_head);
    MatrixOf<V> v = all_v.matrix(task.example, kv_head);
    MatrixOf<Dy> head_dy = all_dy.matrix(task.example, task.head);
    Mask mask = scoring.masks.of(task.example, task.head);
    copy_rows<TILE>(stages.tile(0), all_q.matrix(task.example, task.head), task.first_row);
    copy_rows<TILE>(stages.tile(1), head_dy, task.first_row);

    Matrix statistics = all_statistics.matrix(task.example, task.head);
    Matrix saved_terms = handover.terms.matrix(task.example, task.head);
    QueryTerms terms[PATCH_ROWS];
    bool has_blind_query = false;
    UNROLL for (int i = 0; i < PATCH_ROWS; i++) {
        int query = task.first_row + patch_row(i);
        terms[i] = {statistics.at_or_zero(query, LARGEST_SCORE),
                    statistics.at_or_zero(query, INVERSE_SUM),
                    dot_in_quad<WIDTH>(all_y.matrix(task.example, task.head), head_dy, query),
                    scoring.dropout.of(task.example, task.head, query).gain()};
        has_blind_query |= is_blind(terms[i].largest_score);
        if (query < mask.queries && lane_index() % QUAD == 0) {
            *(QueryTerms*)&saved_terms.at(query, 0) = terms[i];
        }
    }

    classify_key_tiles(mask, task.first_row);
    has_blind_query = __syncthreads_or(has_blind_query);
    MatrixOf<TileKind> saved_kinds = handover.tile_kinds.matrix(task.example, task.head);
    ROLLED for (int tile = threadIdx.x; tile < saved_kinds.columns; tile += TENSOR_THREADS) {
        if (has_blind_query && tile_kinds[tile] == HIDDEN) tile_kinds[tile] = MASKED;
        saved_kinds.at(task.first_row / TILE, tile) = tile_kinds[tile];
    }
    finish_copies();
    LeftRows<WIDTH> q;
    LeftRows<WIDTH> dy;
    q.load(stages.tile(0));
    dy.load(stages.tile(1));

    Patch<WIDTH> dq = {};
    auto copy = [&](int stage, int start) {
        copy_rows<STEP>(stages.step(stage, 0), k, start);
        copy_rows<STEP>(stages.step(stage, 1), v, start);
    };
    auto visit = [&](int stage, int start) {
        PatchFlags kept = draw_dropout<Rows::AreQueries, STEP>(scoring.dropout, task.example,
                                                               task.head, task.first_row, start);
        Patch<STEP> scores = {};
        add_dots(q, stages.step(stage, 0), scores);
        PatchFlags kept_dots =
            to_scores<Rows::AreQueries>(scores, mask, scoring.scale, task.first_row, start);
        // First those of the weights, and then those of the scores.
        Patch<STEP> gradients = {};
        add_dots(dy, stages.step(stage, 1), gradients);
        UNROLL for (int i = 0; i < PATCH_ROWS; i++) {
            UNROLL for (int j = 0; j < scores.LEN; j++) {
                float weight = terms[i].weight(scores.at[i][j], scoring);
                float dweight = terms[i].dropped(gradients.at[i][j], kept.get(i, j), scoring);
                gradients.at[i][j] = kept_dots.get(i, j) ? weight * (dweight - terms[i].delta) : 0;
            }
        }
        add_weighted_rows(gradients, stages.step(stage, 0), dq);
    };
    walk<STEP>(k.rows, copy, visit);

    UNROLL for (int i = 0; i < PATCH_ROWS; i++) dq.scale_row(i, scoring.scale);
    store_rows(dq, stages.tile(0), all_dq.matrix(task.example, task.head), task.first_row);
}

// The terms of the queries in each stage.
__shared__ QueryTerms staged_terms[2][SHORT_STEP];

// The sums of both gradients of a wide head do not fit in a thread's registers. Two blocks then give
// one each.
enum class Gives { Keys, Values, Both };

// The gradients of TILE keys and their values, summed over all queries of all heads that share them.
template <Gives GIVES, int WIDTH, typename Q, typename K, typename V, typename Dy, typename Dk,
          typename Dv>
INLINE void flash_key_grad(Stages<WIDTH, SHORT_STEP>& stages, Scoring scoring, HeadsOf<Q> all_q,
                           HeadsOf<K> all_k, HeadsOf<V> all_v, HeadsOf<Dy> all_dy, Handover handover,
                           HeadsOf<Dk> all_dk, HeadsOf<Dv> all_dv) {
    constexpr int STEP = SHORT_STEP;
    constexpr bool GIVES_DK = GIVES != Gives::Values;
    constexpr bool GIVES_DV = GIVES != Gives::Keys;
    BlockTask task(all_dk);
    copy_rows<TILE>(stages.tile(0), all_k.matrix(task.example, task.head), task.first_row);
    if (GIVES_DK) copy_rows<TILE>(stages.tile(1), all_v.matrix(task.example, task.head), task.first_row);
    finish_copies();
    LeftRows<WIDTH> k;
    LeftRows<WIDTH> v;
    k.load(stages.tile(0));
    if (GIVES_DK) v.load(stages.tile(1));

    Patch<WIDTH> dk = {};
    Patch<WIDTH> dv = {};
    int group_size = all_q.count / all_k.count;
    for (int head = task.head * group_size; head < (task.head + 1) * group_size; head++) {
        MatrixOf<TileKind> saved_kinds = handover.tile_kinds.matrix(task.example, head);
        ROLLED for (int tile = threadIdx.x; tile < saved_kinds.rows; tile += TENSOR_THREADS) {
            tile_kinds[tile] = saved_kinds.at(tile, task.first_row / TILE);
        }

        Mask mask = scoring.masks.of(task.example, head);
        auto copy = [&](int stage, int start) {
            copy_rows<STEP>(stages.step(stage, 0), all_q.matrix(task.example, head), start);
            copy_rows<STEP>(stages.step(stage, 1), all_dy.matrix(task.example, head), start);
            if (threadIdx.x >= STEP) return;
            int query = start + threadIdx.x;
            Matrix saved_terms = handover.terms.matrix(task.example, head);
            const float* source = &saved_terms.at(smaller(query, mask.queries - 1), 0);
            int bytes = query < mask.queries ? sizeof(QueryTerms) : 0;
            cp_async_16(&staged_terms[stage][threadIdx.x], source, bytes);
        };
        auto visit = [&](int stage, int start) {
            PatchFlags kept = draw_dropout<Rows::AreKeys, STEP>(scoring.dropout, task.example, head,
                                                                task.first_row, start);
            // First the scores, and then the weights after dropout.
            Patch<STEP> weights = {};
            add_dots(k, stages.step(stage, 0), weights);
            PatchFlags kept_dots =
                to_scores<Rows::AreKeys>(weights, mask, scoring.scale, task.first_row, start);
            // First those of the weights, and then those of the scores.
            Patch<STEP> gradients = {};
            if (GIVES_DK) add_dots(v, stages.step(stage, 1), gradients);
            UNROLL for (int j = 0; j < weights.LEN; j++) {
                QueryTerms terms = staged_terms[stage][patch_column(j)];
                UNROLL for (int i = 0; i < PATCH_ROWS; i++) {
                    float weight = terms.weight(weights.at[i][j], scoring);
                    float dweight = terms.dropped(gradients.at[i][j], kept.get(i, j), scoring);
                    gradients.at[i][j] = kept_dots.get(i, j) ? weight * (dweight - terms.delta) : 0;
                    weights.at[i][j] = terms.dropped(weight, kept.get(i, j), scoring);
                }
            }
            if (GIVES_DV) add_weighted_rows(weights, stages.step(stage, 1), dv);
            if (GIVES_DK) add_weighted_rows(gradients, stages.step(stage, 0), dk);
        };
        walk<STEP>(mask.queries, copy, visit);
    }

    UNROLL for (int i = 0; i < PATCH_ROWS; i++) dk.scale_row(i, scoring.scale);
    if (GIVES_DK) store_rows(dk, stages.tile(0), all_dk.matrix(task.example, task.head), task.first_row);
    if (GIVES_DV) store_rows(dv, stages.tile(1), all_dv.matrix(task.example, task.head), task.first_row);
}
