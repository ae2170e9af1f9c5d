// What both kinds of attention kernel share: masks, dropout, and the division into blocks.
//
// The forward pass saves two statistics for each query: its largest score, and 1 over the sum of its
// weights. The backward pass computes the weights again from those. Every element of a result is
// summed by one block in a fixed order, so no atomic additions are needed and each run gives the
// same bits.

// A block gives this many rows of one head of a result. The Rust side has the same constant.
constexpr int TILE = 64;

// The columns of the statistics.
constexpr int LARGEST_SCORE = 0;
constexpr int INVERSE_SUM = 1;

// As in `whaam-ir`: how far below its row's largest a bias rules a key out, the most boundaries of
// a query, and how many fractions a draw of dropout can be.
constexpr float RULED_OUT = 1e30f;
constexpr int MAX_BOUNDARIES = 4;
constexpr int DROPOUT_FRACTIONS = 1 << 24;

// One head's mask, as `whaam-ir` defines it.
struct Mask {
    Matrix bias;
    Matrix keep;
    MatrixOf<i64> boundaries;
    MatrixOf<i64> coordinates;
    int boundary_count;
    int queries;

    INLINE bool contains(int query, int key) const {
        return query < queries && key < bias.columns;
    }

    // What boundary number `bit` is compared with.
    INLINE i64 coordinate(int bit, int key) const {
        return coordinates.exists ? coordinates.at(bit, key) : key;
    }

    // The row of `bias` and `keep` that holds this pair's values: the query's, or the zone's.
    INLINE int stored_row(int query, int key) const {
        if (!boundaries.exists) return query;
        int zone = 0;
        UNROLL for (int bit = 0; bit < boundary_count; bit++) {
            if (coordinate(bit, key) >= boundaries.at(query, bit)) zone |= 1 << bit;
        }
        return zone;
    }

    INLINE bool keeps_dot(int query, int key) const {
        return !keep.exists || keep.at(stored_row(query, key), key) != 0;
    }

    INLINE float bias_of(int query, int key) const {
        return bias.at(stored_row(query, key), key);
    }

    INLINE float score(int query, int key, float dot, float scale) const {
        return fmaf(keeps_dot(query, key) ? dot : 0, scale, bias_of(query, key));
    }
};

// The masks of all heads. The Rust side lists the fields in this order.
struct Masks {
    Heads bias;
    Heads keep;
    HeadsOf<i64> boundaries;
    HeadsOf<i64> coordinates;
    int boundary_count;
    int queries;

    INLINE Mask of(int example, int head) const {
        return {bias.matrix(example, head),        keep.matrix(example, head),
                boundaries.matrix(example, head),  coordinates.matrix(example, head),
                boundary_count,                    queries};
    }
};

// Dropout on the weights of one query, as `whaam-ir` defines it.
struct QueryDropout {
    i64 generator_key;
    i64 first_counter;
    float ratio;

    INLINE bool keeps(int key) const {
        i64 bits = philox(generator_key, (u64)first_counter + key);
        float draw = (int)(bits & (DROPOUT_FRACTIONS - 1));
        return draw >= ratio * DROPOUT_FRACTIONS;
    }

    // What a weight that is kept is multiplied by. A ratio of 1 keeps none.
    INLINE float gain() const {
        return ratio < 1 ? 1 / (1 - ratio) : 0;
    }

    // What one weight is multiplied by.
    INLINE float factor(int key) const {
        if (ratio == 0) return 1;
        return keeps(key) ? gain() : 0;
    }
};

// Dropout on all heads. The Rust side lists the fields in this order.
struct Dropout {
    HeadsOf<i64> generator_key;
    HeadsOf<i64> first_counter;
    Heads ratio;

    INLINE bool exists() const {
        return ratio.first.exists;
    }

    INLINE QueryDropout of(int example, int head, int query) const {
        if (!exists() || query >= ratio.first.rows) return {};
        return {generator_key.matrix(example, head).at(query, 0),
                first_counter.matrix(example, head).at(query, 0),
                ratio.matrix(example, head).at(query, 0)};
    }
};

// The TILE rows of a result that this block gives.
struct BlockTask {
    int example;
    int head;
    int first_row;

    template <typename T> INLINE BlockTask(HeadsOf<T> result) {
        int tiles_per_head = (result.first.rows + TILE - 1) / TILE;
        first_row = blockIdx.x % tiles_per_head * TILE;
        head = blockIdx.x / tiles_per_head % result.count;
        example = blockIdx.x / tiles_per_head / result.count;
    }
};
