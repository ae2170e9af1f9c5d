// A merge sort of a scatter's updates by their destination. Once the updates of one destination
// are neighbours, a single thread can add them in a fixed order, which atomic additions could not.
//
// A key holds the destination in its upper 32 bits, and the update's position in the lower. No two
// keys are equal, so each thread can find the place of one key alone, by counting the smaller ones.

// An index outside the axis gets the destination `axis_len`, which sorts last and is never written.
INLINE u64 sort_key(const i64* indices, unsigned position, int axis_len) {
    // A negative index becomes a huge one.
    u64 index = indices[position];
    u64 destination = index < axis_len ? index : axis_len;
    return destination << 32 | position;
}

// Writes the key of the index at `position`, so that each run of `run_len` keys ends up sorted.
INLINE void sort_runs(const i64* indices, u64* keys, unsigned position, unsigned count,
                      unsigned run_len, int axis_len) {
    unsigned run_start = position / run_len * run_len;
    u64 key = sort_key(indices, position, axis_len);
    unsigned place = run_start;
    for (unsigned other = run_start; other < run_start + run_len && other < count; other++) {
        place += sort_key(indices, other, axis_len) < key;
    }
    keys[place] = key;
}

// Moves the key at `position`, so that each pair of sorted runs becomes one of twice the length.
INLINE void merge_runs(const u64* keys, u64* merged, unsigned position, unsigned count,
                       unsigned run_len) {
    unsigned run = position / run_len;
    // The last run's partner may be short, or missing.
    unsigned partner_start = smaller((run ^ 1) * run_len, count);

    // A binary search for the partner's first key that is larger than this one.
    unsigned low = partner_start;
    unsigned high = smaller(partner_start + run_len, count);
    while (low < high) {
        unsigned middle = low + (high - low) / 2;
        if (keys[middle] < keys[position]) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }

    unsigned pair_start = run / 2 * 2 * run_len;
    unsigned smaller_in_run = position % run_len;
    unsigned smaller_in_partner = low - partner_start;
    merged[pair_start + smaller_in_run + smaller_in_partner] = keys[position];
}
