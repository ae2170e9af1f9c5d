// Sorts the TILE x TILE tiles of scores by what the mask does to them, so that attention on tensor
// cores reads the mask only where it has to.

// A tile has one of these kinds, in a byte.
using TileKind = unsigned char;
// Every bias is at most HIDING_BIAS.
constexpr TileKind HIDDEN = 0;
// The mask changes nothing, and the tile ends before the keys do.
constexpr TileKind UNMASKED = 1;
constexpr TileKind MASKED = 2;

// A key with such a bias has a weight of zero, unless its query is blind.
constexpr float HIDING_BIAS = -2 * RULED_OUT;

// Whether a query with this largest score sees only keys that the mask was meant to hide. It then
// spreads its weight over those, so no tile may be skipped.
INLINE bool is_blind(float largest_score) {
    return !(largest_score > -RULED_OUT);
}

// The kinds of the tiles that this block walks over. The Rust side has the same MAX_TILES.
constexpr int MAX_TILES = 2048;
__shared__ TileKind tile_kinds[MAX_TILES];

INLINE int count_tiles(int len) {
    return (len + TILE - 1) / TILE;
}

// The least and the greatest value of one boundary among a tile's queries.
struct BoundaryRange {
    i64 least;
    i64 greatest;
};

INLINE BoundaryRange boundary_range(Mask mask, int bit, int first_query) {
    int query = first_query + lane_index();
    i64 first = mask.boundaries.at(smaller(query, mask.queries - 1), bit);
    i64 second = mask.boundaries.at(smaller(query + WARP_SIZE, mask.queries - 1), bit);
    BoundaryRange range = {smaller(first, second), larger(first, second)};
    UNROLL for (int distance = WARP_SIZE / 2; distance != 0; distance /= 2) {
        range.least = smaller(range.least, __shfl_xor_sync(~0u, range.least, distance));
        range.greatest = larger(range.greatest, __shfl_xor_sync(~0u, range.greatest, distance));
    }
    return range;
}

// What a thread has found in some entries of a mask.
struct MaskSurvey {
    bool shows_any = false;
    bool changes_any = false;

    INLINE void add(Mask mask, int stored_row, int key) {
        float bias = mask.bias.at(stored_row, key);
        shows_any |= !(bias <= HIDING_BIAS);
        changes_any |= bias != 0;
        if (mask.keep.exists) changes_any |= mask.keep.at(stored_row, key) == 0;
    }

    // Adds each zone in which `key` may lie for queries whose boundaries are in these `ranges`.
    INLINE void add_zones(Mask mask, const BoundaryRange (&ranges)[MAX_BOUNDARIES], int key) {
        int past_all = 0;
        int past_some = 0;
        UNROLL for (int bit = 0; bit < mask.boundary_count; bit++) {
            if (mask.coordinate(bit, key) >= ranges[bit].greatest) past_all |= 1 << bit;
            if (mask.coordinate(bit, key) >= ranges[bit].least) past_some |= 1 << bit;
        }
        UNROLL for (int zone = 0; zone < 1 << mask.boundary_count; zone++) {
            if ((past_all & ~zone) == 0 && (zone & ~past_some) == 0) add(mask, zone, key);
        }
    }

    INLINE void add_queries(Mask mask, int first_query, int key) {
        bool rows_repeat = mask.bias.row_stride == 0 && mask.keep.row_stride == 0;
        int count = rows_repeat ? 1 : smaller(TILE, mask.queries - first_query);
        for (int row = 0; row < count; row++) add(mask, first_query + row, key);
    }
};

// Fills `tile_kinds` for the TILE queries from `first_query` on. The warps take the tiles in turn.
// A barrier must follow.
INLINE void classify_key_tiles(Mask mask, int first_query) {
    BoundaryRange ranges[MAX_BOUNDARIES];
    UNROLL for (int bit = 0; bit < mask.boundary_count; bit++) {
        ranges[bit] = boundary_range(mask, bit, first_query);
    }
    int keys = mask.bias.columns;
    for (int tile = warp_index(); tile < count_tiles(keys); tile += WARPS) {
        MaskSurvey survey;
        UNROLL for (int start = 0; start < TILE; start += WARP_SIZE) {
            int key = smaller(tile * TILE + start + lane_index(), keys - 1);
            if (mask.boundaries.exists) {
                survey.add_zones(mask, ranges, key);
            } else {
                survey.add_queries(mask, first_query, key);
            }
        }
        bool is_cut_off = (tile + 1) * TILE > keys;
        TileKind kind = __any_sync(~0u, survey.changes_any || is_cut_off) ? MASKED : UNMASKED;
        if (!__any_sync(~0u, survey.shows_any)) kind = HIDDEN;
        if (lane_index() == 0) tile_kinds[tile] = kind;
    }
}
