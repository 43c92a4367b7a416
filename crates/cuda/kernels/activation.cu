// Activations, alone or gated, with a thread per group.

template <int N, class T, class Up, int ACTIVATION>
KERNEL(BLOCK) activate(Rows<T> x, Rows<Up> up, Rows<T> out, i64 rows, i64 cols) {
    auto [row, col] = Position<N>(cols);
    if (row >= rows) return;
    auto input = load<N>(x.at(row, col));
    auto factors = load<N>(up.at(row, col));
    float result[N];
    EACH(i, N) result[i] = activated<T, ACTIVATION>(input[i]).value * factor(factors, i);
    store(out.at(row, col), result);
}

template <int N, class T, class Up, class Out, int ACTIVATION>
KERNEL(BLOCK) activate_backward(Rows<T> x, Rows<Up> up, Rows<T> d_out, Rows<Out> out, i64 rows, i64 cols) {
    auto [row, col] = Position<N>(cols);
    if (row >= rows) return;
    auto input = load<N>(x.at(row, col)), d = load<N>(d_out.at(row, col));
    auto factors = load<N>(up.at(row, col));
    float d_x[N], d_up[N], result[N];
    EACH(i, N) {
        auto [value, slope] = activated<T, ACTIVATION>(input[i]);
        d_x[i] = d[i] * factor(factors, i) * slope;
        d_up[i] = d[i] * value;
        result[i] = value * factor(factors, i);
    }
    store(x.at(row, col), d_x);
    store(up.at(row, col), d_up);
    store(out.at(row, col), result);
}
