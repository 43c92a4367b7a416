// Attention sinks. Each run of HEAD_LANES lanes takes one head of one token.

constexpr int HEAD_LANES = 8;

template <int N, class T>
KERNEL(BLOCK) attention_sinks(const T *sinks, T *out, float *lse, i64 queries, u32 heads, u32 head_dim) {
    i64 query = thread_index() / HEAD_LANES;
    bool is_real = query < queries, is_first = threadIdx.x % HEAD_LANES == 0;
    // Only the lane that will overwrite the log-sum-exp reads it.
    float before = warp_reduce<Sum, HEAD_LANES>(is_real && is_first ? lse[query] : 0.f);
    if (!is_real) return;
    float sink = load<1>(sinks + query % heads)[0];
    float after = fmaxf(before, sink) + log1pf(expf(-fabsf(before - sink))), share = expf(before - after);
    if (is_first) lse[query] = after;
    for (u32 col = threadIdx.x % HEAD_LANES * N; col < head_dim; col += HEAD_LANES * N) {
        auto value = load<N>(out + query * head_dim + col);
        float result[N];
        EACH(i, N) result[i] = share * value[i];
        store(out + query * head_dim + col, result);
    }
}

// `terms` gets each token's part of the sinks' gradient.
template <int N, class T>
KERNEL(BLOCK) attention_sinks_backward(const T *sinks, const T *out, const float *lse, const T *d_out, float *terms,
                                       i64 queries, u32 heads, u32 head_dim) {
    i64 query = thread_index() / HEAD_LANES;
    float dot = 0.f;
    for (u32 col = threadIdx.x % HEAD_LANES * N; col < head_dim && query < queries; col += HEAD_LANES * N) {
        auto value = load<N>(out + query * head_dim + col), d = load<N>(d_out + query * head_dim + col);
        EACH(i, N) dot += value[i] * d[i];
    }
    dot = warp_reduce<Sum, HEAD_LANES>(dot);
    if (query >= queries || threadIdx.x % HEAD_LANES != 0) return;
    terms[query] = -expf(load<1>(sinks + query % heads)[0] - lse[query]) * dot;
}
