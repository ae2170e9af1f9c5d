// Sorts a scatter's updates by destination. A key is a destination above the update's position, so no
// two are equal, and each thread can find the place of its own.

INLINE u64 sort_key(const i64* indices, unsigned position, int len) {
    u64 index = indices[position];
    return (index < len ? index : len) << 32 | position;
}

INLINE void sort_runs(const i64* indices, u64* keys, unsigned own, unsigned count, unsigned run, int len) {
    unsigned first = own / run * run, place = first;
    u64 key = sort_key(indices, own, len);
    for (unsigned other = first; other < first + run && other < count; other++) place += sort_key(indices, other, len) < key;
    keys[place] = key;
}

INLINE void merge_runs(const u64* keys, u64* merged, unsigned own, unsigned count, unsigned run) {
    unsigned first = smaller((own / run ^ 1) * run, count), low = first, high = smaller(first + run, count);
    while (low < high) {
        unsigned middle = low + (high - low) / 2;
        if (keys[middle] < keys[own]) low = middle + 1;
        else high = middle;
    }
    merged[own / run / 2 * 2 * run + own % run + (low - first)] = keys[own];
}
