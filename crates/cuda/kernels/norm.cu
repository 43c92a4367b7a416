// LayerNorm, RMSNorm and the L2 norm. THREADS threads hold a vector of DIM elements in registers, so it is read once.
//
// Up to a warp, THREADS is a power of two and a block takes several vectors. Beyond that, it is the whole block.

enum Kind { LAYER, RMS, L2 };

template <int THREADS> constexpr int NORM_BLOCK = THREADS <= WARP ? BLOCK : THREADS;

// This is `MIN_NORM_WEIGHT` of the operation's definition.
INLINE float nonzero(float weight) { return fabsf(weight) < 0x1p-60f ? 0x1p-60f : weight; }

template <int N, int DIM, int THREADS, int KIND> struct Vector {
    static constexpr int PER_BLOCK = NORM_BLOCK<THREADS> / THREADS;
    // The groups that each thread holds.
    static constexpr int GROUPS = (DIM + N * THREADS - 1) / (N * THREADS);

    // Threads past the last vector read that one again, since they must join the shuffles, and write nothing.
    bool is_real;
    u32 index, row, first;

    // A row of the operands holds `per_row` vectors.
    INLINE Vector(u32 wanted, u32 count, u32 per_row) : is_real(wanted < count), index(is_real ? wanted : count - 1) {
        row = per_row == 1 ? index : index / per_row;
        first = (index - row * per_row) * DIM;
    }

    INLINE static int col(int group) { return (group * THREADS + threadIdx.x % THREADS) * N; }
    INLINE static bool has(int group) { return DIM % (N * THREADS) == 0 || col(group) < DIM; }

    // Groups past the end are zero.
    template <class T> INLINE static void load_all(const T *from, Group<T, N> (&groups)[GROUPS]) {
        EACH(g, GROUPS) groups[g] = has(g) ? load<N>(from + col(g)) : Group<T, N>{};
    }

    INLINE static float mean(float partial) {
        constexpr int DIVISOR = KIND == L2 ? 1 : DIM;
        if constexpr (THREADS <= WARP) return warp_reduce<Sum, THREADS>(partial) / DIVISOR;
        else return block_reduce<Sum>(partial) / DIVISOR;
    }
};

template <int N, int DIM, int THREADS, int KIND, bool ZERO_CENTERED, class X, class Weight, class Bias, class Addend,
          class Out>
KERNEL(NORM_BLOCK<THREADS>) norm_forward(Rows<X> x, const Weight *weight, const Bias *bias, Rows<Addend> addend,
                                         Rows<Out> out, float *stats, float epsilon, u32 count, u32 per_row) {
    using V = Vector<N, DIM, THREADS, KIND>;
    constexpr bool CENTRED = KIND == LAYER;
    auto weight_at = [](Group<Weight, N> w, int i) { return ZERO_CENTERED ? 1.f + w[i] : factor(w, i); };
    V vector(thread_index() / THREADS, count, per_row);
    Group<X, N> input[V::GROUPS];
    Group<Weight, N> w[V::GROUPS];
    Group<Bias, N> b[V::GROUPS];
    V::load_all(x.at(vector.row, vector.first), input);
    V::load_all(weight, w);
    V::load_all(bias, b);
    Group<Addend, N> residual[V::GROUPS];
    V::load_all(addend.at(vector.row, vector.first), residual);

    float mean = 0.f, squares = 0.f;
    if constexpr (CENTRED) {
        EACH(g, V::GROUPS) EACH(i, N) mean += input[g][i];
        mean = V::mean(mean);
    }
    EACH(g, V::GROUPS) if (V::has(g)) EACH(i, N) squares += (input[g][i] - mean) * (input[g][i] - mean);
    float rstd = 1.f / sqrtf(V::mean(squares) + epsilon);
    if (!vector.is_real) return;
    if (threadIdx.x % THREADS == 0) {
        stats[2ll * vector.index] = mean;
        stats[2ll * vector.index + 1] = rstd;
    }
    EACH(g, V::GROUPS) if (V::has(g)) {
        float result[N];
        EACH(i, N) result[i] = (input[g][i] - mean) * rstd * nonzero(weight_at(w[g], i)) + b[g][i] + residual[g][i];
        store(out.at(vector.row, vector.first + V::col(g)), result);
    }
}

