// DoRA's factors, with a thread for each output, and scaling columns by them, with a thread per group.

template <class B>
KERNEL(BLOCK) dora_factors(const float *base_norms, const B *b, const float *products, const float *magnitudes,
                           float *out, i64 outputs, int rank) {
    i64 output = thread_index();
    if (output >= outputs) return;
    float square = base_norms[output] * base_norms[output];
    for (int i = 0; i < rank; i++) square += load<1>(b + output * rank + i)[0] * products[i * outputs + output];
    float inverse = square <= 0.f ? 0.f : 1.f / sqrtf(square);
    out[output] = magnitudes[output] * inverse;
    out[outputs + output] = inverse;
}

template <int N, class X, class Times, class Bias, class Addend, class Out>
KERNEL(BLOCK) scale_columns(Rows<X> x, const float *factors, Rows<Times> times, const Bias *bias, Rows<Addend> addend,
                            Rows<Out> out, i64 rows, i64 cols) {
    auto [row, col] = Position<N>(cols);
    if (row >= rows) return;
    auto value = load<N>(x.at(row, col));
    auto of_column = load<N>(factors + col);
    auto other = load<N>(times.at(row, col));
    auto shift = load<N>(bias + col);
    auto before = load<N>(addend.at(row, col));
    float sum[N];
    EACH(i, N) sum[i] = value[i] * of_column[i] * factor(other, i) + shift[i] + before[i];
    store(out.at(row, col), sum);
}
