// The cross-entropy of one row of logits, and its gradient.
//
// `lanes` threads share a row, and the thread `lane` takes every `lanes`-th vector of LEN columns. A
// row's memory is padded to whole vectors. A row may be as long as a vocabulary, so its largest logit
// and its sum of exponentials are found in a single pass.

// The softmax's denominator is exp(largest) * (1 + rest).
struct Normaliser {
    float largest;
    // The sum of exp(logit - largest) over all logits but the largest. The 1 of the largest is left
    // out, since it would round away the tiny loss of a class that is nearly certain.
    float rest;

    INLINE float loss(float logit) const {
        return log1pf(rest) - (logit - largest);
    }
};

template <int LEN, class T>
INLINE Normaliser find_normaliser(const T* logits, int width, int lane, int lanes) {
    float lane_largest = -INF;
    float lane_rest = 0;
#pragma unroll 2
    for (unsigned first = lane * LEN; first < width; first += lanes * LEN) {
        Vector<T, LEN> vector = load_vector<LEN>(logits + first);
        UNROLL for (int i = 0; i < LEN; i++) {
            float logit = first + i < width ? to_float(vector.at[i]) : -INF;
            // The smaller of the two exponentials over the larger. Two masked logits would give NaN.
            float ratio = logit == -INF ? 0 : expf(-fabsf(logit - lane_largest));
            if (logit > lane_largest) {
                // The old largest joins the rest, which is rescaled to the new one.
                lane_rest = (lane_rest + 1) * ratio;
            } else {
                lane_rest = lane_rest + ratio;
            }
            lane_largest = fmaxf(lane_largest, logit);
        }
    }

    float largest = reduce_lanes<Reduction::Max>(lane_largest, lanes);
    bool has_largest = lane_largest == largest;
    float ties = reduce_lanes<Reduction::Sum>(has_largest, lanes);
    float rescaled = has_largest ? lane_rest : (lane_rest + 1) * expf(lane_largest - largest);
    float rest = reduce_lanes<Reduction::Sum>(rescaled, lanes);
    // Each lane that has the largest logit left out a 1, but only one of them may.
    return {largest, rest + (ties - 1)};
}

// A label that names no class marks a row without a loss. A negative one becomes a huge one here.
INLINE bool is_ignored(i64 label, int width) {
    return (u64)label >= width;
}

template <int LEN, class T>
INLINE float cross_entropy(const T* logits, i64 label, int width, int lane, int lanes) {
    if (is_ignored(label, width)) return 0;
    return find_normaliser<LEN>(logits, width, lane, lanes).loss(to_float(logits[label]));
}

// Writes (softmax(logits) - one_hot(label)) * dloss, and returns the loss. `dlogits` may be the same
// memory as `logits`.
template <int LEN, class T, class Gradient>
INLINE float cross_entropy_and_grad(const T* logits, i64 label, float dloss, Gradient* dlogits,
                                    int width, int lane, int lanes) {
    if (is_ignored(label, width)) {
        for (unsigned first = lane * LEN; first < width; first += lanes * LEN) {
            store_vector(dlogits + first, Vector<Gradient, LEN>{});
        }
        return 0;
    }
    // Lanes meet in `find_normaliser`, so none has overwritten this yet.
    float labelled_logit = to_float(logits[label]);
    Normaliser normaliser = find_normaliser<LEN>(logits, width, lane, lanes);
    float inverse_sum = 1 / (normaliser.rest + 1);

    // The two pointers may alias, so the compiler cannot move a load above a store. Loading a batch
    // by hand keeps several loads under way at once.
    constexpr int BATCH = LEN == 1 ? 4 : 2;
    for (unsigned start = lane * LEN; start < width; start += BATCH * lanes * LEN) {
        Vector<T, LEN> batch[BATCH];
        UNROLL for (int turn = 0; turn < BATCH; turn++) {
            unsigned first = start + turn * lanes * LEN;
            batch[turn] = load_vector<LEN>(logits + (first < width ? first : start));
        }
        UNROLL for (int turn = 0; turn < BATCH; turn++) {
            unsigned first = start + turn * lanes * LEN;
            Vector<Gradient, LEN> gradients;
            UNROLL for (int i = 0; i < LEN; i++) {
                float probability = expf(to_float(batch[turn].at[i]) - normaliser.largest) * inverse_sum;
                assign(gradients.at[i], (probability - (first + i == label)) * dloss);
            }
            if (first < width) store_vector(dlogits + first, gradients);
        }
    }
    return normaliser.loss(labelled_logit);
}