// With n = (x - mean) · rstd, or x / weight if x is the output, and g = d_out · weight:
// d_x = (g - mean(g) - n · mean(g · n)) · rstd + addend, without mean(g) unless the norm is centred.
//
// Each multiprocessor has RESIDENT blocks, which stride over the vectors. Threads that work together also sum d_out · n
// and d_out over theirs, and leave these partial gradients of the weight and the bias in a row of their own.
template <int N, int DIM, int THREADS, int RESIDENT, int KIND, bool ZERO_CENTERED, bool FROM_OUTPUT,
          class X, class Weight, class DOut, class Addend, class DX, class Copy, class DWeight, class DBias>
KERNEL(NORM_BLOCK<THREADS>, RESIDENT) norm_backward(
    Rows<X> x, const Weight *weight, const float *stats, Rows<DOut> d_out, Rows<Addend> addend, Rows<DX> d_x,
    Rows<Copy> copy, Rows<DWeight> d_weights, Rows<DBias> d_biases, u32 count, u32 per_row) {
    using V = Vector<N, DIM, THREADS, KIND>;
    constexpr bool CENTRED = KIND == LAYER;
    auto weight_at = [](Group<Weight, N> w, int i) { return ZERO_CENTERED ? 1.f + w[i] : factor(w, i); };
    // A long vector, or a full multiprocessor, leaves no registers in which the addend could wait.
    constexpr bool LOADS_LATE = V::GROUPS > 3 || RESIDENT * NORM_BLOCK<THREADS> > 896;
    float d_weight[V::GROUPS][N] = {}, d_bias[V::GROUPS][N] = {};
    Group<Weight, N> w[V::GROUPS];
    Group<X, N> input[V::GROUPS];
    Group<DOut, N> d[V::GROUPS];
    Group<Addend, N> bypass[V::GROUPS];
    float mean = 0.f, rstd;
    // A turn of the loop ends by loading the next vector. Loaded at its start, the addend would be put off by the
    // assembler until the other operands had arrived.
    auto fetch = [&](u32 start) {
        V vector(start + threadIdx.x / THREADS, count, per_row);
        V::load_all(x.at(vector.row, vector.first), input);
        V::load_all(d_out.at(vector.row, vector.first), d);
        if (!LOADS_LATE) V::load_all(addend.at(vector.row, vector.first), bypass);
        // The weight comes from the cache each time, since what follows from it would take too many registers.
        V::load_all(weight, w);
        if (CENTRED) mean = stats[2ll * vector.index];
        rstd = stats[2ll * vector.index + 1];
        return vector;
    };
    auto normalised = [&](int g, int i) {
        return FROM_OUTPUT ? __fdividef(input[g][i], nonzero(weight_at(w[g], i))) : (input[g][i] - mean) * rstd;
    };

    u32 start = blockIdx.x * V::PER_BLOCK;
    for (V vector = fetch(start);; vector = fetch(start)) {
        float mean_g = 0.f, mean_gn = 0.f;
        EACH(g, V::GROUPS) EACH(i, N) {
            mean_g += d[g][i] * weight_at(w[g], i);
            mean_gn += d[g][i] * (FROM_OUTPUT ? input[g][i] : weight_at(w[g], i) * normalised(g, i));
        }
        mean_g = CENTRED ? V::mean(mean_g) : 0.f;
        mean_gn = V::mean(mean_gn);
        EACH(g, V::GROUPS) if (vector.is_real && V::has(g)) {
            if (LOADS_LATE) bypass[g] = load<N>(addend.at(vector.row, vector.first + V::col(g)));
            float result[N];
            EACH(i, N) {
                float n = normalised(g, i);
                result[i] = (d[g][i] * weight_at(w[g], i) - mean_g - n * mean_gn) * rstd + bypass[g][i];
                d_weight[g][i] += d[g][i] * n;
                d_bias[g][i] += d[g][i];
            }
            store(d_x.at(vector.row, vector.first + V::col(g)), result);
            store(copy.at(vector.row, vector.first + V::col(g)), result);
        }
        start += gridDim.x * V::PER_BLOCK;
        if (start >= count) break;
    }
    EACH(g, V::GROUPS) if (V::has(g)) {
        store(d_weights.at(thread_index() / THREADS, V::col(g)), d_weight[g]);
        store(d_biases.at(thread_index() / THREADS, V::col(g)), d_bias[g]);
    }
}
