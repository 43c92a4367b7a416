// Norms, the loss and sums. None uses atomics, so each gives the same bits every time.

// A warp takes each row. Later passes find the row in the cache.
KERNEL norm_forward(Floats x, Floats weight, Floats bias, Floats out, float *stats, int centred, float epsilon,
                    i64 rows, int width) {
    i64 row = warp_index(), first = row * width;
    if (row >= rows) return;
    float mean = 0.f, squares = 0.f;
    if (centred) {
        for (int col = lane() * GROUP; col < width; col += WARP * GROUP) {
            Group value = load(x, first + col, width - col);
            EACH(i) mean += value.at[i];
        }
        mean = warp_reduce<Sum>(mean) / width;
    }
    for (int col = lane() * GROUP; col < width; col += WARP * GROUP) {
        Group value = load(x, first + col, width - col, mean);
        EACH(i) squares += (value.at[i] - mean) * (value.at[i] - mean);
    }
    float factor = 1.f / sqrtf(warp_reduce<Sum>(squares) / width + epsilon);
    if (lane() < 2) stats[2 * row + lane()] = lane() ? factor : mean;
    for (int col = lane() * GROUP; col < width; col += WARP * GROUP) {
        Group value = load(x, first + col, width - col);
        Group w = load(weight, col, width - col, 1.f), b = load(bias, col, width - col);
        EACH(i) value.at[i] = (value.at[i] - mean) * factor * w.at[i] + b.at[i];
        store(out, first + col, width - col, value);
    }
}

// A warp takes each row. With n = (x - mean) · factor and g = d_out · weight:
// d_x = (g - mean(g) - n · mean(g · n)) · factor + addend, without mean(g) unless the norm is centred.
KERNEL norm_backward(Floats x, Floats weight, const float *stats, Floats d_out, Floats addend, Floats d_x,
                     int centred, i64 rows, int width) {
    i64 row = warp_index(), first = row * width;
    if (row >= rows) return;
    float mean = stats[2 * row], factor = stats[2 * row + 1], mean_g = 0.f, mean_gn = 0.f;
    for (int col = lane() * GROUP; col < width; col += WARP * GROUP) {
        Group value = load(x, first + col, width - col), d = load(d_out, first + col, width - col);
        Group w = load(weight, col, width - col, 1.f);
        EACH(i) {
            mean_g += d.at[i] * w.at[i];
            mean_gn += d.at[i] * w.at[i] * (value.at[i] - mean) * factor;
        }
    }
    mean_g = centred ? warp_reduce<Sum>(mean_g) / width : 0.f;
    mean_gn = warp_reduce<Sum>(mean_gn) / width;
    for (int col = lane() * GROUP; col < width; col += WARP * GROUP) {
        Group value = load(x, first + col, width - col), d = load(d_out, first + col, width - col);
        Group w = load(weight, col, width - col, 1.f), total = load(addend, first + col, width - col);
        EACH(i) total.at[i] += (d.at[i] * w.at[i] - mean_g - (value.at[i] - mean) * factor * mean_gn) * factor;
        store(d_x, first + col, width - col, total);
    }
}

// Adds each `strip` rows of `terms` into one row of `out`, with a thread per group of `out`. Given a norm's input `x`
// and its `stats`, it first multiplies each term by the normalised input.
KERNEL sum_strips(Floats terms, Floats x, const float *stats, Floats addend, Floats out, i64 rows, i64 cols,
                  int strip) {
    GroupPosition position(cols);
    i64 begin = position.row * strip, end = begin + strip < rows ? begin + strip : rows;
    if (begin >= rows) return;
    Group total = load(addend, position.col, position.available);
    for (i64 row = begin; row < end; row++) {
        Group term = load(terms, row * cols + position.col, position.available);
        Group input = load(x, row * cols + position.col, position.available, 1.f);
        float mean = stats ? stats[2 * row] : 0.f, factor = stats ? stats[2 * row + 1] : 1.f;
        EACH(i) total.at[i] += term.at[i] * ((input.at[i] - mean) * factor);
    }
    store(out, position.row * cols + position.col, position.available, total);
}

// Each block sums its share of `x`, or of the squares, into its element of `out`.
KERNEL sum_blocks(Floats x, int squared, float *out, i64 len) {
    Group totals = {};
    for (i64 first = thread_index() * GROUP; first < len; first += (i64)gridDim.x * BLOCK * GROUP) {
        Group value = load(x, first, len - first);
        EACH(i) totals.at[i] += squared ? value.at[i] * value.at[i] : value.at[i];
    }
    float total = 0.f;
    EACH(i) total += totals.at[i];
    total = block_reduce<Sum>(total);
    if (threadIdx.x == 0) out[blockIdx.x] = total;
}

// An online softmax. With m the largest logit so far, it holds Σ exp(x - m) and Σ exp(x - m) · (x - m).
struct Softmax {
    float running_max, total, moment;

    INLINE void update_max(float new_max) {
        float shift = running_max - new_max, rescale = expf(shift);
        moment = (moment + total * shift) * rescale;
        total *= rescale;
        running_max = new_max;
    }
};

// A block takes each row. It reads the row once for the statistics, and once more to replace it by its gradient.
KERNEL cross_entropy(Floats logits, const u32 *targets, const float *weights, float *stats, int cols) {
    i64 first = (i64)blockIdx.x * cols;
    int target = targets[blockIdx.x];
    float chosen = get(logits, first + target), beaten = 0.f;
    Softmax softmax = {LOWEST, 0.f, 0.f};
    for (int col = threadIdx.x * GROUP; col < cols; col += BLOCK * GROUP) {
        Group x = load(logits, first + col, cols - col, LOWEST);
        float running_max = softmax.running_max;
        EACH(i) running_max = fmaxf(running_max, x.at[i]);
        softmax.update_max(running_max);
        EACH(i) {
            float term = expf(x.at[i] - running_max);
            softmax.total += term;
            softmax.moment += term * (x.at[i] - running_max);
            if (x.at[i] > chosen || (x.at[i] == chosen && col + i < target)) beaten = 1.f;
        }
    }
    softmax.update_max(block_reduce<Max>(softmax.running_max));
    float total = block_reduce<Sum>(softmax.total), moment = block_reduce<Sum>(softmax.moment);
    beaten = block_reduce<Max>(beaten);
    if (threadIdx.x == 0) {
        stats[3 * (i64)blockIdx.x] = logf(total) + (softmax.running_max - chosen);
        stats[3 * (i64)blockIdx.x + 1] = 1.f - beaten;
        stats[3 * (i64)blockIdx.x + 2] = logf(total) - moment / total;
    }
    if (!weights) return;
    float weight = weights[blockIdx.x], share = weight / total;
    for (int col = threadIdx.x * GROUP; col < cols; col += BLOCK * GROUP) {
        Group x = load(logits, first + col, cols - col);
        EACH(i) x.at[i] = expf(x.at[i] - softmax.running_max) * share - (col + i == target ? weight : 0.f);
        store(logits, first + col, cols - col, x);
    }
}
