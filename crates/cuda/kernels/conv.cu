// The causal depthwise convolution. A thread takes one group of channels over a strip of tokens, and slides a window.

// Calls `visit(token, fetch(token))` for each token in turn, with several loads in flight.
template <class Fetch, class Visit> INLINE void for_each_prefetched(i64 first, i64 end, Fetch fetch, Visit visit) {
    constexpr int IN_FLIGHT = 4;
    for (i64 token = first; token < end; token += IN_FLIGHT) {
        decltype(fetch(token)) loaded[IN_FLIGHT];
        EACH(i, IN_FLIGHT) if (token + i < end) loaded[i] = fetch(token + i);
        EACH(i, IN_FLIGHT) if (token + i < end) visit(token + i, loaded[i]);
    }
}

template <int N, class T, int WIDTH, int ACTIVATION> struct Window {
    // The first index counts back from the present token.
    float taps[WIDTH][N], inputs[WIDTH][N] = {}, bias[N];

    // Starts with the tokens before `first` in place.
    template <class Bias> INLINE Window(Rows<T> x, const T *weight, const Bias *biases, i64 first, i64 col) {
        EACH(back, WIDTH) EACH(i, N) taps[back][i] = load<1>(weight + (col + i + 1) * WIDTH - 1 - back)[0];
        EACH(i, N) bias[i] = load<1>(biases + col + i)[0];
        EACH(back, WIDTH - 1) if (back < first) {
            auto input = load<N>(x.at(first - 1 - back, col));
            EACH(i, N) inputs[back][i] = input[i];
        }
    }

    // Moves on to the next token, and forgets those of an earlier sequence.
    INLINE void push(Group<T, N> input, u32 position) {
        UNROLL for (int back = WIDTH - 1; back > 0; back--) {
            EACH(i, N) inputs[back][i] = back <= position ? inputs[back - 1][i] : 0.f;
        }
        EACH(i, N) inputs[0][i] = input[i];
    }

    INLINE Activated output(int i) const {
        float sum = bias[i];
        EACH(back, WIDTH) sum += taps[back][i] * inputs[back][i];
        return activated<T, ACTIVATION>(sum);
    }
};

template <int N, class T, class Bias, int WIDTH, int ACTIVATION>
KERNEL(BLOCK) causal_conv(Rows<T> x, const u32 *positions, const T *weight, const Bias *bias, Rows<T> out, i64 tokens,
                          i64 channels, int strip) {
    Position<N> place(channels);
    i64 index = place.row, col = place.col;
    i64 first = index * strip, end = first + strip < tokens ? first + strip : tokens;
    if (first >= tokens) return;
    Window<N, T, WIDTH, ACTIVATION> window(x, weight, bias, first, col);
    for_each_prefetched(first, end, [&](i64 token) { return load<N>(x.at(token, col)); }, [&](i64 token, auto input) {
        window.push(input, positions[token]);
        float result[N];
        EACH(i, N) result[i] = window.output(i).value;
        store(out.at(token, col), result);
    });
}

// Each strip leaves its part of the gradients of the weight and the bias in a row of their own.
template <int N, class T, class Bias, class DWeight, class DBias, int WIDTH, int ACTIVATION>
KERNEL(BLOCK, 1) causal_conv_backward(
    Rows<T> x, const u32 *positions, const T *weight, const Bias *bias, Rows<T> d_out, Rows<T> d_x,
    Rows<DWeight> d_weights, Rows<DBias> d_biases, i64 tokens, i64 channels, int strip) {
    Position<N> place(channels);
    i64 index = place.row, col = place.col;
    i64 first = index * strip, end = first + strip < tokens ? first + strip : tokens;
    if (first >= tokens) return;
    Window<N, T, WIDTH, ACTIVATION> window(x, weight, bias, first, col);
    // An input's gradient is complete once the WIDTH - 1 tokens after it have gone by.
    float pending[WIDTH][N] = {}, d_weight[N * WIDTH] = {}, d_bias[N] = {};
    struct Loaded {
        Group<T, N> input, d;
    };
    auto fetch = [&](i64 token) {
        return token < tokens ? Loaded{load<N>(x.at(token, col)), load<N>(d_out.at(token, col))} : Loaded{};
    };
    for_each_prefetched(first, end + WIDTH - 1, fetch, [&](i64 token, Loaded loaded) {
        u32 position = token < tokens ? positions[token] : 0;
        window.push(loaded.input, position);
        EACH(i, N) {
            float d_sum = loaded.d[i] * window.output(i).slope, own = token < end ? d_sum : 0.f;
            UNROLL for (int back = WIDTH - 1; back >= 0; back--) {
                float before = back > 0 ? pending[back > 0 ? back - 1 : 0][i] : 0.f;
                pending[back][i] = before + (back <= position ? window.taps[back][i] * d_sum : 0.f);
                d_weight[(i + 1) * WIDTH - 1 - back] += own * window.inputs[back][i];
            }
            d_bias[i] += own;
        }
        if (token - (WIDTH - 1) >= first) store(d_x.at(token - (WIDTH - 1), col), pending[WIDTH - 1]);
    });
    EACH(part, WIDTH) {
        float group[N];
        EACH(i, N) group[i] = d_weight[part * N + i];
        store(d_weights.at(index, col * WIDTH + part * N), group);
    }
    store(d_biases.at(index, col), d_bias);
}
