// The optimizers' updates, with a thread per group. A warp's loads are whole lines, which suits state in host memory.

struct AdamW {
    float clip, one_minus_beta1, one_minus_beta2, decay, step_size, variance_correction, epsilon;

    // Updates the moments, and returns the new weight.
    INLINE float update(float weight, float gradient, float &m, float &v) const {
        float g = gradient * clip;
        m += (g - m) * one_minus_beta1;
        v += (g * g - v) * one_minus_beta2;
        return weight * decay - step_size * m / (sqrtf(v) * variance_correction + epsilon);
    }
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
        m[i] = old_m[i], v[i] = old_v[i];
        p[i] = scalars.update(old_p[i], gradients[i], m[i], v[i]);
    }
    store(weights + first, p);
    store(exp_avg + first, m);
    store(exp_avg_sq + first, v);
    store(copy + first, p);
}

// One lane's part of a block of an 8-bit moment, as `quant::moments` defines it: the codes in two words, a warp apart.
struct Moment {
    static constexpr int BLOCK_LEN = 256, WORDS = 2, LEN = 4 * WORDS;
    u32 *block;
    float values[LEN];

    // Returns the index in the block of this lane's value `i`.
    INLINE static int element(int i) { return (i / 4 * WARP + lane()) * 4 + i % 4; }

    INLINE Moment(u32 *stored, i64 index, int codebook) : block(stored + index * (BLOCK_LEN / 4 + 1)) {
        u32 words[WORDS];
        EACH(i, WORDS) words[i] = block[i * WARP + lane()];
        float scale = __uint_as_float(block[BLOCK_LEN / 4]);
        EACH(i, LEN) values[i] = code_value(codebook, words[i / 4] >> i % 4 * 8 & 255) * scale;
    }

    INLINE void round(const float *midpoints, float least_scale) {
        float scale = 0.f;
        EACH(i, LEN) scale = fmaxf(scale, fabsf(values[i]));
        scale = warp_reduce<Max>(scale);
        if (scale < least_scale) scale = 0.f;
        float inverse = scale == 0.f ? 0.f : 1.f / scale;
        u32 words[WORDS] = {};
        EACH(i, LEN) {
            // The value goes to the nearest of 65,536 points, and a binary search finds that one's code.
            int index = (int)((values[i] * inverse + 1.f) * 0.5f * 65535.f + 0.5f);
            float point = -1.f + 2.f * index / 65535.f;
            u32 code = 0;
            UNROLL for (int step = 128; step > 0; step /= 2) code += midpoints[code + step - 1] < point ? step : 0;
            words[i / 4] |= code << i % 4 * 8;
        }
        EACH(i, WORDS) block[i * WARP + lane()] = words[i];
        if (lane() == 0) block[BLOCK_LEN / 4] = __float_as_uint(scale);
    }
};

// A warp takes each block.
template <class Copy>
KERNEL(BLOCK) adamw_8bit(AdamW scalars, const float *gradient, float *weights, u32 *exp_avg, u32 *exp_avg_sq, Copy *copy,
                         i64 len, float least_scale) {
    __shared__ float midpoints[2][255];
    if (u32 code = threadIdx.x; code < 255) {
        midpoints[0][code] = (code_value(DYNAMIC, code) + code_value(DYNAMIC, code + 1)) / 2.f;
        midpoints[1][code] = (code_value(UNSIGNED_DYNAMIC, code) + code_value(UNSIGNED_DYNAMIC, code + 1)) / 2.f;
    }
    __syncthreads();
    i64 block = thread_index() / WARP, first = block * Moment::BLOCK_LEN;
    if (first >= len) return;
    Moment m(exp_avg, block, DYNAMIC), v(exp_avg_sq, block, UNSIGNED_DYNAMIC);
    float g[Moment::LEN] = {}, p[Moment::LEN] = {};
    EACH(i, Moment::LEN) {
        if (i64 at = first + Moment::element(i); at < len) g[i] = gradient[at], p[i] = weights[at];
        else m.values[i] = v.values[i] = 0.f;
    }
    EACH(i, Moment::LEN) {
        float updated[1] = {scalars.update(p[i], g[i], m.values[i], v.values[i])};
        if (i64 at = first + Moment::element(i); at < len) store(weights + at, updated), store(copy + at, updated);
    }
    m.round(midpoints[0], least_scale);
    v.round(midpoints[1], least_scale);
}
