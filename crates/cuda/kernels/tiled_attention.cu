// What lies between the GEMMs of the tiled attention: the softmax of a tile of scores, and its backward pass.
//
// A tile pairs consecutive queries with consecutive keys, whichever sequences they belong to. Its rows are
// [KV head, query, query head of that KV head], and a warp takes each. Rows are padded to a whole group.

constexpr int SCORES = 4;

struct Tile {
    // Each sequence's first query.
    const u32 *starts;
    // The start and the end of each sequence's keys. The next sequence's pair comes `bounds_stride` later.
    const u32 *key_bounds;
    u32 bounds_stride, sequences, first_query, queries, first_key, stride, heads, kv_heads, window;
};

// The warp's row of a tile. It sees the columns from `begin` to `end`.
struct TileRow {
    i64 offset, lse_index;
    int begin, end;
    // The position of column 0 in the query's sequence, which may be negative.
    int first_position;
    u64 mask;

    INLINE static bool exists(Tile tile) { return thread_index() / WARP < (i64)tile.queries * tile.heads; }

    INLINE TileRow(Tile tile, Dropout dropout) {
        u32 row = thread_index() / WARP, group = tile.heads / tile.kv_heads;
        u32 token = tile.first_query + row / group % tile.queries;
        u32 head = row / group / tile.queries * group + row % group;
        u32 low = 0, high = tile.sequences;
        while (high - low > 1) {
            u32 middle = (low + high) / 2;
            if (tile.starts[middle] <= token) low = middle;
            else high = middle;
        }
        const u32 *bounds = tile.key_bounds + low * tile.bounds_stride;
        u32 start = bounds[0], own_key = bounds[1] - (tile.starts[low + 1] - token);
        offset = (i64)row * tile.stride;
        lse_index = (i64)token * tile.heads + head;
        begin = (own_key - start < tile.window ? start : own_key + 1 - tile.window) - tile.first_key;
        end = own_key + 1 - tile.first_key;
        first_position = tile.first_key - start;
        mask = mask_key(dropout, token, head);
    }

    INLINE bool sees(int col) const { return begin <= col && col < end; }
    INLINE bool sees_any_from(int col) const { return begin < col + SCORES && col < end; }
    // Returns this lane's first column among those that are seen.
    INLINE int first_seen() const { return begin - begin % SCORES + lane() * SCORES; }
    INLINE float kept(Dropout dropout, int col) const { return mask_factor(dropout, mask, first_position + col); }
};

// A thread's scores, after the soft cap.
template <bool CAPPED> struct Scores {
    Activated capped[SCORES];

    INLINE Scores(const float *from, float cap) {
        auto x = load<SCORES>(from);
        EACH(i, SCORES) capped[i] = soft_capped<CAPPED>(x[i], cap);
    }

    INLINE float operator[](int i) const { return capped[i].value; }
};

// probabilities = dropout(softmax(scores)), and zero where the key is not seen. The second pass hits the cache.
template <class T, bool CAPPED>
KERNEL(BLOCK) tile_softmax(Tile tile, Dropout dropout, float cap, const float *scores, T *probabilities, float *lse) {
    if (!TileRow::exists(tile)) return;
    TileRow row(tile, dropout);
    float largest = LOWEST, total = 0.f;
    _Pragma("unroll 2") for (int col = row.first_seen(); col < row.end; col += WARP * SCORES) {
        Scores<CAPPED> x(scores + row.offset + col, cap);
        float most = largest;
        EACH(i, SCORES) if (row.sees(col + i)) most = fmaxf(most, x[i]);
        total *= exp_for<T>(largest - most);
        largest = most;
        EACH(i, SCORES) if (row.sees(col + i)) total += exp_for<T>(x[i] - largest);
    }
    float most = warp_reduce<Max>(largest);
    total = warp_reduce<Sum>(total * exp_for<T>(largest - most));
    if (lane() == 0) lse[row.lse_index] = most + logf(total);
    float share = 1.f / total;
    _Pragma("unroll 2") for (int col = lane() * SCORES; col < tile.stride; col += WARP * SCORES) {
        float p[SCORES] = {};
        if (row.sees_any_from(col)) {
            Scores<CAPPED> x(scores + row.offset + col, cap);
            EACH(i, SCORES) if (row.sees(col + i)) p[i] = exp_for<T>(x[i] - most) * share * row.kept(dropout, col + i);
        }
        store(probabilities + row.offset + col, p);
    }
}

// With p = exp(score - lse), the dropout factor m, and d = d_out · v in `d_probabilities`:
// probabilities = p · m and d_scores = p · (m · d - Σ p · m · d).
template <class T, bool CAPPED>
KERNEL(BLOCK) tile_softmax_backward(Tile tile, Dropout dropout, float cap, const float *scores,
                                    const float *d_probabilities, const float *lse, T *probabilities, T *d_scores) {
    if (!TileRow::exists(tile)) return;
    TileRow row(tile, dropout);
    float row_lse = lse[row.lse_index], delta = 0.f;
    _Pragma("unroll 2") for (int col = row.first_seen(); col < row.end; col += WARP * SCORES) {
        Scores<CAPPED> x(scores + row.offset + col, cap);
        auto d = load<SCORES>(d_probabilities + row.offset + col);
        EACH(i, SCORES) if (row.sees(col + i)) delta += exp_for<T>(x[i] - row_lse) * row.kept(dropout, col + i) * d[i];
    }
    delta = warp_reduce<Sum>(delta);
    _Pragma("unroll 2") for (int col = lane() * SCORES; col < tile.stride; col += WARP * SCORES) {
        float dropped[SCORES] = {}, d_score[SCORES] = {};
        if (row.sees_any_from(col)) {
            Scores<CAPPED> x(scores + row.offset + col, cap);
            auto d = load<SCORES>(d_probabilities + row.offset + col);
            EACH(i, SCORES) if (row.sees(col + i)) {
                float p = exp_for<T>(x[i] - row_lse), kept = row.kept(dropout, col + i);
                dropped[i] = p * kept;
                d_score[i] = p * (kept * d[i] - delta) * x.capped[i].slope;
            }
        }
        store(probabilities + row.offset + col, dropped);
        store(d_scores + row.offset + col, d_score);
    }
}

// Turns [outer, inner, cols] into [inner, outer, cols], with a thread per group.
template <int N, class T>
KERNEL(BLOCK) swap_axes(const T *x, T *out, u32 outer, u32 inner, i64 cols) {
    auto [row, col] = Position<N>(cols);
    if (row >= (i64)outer * inner) return;
    i64 swapped = (i64)((u32)row % inner) * outer + (u32)row / inner;
    store(out + swapped * cols + col, load<N>(x + row * cols + col));
}
