// Finds a block's place in a launch that runs several jobs. `plan/jobs.rs` describes their table.

// One entry of the table. It converts to the type of whichever parameter it is passed for.
struct Word {
    u64 bits;

    template <class T> INLINE operator T() const {
        union {
            u64 bits;
            T value;
        } both = {bits};
        return both.value;
    }
};

// What a job sees in place of the built-in `blockIdx` and `gridDim`.
struct Coordinates {
    unsigned x;
    unsigned y;
};

// The last row whose first block is not after this one.
INLINE const Word* find_job(const Word* table, int job_count, int row_len) {
    int low = 0;
    int high = job_count - 1;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (table[middle * row_len].bits <= blockIdx.x) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return table + low * row_len;
}

INLINE Coordinates grid_of_job(const Word* job) {
    return {(unsigned)job[1].bits, (unsigned)job[2].bits};
}

INLINE Coordinates block_in_job(const Word* job) {
    unsigned block = blockIdx.x - (unsigned)job[0].bits;
    unsigned blocks_x = grid_of_job(job).x;
    return {block % blocks_x, block / blocks_x};
}
