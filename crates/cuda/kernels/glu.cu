// An expert's gated activation, times its routing weight. The warps take the rows in turns.

// The clamped unit is no activation of its own, and takes a number that none will have.
constexpr int CLAMPED = 100;

// The gates and the ups of N outputs, as they lie in a row with `cols` of each.
template <int N, class T, int GLU> struct Pairs {
    Group<T, N> halves[2];

    INLINE static i64 place(int half, i64 col, i64 cols) { return GLU == CLAMPED ? 2 * col + half * N : half * cols + col; }
    // The place of output i's gate, or of its up, among the 2 N elements.
    INLINE static constexpr int element(int i, bool is_up) { return GLU == CLAMPED ? 2 * i + is_up : is_up * N + i; }

    INLINE Pairs(const T *row, i64 col, i64 cols) { EACH(half, 2) halves[half] = load<N>(row + place(half, col, cols)); }
    INLINE float get(int i, bool is_up) const { return halves[element(i, is_up) / N][element(i, is_up) % N]; }

    // Comparisons keep NaN, where `fminf` would drop it.
    INLINE Activated gate(int i, float alpha, float limit) const {
        float x = get(i, false);
        if constexpr (GLU != CLAMPED) return activated<T, GLU>(x);
        Activated silu = activated<T, SILU>(alpha * (x > limit ? limit : x));
        return {silu.value * (1.f / alpha), x > limit ? 0.f : silu.slope};
    }

    INLINE Activated up(int i, float limit) const {
        float x = get(i, true);
        if constexpr (GLU != CLAMPED) return {x, 1.f};
        return {(x > limit ? limit : x < -limit ? -limit : x) + 1.f, fabsf(x) > limit ? 0.f : 1.f};
    }
};

// The rows from `*first` up to `*end`, or with no such bounds all `rows`.
template <class Visit> INLINE void for_each_row(const u32 *first, const u32 *end, i64 rows, Visit visit) {
    if (end) rows = *end;
    i64 warps = (i64)gridDim.x * BLOCK / WARP;
    for (i64 row = (first ? *first : 0) + thread_index() / WARP; row < rows; row += warps) visit(row);
}

template <int N, class T, int GLU>
KERNEL(BLOCK) weighted_glu(const u32 *first, const u32 *end, Rows<T> x, const float *weights, Rows<T> out, float alpha,
                           float limit, i64 rows, i64 cols) {
    for_each_row(first, end, rows, [&](i64 row) {
        float weight = weights[row];
        for (i64 col = lane() * N; col < cols; col += WARP * N) {
            Pairs<N, T, GLU> pairs(x.at(row, 0), col, cols);
            float result[N];
            EACH(i, N) result[i] = weight * pairs.gate(i, alpha, limit).value * pairs.up(i, limit).value;
            store(out.at(row, col), result);
        }
    });
}

template <int N, class T, int GLU>
KERNEL(BLOCK) weighted_glu_backward(const u32 *first, const u32 *end, Rows<T> x, const float *weights, Rows<T> out,
                                    float *d_weights, float alpha, float limit, i64 rows, i64 cols) {
    using Own = Pairs<N, T, GLU>;
    for_each_row(first, end, rows, [&](i64 row) {
        float weight = weights[row], d_weight = 0.f;
        for (i64 col = lane() * N; col < cols; col += WARP * N) {
            Own pairs(x.at(row, 0), col, cols);
            auto d = load<N>(out.at(row, col));
            float result[N], d_x[2][N];
            EACH(i, N) {
                Activated gate = pairs.gate(i, alpha, limit), up = pairs.up(i, limit);
                int of_gate = Own::element(i, false), of_up = Own::element(i, true);
                d_weight += d[i] * gate.value * up.value;
                d_x[of_gate / N][of_gate % N] = d[i] * weight * up.value * gate.slope;
                d_x[of_up / N][of_up % N] = d[i] * weight * gate.value * up.slope;
                result[i] = weight * gate.value * up.value;
            }
            EACH(half, 2) store(x.at(row, Own::place(half, col, cols)), d_x[half]);
            store(out.at(row, col), result);
        }
        d_weight = warp_reduce<Sum>(d_weight);
        if (lane() == 0) d_weights[row] = d_weight;
    });
}
