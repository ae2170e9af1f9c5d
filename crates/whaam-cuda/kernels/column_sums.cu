// Adds up the sums of columns that the threads of one block have kept, each over its own rows.

// The thread in place `lane` of a group of `lanes` holds, for each turn, LEN neighbouring columns from
// `first_column + (turn * lanes + lane) * LEN` on. Threads after the last whole group hold nothing.
template <int TURNS, int LEN>
INLINE void store_column_sums(const float (&sums)[TURNS][LEN], float* totals, unsigned first_column,
                              unsigned width, unsigned lanes) {
    __shared__ Vector<float, LEN> shared[THREADS];
    const unsigned columns_per_turn = lanes * LEN;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        Vector<float, LEN> vector;
        UNROLL for (int i = 0; i < LEN; i++) vector.at[i] = sums[turn][i];
        // Slower warps may still be reading the turn before.
        __syncthreads();
        shared[threadIdx.x] = vector;
        __syncthreads();

        // This runs once for each block, so unrolling it would only make the kernel slow to compile.
#pragma unroll 1
        for (unsigned in_turn = threadIdx.x; in_turn < columns_per_turn; in_turn += THREADS) {
            float total = 0;
#pragma unroll 4
            for (unsigned group = 0; group < THREADS / lanes; group++) {
                total += shared[group * lanes + in_turn / LEN].at[in_turn % LEN];
            }
            unsigned column = first_column + turn * columns_per_turn + in_turn;
            if (column < width) totals[column] = total;
        }
    }
}
