// Cross-entropy, which reads a row of logits once to find its normaliser.

struct Normaliser {
    float largest;
    // The sum of the exponentials but for the largest, whose 1 would swamp a near-certain class's rest.
    float rest;
};

INLINE Normaliser normaliser(const float* row, int width, int lane, int lanes) {
    float own = -INF, rest = 0;
#pragma unroll 4
    for (unsigned column = lane; column < width; column += lanes) {
        float x = row[column], ratio = x == -INF ? 0 : expf(-fabsf(x - own));
        rest = x > own ? (rest + 1) * ratio : rest + ratio;
        own = fmaxf(own, x);
    }
    float largest = across<true>(own, lanes), ties = across<false>(own == largest, lanes);
    rest = across<false>(own == largest ? rest : (rest + 1) * expf(own - largest), lanes);
    return {largest, rest + (ties - 1)};
}

INLINE void cross_entropy(const float* row, i64 label, float* loss, int width, int lane, int lanes) {
    if ((u64)label >= width) {
        if (lane == 0) *loss = 0;
        return;
    }
    Normaliser all = normaliser(row, width, lane, lanes);
    if (lane == 0) *loss = log1pf(all.rest) - (row[label] - all.largest);
}

// The gradient may overwrite the logits.
INLINE void cross_entropy_grad(const float* row, i64 label, float dloss, float* gradient, int width, int lane, int lanes) {
    if ((u64)label >= width) {
        for (unsigned column = lane; column < width; column += lanes) gradient[column] = 0;
        return;
    }
    Normaliser all = normaliser(row, width, lane, lanes);
    float inverse = 1 / (all.rest + 1);
    for (unsigned first = lane; first < width; first += 4 * lanes) {
        float x[4];
        for (int at = 0; at < 4; at++) x[at] = first + at * lanes < width ? row[first + at * lanes] : 0;
        for (int at = 0; at < 4; at++) {
            unsigned column = first + at * lanes;
            if (column < width) gradient[column] = (expf(x[at] - all.largest) * inverse - (column == label)) * dloss;
        }
    }
}
