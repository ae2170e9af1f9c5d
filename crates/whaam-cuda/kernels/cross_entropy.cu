// The cross-entropy of one row of logits, and its gradient.
//
// `lanes` threads share a row, and the thread `lane` takes every `lanes`-th column. A row may be as
// long as a vocabulary, so its largest logit and its sum of exponentials are found in a single pass.

// The softmax's denominator is exp(largest) * (1 + rest).
struct Normaliser {
    float largest;
    // The sum of exp(logit - largest) over all logits but the largest. The 1 of the largest is left
    // out, since it would round away the tiny loss of a class that is nearly certain.
    float rest;
};

INLINE Normaliser find_normaliser(const float* logits, int width, int lane, int lanes) {
    float lane_largest = -INF;
    float lane_rest = 0;
#pragma unroll 4
    for (unsigned column = lane; column < width; column += lanes) {
        float logit = logits[column];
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

INLINE void cross_entropy(const float* logits, i64 label, float* loss, int width, int lane,
                          int lanes) {
    if (is_ignored(label, width)) {
        if (lane == 0) *loss = 0;
        return;
    }
    Normaliser normaliser = find_normaliser(logits, width, lane, lanes);
    if (lane == 0) *loss = log1pf(normaliser.rest) - (logits[label] - normaliser.largest);
}

// Writes (softmax(logits) - one_hot(label)) * dloss. `dlogits` may be the same memory as `logits`.
INLINE void cross_entropy_grad(const float* logits, i64 label, float dloss, float* dlogits,
                               int width, int lane, int lanes) {
    if (is_ignored(label, width)) {
        for (unsigned column = lane; column < width; column += lanes) dlogits[column] = 0;
        return;
    }
    Normaliser normaliser = find_normaliser(logits, width, lane, lanes);
    float inverse_sum = 1 / (normaliser.rest + 1);

    // The two pointers may alias, so the compiler cannot move a load above a store. Loading a batch
    // by hand keeps several loads under way at once.
    constexpr int BATCH = 4;
    for (unsigned first = lane; first < width; first += BATCH * lanes) {
        float batch[BATCH];
        for (int i = 0; i < BATCH; i++) {
            unsigned column = first + i * lanes;
            batch[i] = column < width ? logits[column] : 0;
        }
        for (int i = 0; i < BATCH; i++) {
            unsigned column = first + i * lanes;
            if (column < width) {
                float probability = expf(batch[i] - normaliser.largest) * inverse_sum;
                dlogits[column] = (probability - (column == label)) * dloss;
            }
        }
    }
}
