// Kernels whose threads do not communicate. Each has a thread per group unless it says otherwise.

template <int N, class X, class Addend, class Out>
KERNEL(BLOCK) dropout_add(Rows<X> x, Dropout dropout, Rows<Addend> addend, Rows<Out> out, i64 rows, i64 cols) {
    auto [row, col] = Position<N>(cols);
    if (row >= rows) return;
    auto value = load<N>(x.at(row, col));
    auto other = load<N>(addend.at(row, col));
    u64 key = mask_key(dropout, row, 0);
    float sum[N];
    EACH(i, N) sum[i] = value[i] * mask_factor(dropout, key, col + i) + other[i];
    store(out.at(row, col), sum);
}

template <int N, class T>
KERNEL(BLOCK) add_noise(Rows<T> x, const float *bounds, Dropout keys, i64 rows, i64 cols) {
    auto [row, col] = Position<N>(cols);
    if (row >= rows) return;
    auto value = load<N>(x.at(row, col));
    u64 key = mask_key(keys, row, 0);
    float sum[N], bound = bounds[row];
    EACH(i, N) sum[i] = value[i] + bound * ((mask_hash(key, col + i) >> 8) * 0x1p-23f - 1.f);
    store(x.at(row, col), sum);
}

template <int N, class X, class Scalar, class Addend, class Out>
KERNEL(BLOCK) scale(const X *x, float multiplier, const Scalar *scalar, const Addend *addend, Out *out, i64 len) {
    i64 first = thread_index() * N;
    if (first >= len) return;
    auto value = load<N>(x + first);
    auto other = load<N>(addend + first);
    multiplier *= factor(load<1>(scalar), 0);
    float sum[N];
    EACH(i, N) sum[i] = multiplier * value[i] + other[i];
    store(out + first, sum);
}

// It has a thread per element.
template <class T>
KERNEL(BLOCK) soft_cap(T *x, float cap, i64 len) {
    i64 index = thread_index();
    if (index < len) x[index] = soft_capped<true>(x[index], cap).value;
}

// A memset serves any tensor whose rows lie end to end.
template <int N, class T>
KERNEL(BLOCK) zero_columns(Rows<T> out, i64 rows, i64 cols) {
    auto [row, col] = Position<N>(cols);
    float zeros[N] = {};
    if (row < rows) store(out.at(row, col), zeros);
}

template <int N, class Table, class Addend, class Out>
KERNEL(BLOCK) gather_rows(Rows<Table> table, const u32 *indices, Rows<Addend> addend, Rows<Out> out, i64 rows,
                          i64 cols) {
    auto [row, col] = Position<N>(cols);
    if (row >= rows) return;
    auto other = load<N>(addend.at(row, col));
    auto value = load<N>(table.at(indices[row], col));
    float sum[N];
    EACH(i, N) sum[i] = value[i] + other[i];
    store(out.at(row, col), sum);
}

template <int N, class X, class Table>
KERNEL(BLOCK) scatter_add_rows(Rows<X> x, const u32 *table_rows, const u32 *starts, const u32 *members,
                               Rows<Table> table, u32 first_row, i64 row_groups, i64 cols) {
    auto [row, col] = Position<N>(cols);
    if (row >= row_groups) return;
    Table *to = table.at(table_rows[row] - first_row, col);
    auto before = load<N>(to);
    float total[N] = {};
    u32 end = starts[row + 1];
    // A common token has hundreds of members, so several loads are in flight.
    _Pragma("unroll 8") for (u32 member = starts[row]; member < end; member++) {
        auto term = load<N>(x.at(members[member], col));
        EACH(i, N) total[i] += term[i];
    }
    EACH(i, N) total[i] += before[i];
    store(to, total);
}

// Each token has a thread for each group in the first half of what turns in each head.
template <int N, class T>
KERNEL(BLOCK) rope(Rows<T> x, Rows<float> table, const u32 *positions, Rows<T> out, float direction, i64 tokens,
                   u32 heads, u32 head_dim, u32 half) {
    auto [token, in_halves] = Position<N>(heads * half);
    if (token >= tokens) return;
    u32 angle = (u32)in_halves % half, col = (u32)in_halves / half * head_dim + angle;
    auto a = load<N>(x.at(token, col)), b = load<N>(x.at(token, col + half));
    const float *angles = table.at(positions[token], angle);
    auto cosine = load<N>(angles), sine = load<N>(angles + half);
    float first[N], second[N];
    EACH(i, N) {
        first[i] = a[i] * cosine[i] - b[i] * direction * sine[i];
        second[i] = b[i] * cosine[i] + a[i] * direction * sine[i];
    }
    store(out.at(token, col), first);
    store(out.at(token, col + half), second);
}
