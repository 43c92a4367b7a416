// Cross-entropy with its gradient and its metrics. A block takes each row of logits.

// An online softmax. With m the largest logit so far, it holds Σ exp(x - m), Σ exp(x - m) · (x - m),
// Σ exp(x - m)² and Σ x.
template <class T, bool CAPPED, bool SMOOTHED> struct Softmax {
    int target;
    float cap, chosen;
    float largest = LOWEST, total = 0.f, moment = 0.f, squares = 0.f, sum = 0.f;
    // Whether a logit is above the target's, or equal to it and earlier.
    bool is_beaten = false;

    INLINE void raise(float new_largest) {
        float shift = largest - new_largest, rescale = exp_for<T>(shift);
        moment = (moment + total * shift) * rescale;
        total *= rescale;
        squares *= rescale * rescale;
        largest = new_largest;
    }

    template <int N> INLINE void add(const Group<T, N> logits, int col) {
        float x[N];
        EACH(i, N) x[i] = soft_capped<CAPPED>(logits[i], cap).value;
        float most = x[0];
        EACH(i, N) most = fmaxf(most, x[i]);
        if (most > largest) raise(most);
        if (most >= chosen && !is_beaten) {
            EACH(i, N) is_beaten |= (x[i] > chosen) | ((x[i] == chosen) & (col + i < target));
        }
        EACH(i, N) {
            float term = exp_for<T>(x[i] - largest);
            total += term;
            moment += term * (x[i] - largest);
            squares += term * term;
            sum += x[i];
        }
    }

    // Writes share · exp(x - m) - spread, and at the target less `weight` too.
    template <int N>
    INLINE void write_gradient(const Group<T, N> x, int col, T *row, float weight, float share, float spread) const {
        float gradient[N];
        Activated capped[N];
        EACH(i, N) capped[i] = soft_capped<CAPPED>(x[i], cap);
        EACH(i, N) gradient[i] = exp_for<T>(capped[i].value - largest) * share;
        if constexpr (SMOOTHED) EACH(i, N) gradient[i] -= spread;
        if ((u32)(target - col) < N) EACH(i, N) gradient[i] -= col + i == target ? weight : 0.f;
        if constexpr (CAPPED) EACH(i, N) gradient[i] *= capped[i].slope;
        store(row + col, gradient);
    }
};

// Calls `visit(group, col)` on this thread's groups from `begin` to `end`, with several loads in flight.
template <int N, class T, class Visit> INLINE void for_each_group(const T *row, int begin, int end, Visit visit) {
    constexpr int IN_FLIGHT = 4;
    int step = blockDim.x * N;
    for (int col = begin + threadIdx.x * N; col < end; col += IN_FLIGHT * step) {
        Group<T, N> groups[IN_FLIGHT];
        EACH(g, IN_FLIGHT) if (col + g * step < end) groups[g] = load<N>(row + col + g * step);
        EACH(g, IN_FLIGHT) if (col + g * step < end) visit(groups[g], col + g * step);
    }
}

// The first `cached` logits wait in shared memory between the statistics and the gradient, and only the rest are read
// twice. Each thread reads back only what it has put there. Logits past the last whole group go singly.
template <int N, class T, bool CAPPED, bool SMOOTHED>
KERNEL(MAX_BLOCK, 1) cross_entropy(Rows<T> logits, const u32 *targets, const float *weights, float *stats, int cols,
                                int cached, float cap, float smoothing, bool is_dft) {
    T *row = logits.at(blockIdx.x, 0), *cache = dynamic_shared<T>();
    auto for_each_cached = [&](auto visit) {
        for (int col = threadIdx.x * N; col < cached; col += blockDim.x * N) visit(*(Group<T, N> *)(cache + col), col);
    };
    for_each_cached([&](Group<T, N> &group, int col) { start_copy(&group, (const Group<T, N> *)(row + col)); });
    int target = targets[blockIdx.x], whole = cols - cols % N;
    Softmax<T, CAPPED, SMOOTHED> softmax = {target, cap, soft_capped<CAPPED>(load<1>(row + target)[0], cap).value};
    auto add = [&](auto group, int col) { softmax.add(group, col); };
    for_each_group<N>(row, cached, whole, add);
    for_each_group<1>(row, whole, cols, add);
    finish_copies();
    for_each_cached(add);

    softmax.raise(block_reduce<Max>(softmax.largest));
    float total = block_reduce<Sum>(softmax.total), moment = block_reduce<Sum>(softmax.moment);
    float squares = block_reduce<Sum>(softmax.squares), mean_logit = block_reduce<Sum>(softmax.sum) / cols;
    float beaten = block_reduce<Max>(softmax.is_beaten);
    float nll = logf(total) + (softmax.largest - softmax.chosen), loss = nll, dft_factor = is_dft ? expf(-nll) : 1.f;
    if constexpr (SMOOTHED) loss += smoothing * (softmax.chosen - mean_logit);
    if (threadIdx.x == 0) {
        stats += 5 * (i64)blockIdx.x;
        stats[0] = dft_factor * loss;
        stats[1] = 1.f - beaten;
        stats[2] = logf(total) - moment / total;
        stats[3] = mean_logit;
        stats[4] = logf(squares / (total * total));
    }
    if (!weights) return;
    float weight = dft_factor * weights[blockIdx.x], share = weight / total, spread = weight * smoothing / cols;
    weight *= 1.f - smoothing;
    auto write = [&](auto group, int col) { softmax.write_gradient(group, col, row, weight, share, spread); };
    for_each_group<N>(row, cached, whole, write);
    for_each_group<1>(row, whole, cols, write);
    for_each_cached(write);
}
