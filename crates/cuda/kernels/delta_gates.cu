// The gates of a delta net, with a thread for each token and head.

INLINE float softplus(float x) { return fmaxf(x, 0.f) + log1pf(expf(-fabsf(x))); }

template <class T>
KERNEL(BLOCK) delta_gates(Rows<T> a, Rows<T> b, const T *a_log, const T *dt_bias, Rows<float> log_decay,
                          Rows<float> log_beta, i64 tokens, i64 heads) {
    auto [token, head] = Position<1>(heads);
    if (token >= tokens) return;
    float x = load<1>(a.at(token, head))[0] + load<1>(dt_bias + head)[0];
    *log_decay.at(token, head) = -expf(load<1>(a_log + head)[0]) * softplus(x);
    *log_beta.at(token, head) = -softplus(-load<1>(b.at(token, head))[0]);
}

// `terms` gets each token's part of the gradients of `a_log` and then of `dt_bias`.
template <class T>
KERNEL(BLOCK) delta_gates_backward(Rows<T> a, Rows<T> b, const T *a_log, const T *dt_bias, Rows<float> d_log_decay,
                                   Rows<float> d_log_beta, Rows<float> terms, i64 tokens, i64 heads) {
    auto [token, head] = Position<1>(heads);
    if (token >= tokens) return;
    float x = load<1>(a.at(token, head))[0] + load<1>(dt_bias + head)[0];
    float d_softplus = -expf(load<1>(a_log + head)[0]) * *d_log_decay.at(token, head);
    float d_a[1] = {d_softplus * sigmoid<float>(x, 1.f).value};
    float d_b[1] = {*d_log_beta.at(token, head) * sigmoid<float>(-load<1>(b.at(token, head))[0], 1.f).value};
    *terms.at(token, head) = d_softplus * softplus(x);
    *terms.at(token, heads + head) = d_a[0];
    store(a.at(token, head), d_a);
    store(b.at(token, head), d_b);
}
