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

// How many of the sorted keys from `start` up to `end` are smaller than `key`.
INLINE unsigned count_smaller(const u64* keys, unsigned start, unsigned end, u64 key) {
    unsigned low = start;
    unsigned high = end;
    while (low < high) {
        unsigned middle = low + (high - low) / 2;
        if (keys[middle] < key) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low - start;
}

// Moves the key at `position`, so that each `run_count` sorted runs become one.
INLINE void merge_runs(const u64* keys, u64* merged, unsigned position, unsigned count,
                       unsigned run_len, unsigned run_count) {
    u64 key = keys[position];
    unsigned start = position / run_len / run_count * run_count * run_len;
    unsigned place = start;
    // The last runs may be short, or missing.
    for (unsigned run = 0; run < run_count && start < count; run++) {
        place += count_smaller(keys, start, smaller(start + run_len, count), key);
        start += run_len;
    }
    merged[place] = key;
}
