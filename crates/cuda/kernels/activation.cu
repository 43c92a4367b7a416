// Activations, alone or gated, with a thread per group.

enum Activation { RELU, GELU, GELU_TANH, SILU };

// Every activation is x · gate(x).
struct Gate {
    float value, slope;
};

template <class T> INLINE Gate sigmoid(float z, float z_slope) {
    float value = __fdividef(1.f, 1.f + exp_for<T>(fminf(-z, 80.f)));
    return {value, value * (1.f - value) * z_slope};
}

template <class T, int ACTIVATION> INLINE Gate gate(float x) {
    // (1 + tanh z) / 2 = σ(2z), and this is 2 √(2/π).
    constexpr float C = 1.5957691216f;
    switch (ACTIVATION) {
    case SILU: return sigmoid<T>(x, 1.f);
    case GELU_TANH: return sigmoid<T>(C * x * (1.f + 0.044715f * x * x), C * (1.f + 0.134145f * x * x));
    case GELU: return {0.5f + 0.5f * erff(0.7071067812f * x), 0.3989422804f * exp_for<T>(-0.5f * x * x)};
    default: return {x > 0.f ? 1.f : 0.f, 0.f};
    }
}

template <int N, class T, class Up, int ACTIVATION>
KERNEL(BLOCK) activate(Rows<T> x, Rows<Up> up, Rows<T> out, i64 rows, i64 cols) {
    auto [row, col] = Position<N>(cols);
    if (row >= rows) return;
    auto input = load<N>(x.at(row, col));
    auto factors = load<N>(up.at(row, col));
    float result[N];
    EACH(i, N) result[i] = input[i] * gate<T, ACTIVATION>(input[i]).value * factor(factors, i);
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
        Gate g = gate<T, ACTIVATION>(input[i]);
        float value = input[i] * g.value;
        d_x[i] = d[i] * factor(factors, i) * (g.value + input[i] * g.slope);
        d_up[i] = d[i] * value;
        result[i] = value * factor(factors, i);
    }
    store(x.at(row, col), d_x);
    store(up.at(row, col), d_up);
    store(out.at(row, col), result);
}
