// Activation functions and soft caps, for the kernels that apply them.

enum Activation { RELU, GELU, GELU_TANH, SILU, SIGMOID, IDENTITY };

// A function and its derivative, at one point.
struct Activated {
    float value, slope;
};

template <class T> INLINE Activated sigmoid(float z, float z_slope) {
    float value = __fdividef(1.f, 1.f + exp_for<T>(fminf(-z, 80.f)));
    return {value, value * (1.f - value) * z_slope};
}

// Every activation but the sigmoid is x · gate(x).
template <class T, int ACTIVATION> INLINE Activated gate(float x) {
    // (1 + tanh z) / 2 = σ(2z), and this is 2 √(2/π).
    constexpr float C = 1.5957691216f;
    switch (ACTIVATION) {
    case SILU: return sigmoid<T>(x, 1.f);
    case GELU_TANH: return sigmoid<T>(C * x * (1.f + 0.044715f * x * x), C * (1.f + 0.134145f * x * x));
    case GELU: return {0.5f + 0.5f * erff(0.7071067812f * x), 0.3989422804f * exp_for<T>(-0.5f * x * x)};
    case IDENTITY: return {1.f, 0.f};
    default: return {x > 0.f ? 1.f : 0.f, 0.f};
    }
}

template <class T, int ACTIVATION> INLINE Activated activated(float x) {
    if constexpr (ACTIVATION == SIGMOID) return sigmoid<T>(x, 1.f);
    Activated g = gate<T, ACTIVATION>(x);
    return {x * g.value, g.value + x * g.slope};
}

// Returns cap · tanh(x / cap), or x itself if the kernel has no cap.
template <bool CAPPED> INLINE Activated soft_capped(float x, float cap) {
    if constexpr (!CAPPED) return {x, 1.f};
    float tanh = tanhf(x * (1.f / cap));
    return {cap * tanh, 1.f - tanh * tanh};
}
