// The router of a mixture of experts. No kernel uses atomics, so an expert's rows have the same order every time.

// A warp takes a token. `dense_weights` gets the weight of each chosen expert, and 0 for the others.
template <class Scales, class Multiplicities, class Weighted>
KERNEL(BLOCK, 4) choose_experts(Rows<float> logits, const Scales *scales, const Multiplicities *multiplicities,
                                int renormalize, Rows<float> probabilities, Rows<Weighted> weighted_probabilities,
                                Rows<u32> choices, Rows<float> dense_weights, i64 tokens, int experts, int top_k) {
    i64 token = thread_index() / WARP;
    if (token >= tokens) return;
    const float *row = logits.at(token, 0);
    // `fmaxf` drops NaN, so the order is total.
    auto key = [&](int expert) { return fmaxf(row[expert], LOWEST); };
    float largest = LOWEST, total = 0.f;
    for (int expert = lane(); expert < experts; expert += WARP) largest = fmaxf(largest, row[expert]);
    largest = warp_reduce<Max>(largest);
    for (int expert = lane(); expert < experts; expert += WARP) total += expf(row[expert] - largest);
    total = warp_reduce<Sum>(total);

    // Each turn finds the best of the experts that come after the last choice.
    float last_key = largest, chosen_total = 0.f;
    int last = -1;
    auto comes_later = [&](int expert) { return key(expert) < last_key || (key(expert) == last_key && expert > last); };
    for (int j = 0; j < top_k; j++) {
        float best_key = LOWEST;
        int best = -1;
        for (int expert = lane(); expert < experts; expert += WARP) {
            if (comes_later(expert) && (best < 0 || key(expert) > best_key)) best_key = key(expert), best = expert;
        }
        last_key = warp_reduce<Max>(best_key);
        last = -warp_reduce<Max>(best >= 0 && best_key == last_key ? -(float)best : LOWEST);
        chosen_total += expf(last_key - largest);
        if (lane() == 0) *choices.at(token, j) = last;
    }
    float multiplicity = factor(load<1>(multiplicities + token), 0);
    for (int expert = lane(); expert < experts; expert += WARP) {
        float numerator = expf(row[expert] - largest);
        float weight = numerator / (renormalize ? chosen_total : total) * factor(load<1>(scales + expert), 0);
        *probabilities.at(token, expert) = numerator / total;
        store(weighted_probabilities.at(token, expert), {multiplicity * (numerator / total)});
        *dense_weights.at(token, expert) = comes_later(expert) ? 0.f : weight;
    }
}

// A block takes an expert. Its rows follow those of all lower experts, and lie in the order of the threads that find them.
template <class Multiplicities, class Counts>
KERNEL(BLOCK) sort_choices(const u32 *__restrict__ choices, Rows<float> dense_weights,
                           const Multiplicities *multiplicities, u32 *rows, u32 *tokens, float *weights, u32 *starts,
                           Counts *counts, u32 len, u32 top_k) {
    __shared__ u32 of_lower[BLOCK], of_own[BLOCK];
    u32 expert = blockIdx.x, lower = 0, own = 0;
    _Pragma("unroll 8") for (u32 i = threadIdx.x; i < len; i += BLOCK) {
        u32 choice = choices[i];
        lower += choice < expert;
        own += choice == expert;
    }
    of_lower[threadIdx.x] = lower;
    of_own[threadIdx.x] = own;
    __syncthreads();
    u32 start = 0, earlier = 0, count = 0;
    for (int thread = 0; thread < BLOCK && thread < len; thread++) {
        start += of_lower[thread];
        earlier += thread < threadIdx.x ? of_own[thread] : 0;
        count += of_own[thread];
    }
    if (threadIdx.x == 0) {
        if (expert == 0) starts[0] = 0;
        starts[expert + 1] = start + count;
    }
    u32 row = start + earlier;
    float own_multiplicities = 0.f;
    _Pragma("unroll 8") for (u32 i = threadIdx.x; i < len; i += BLOCK) {
        if (choices[i] != expert) continue;
        rows[i] = row;
        tokens[row] = i / top_k;
        weights[row++] = *dense_weights.at(i / top_k, expert);
        own_multiplicities += load<1>(multiplicities + i / top_k)[0];
    }
    float total[1] = {IS_GIVEN<Multiplicities> ? block_reduce<Sum>(own_multiplicities) : (float)count};
    if (threadIdx.x == 0) store(counts + expert, total);
}

// A warp takes a token. A softmax's backward pass is p · d_p - p · Σ p · d_p, and renormalising makes the weights a
// softmax over the chosen logits alone.
template <class Scales, class Multiplicities, class Dense, class Balance, class Terms>
KERNEL(BLOCK, 4) route_backward(Rows<float> probabilities, Rows<u32> choices, Rows<u32> rows, const Scales *scales,
                                const Multiplicities *multiplicities, int renormalize, const float *d_weights,
                                Rows<Dense> d_dense_weights, const Balance *d_probabilities, Rows<float> d_logits,
                                Rows<Terms> d_scale_terms, i64 tokens, int experts, int top_k) {
    i64 token = thread_index() / WARP;
    if (token >= tokens) return;
    const float *p = probabilities.at(token, 0);
    const u32 *chosen = choices.at(token, 0);
    auto d_weight = [&](int j) { return d_weights[*rows.at(token, j)] + load<1>(d_dense_weights.at(token, chosen[j]))[0]; };
    auto scale = [&](int expert) { return factor(load<1>(scales + expert), 0); };
    float chosen_total = 0.f, mean = 0.f, balance_mean = 0.f;
    for (int j = lane(); j < top_k; j += WARP) {
        chosen_total += p[chosen[j]];
        mean += d_weight(j) * scale(chosen[j]) * p[chosen[j]];
    }
    for (int expert = lane(); expert < experts; expert += WARP) {
        balance_mean += p[expert] * load<1>(d_probabilities + expert)[0];
    }
    chosen_total = warp_reduce<Sum>(chosen_total);
    float divisor = renormalize ? chosen_total : 1.f;
    mean = warp_reduce<Sum>(mean) / divisor;
    balance_mean = warp_reduce<Sum>(balance_mean);
    float multiplicity = factor(load<1>(multiplicities + token), 0);

    for (int expert = lane(); expert < experts; expert += WARP) {
        int j = 0;
        while (j < top_k && chosen[j] != expert) j++;
        float share = p[expert] / divisor, d = j < top_k ? d_weight(j) : 0.f;
        float d_logit = renormalize && j == top_k ? 0.f : share * (d * scale(expert) - mean);
        float from_balancing = p[expert] * (load<1>(d_probabilities + expert)[0] - balance_mean);
        *d_logits.at(token, expert) = d_logit + multiplicity * from_balancing;
        store(d_scale_terms.at(token, expert), {d * share});
    }
}

// A thread takes a group of one token's output.
template <int N, class X, class Addend, class Out>
KERNEL(BLOCK) combine_rows(Rows<X> x, Rows<u32> rows, Rows<Addend> addend, Rows<Out> out, i64 tokens, i64 cols,
                           int top_k) {
    auto [token, col] = Position<N>(cols);
    if (token >= tokens) return;
    auto other = load<N>(addend.at(token, col));
    float total[N] = {};
    _Pragma("unroll 4") for (int j = 0; j < top_k; j++) {
        auto term = load<N>(x.at(*rows.at(token, j), col));
        EACH(i, N) total[i] += term[i];
    }
    EACH(i, N) total[i] += other[i];
    store(out.at(token, col), total);
}
