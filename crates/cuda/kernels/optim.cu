// The optimizers' updates, with a thread per group. A warp's loads are whole lines, which suits state in host memory.

struct AdamW {
    float clip, one_minus_beta1, one_minus_beta2, decay, step_size, variance_correction, epsilon;
};

template <int N, class Copy>
KERNEL(BLOCK) adamw(AdamW scalars, const float *gradient, float *weights, float *exp_avg, float *exp_avg_sq, Copy *copy,
                    i64 len) {
    i64 first = thread_index() * N;
    if (first >= len) return;
    auto gradients = load<N>(gradient + first), old_p = load<N>(weights + first);
    auto old_m = load<N>(exp_avg + first), old_v = load<N>(exp_avg_sq + first);
    float p[N], m[N], v[N];
    EACH(i, N) {
        float g = gradients[i] * scalars.clip;
        m[i] = old_m[i] + (g - old_m[i]) * scalars.one_minus_beta1;
        v[i] = old_v[i] + (g * g - old_v[i]) * scalars.one_minus_beta2;
        float denominator = sqrtf(v[i]) * scalars.variance_correction + scalars.epsilon;
        p[i] = old_p[i] * scalars.decay - scalars.step_size * m[i] / denominator;
    }
    store(weights + first, p);
    store(exp_avg + first, m);
    store(exp_avg_sq + first, v);
    store(copy + first, p);
}
