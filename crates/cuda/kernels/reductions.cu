// Norms, the loss and sums. None uses atomics, so each gives the same bits every time.

// A warp per row. Later passes find the row in the cache.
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
        mean = over_warp<Sum>(mean) / width;
    }
    for (int col = lane() * GROUP; col < width; col += WARP * GROUP) {
        Group value = load(x, first + col, width - col, mean);
        EACH(i) squares += (value.at[i] - mean) * (value.at[i] - mean);
    }
    float factor = 1.f / sqrtf(over_warp<Sum>(squares) / width + epsilon);
    if (lane() < 2) stats[2 * row + lane()] = lane() ? factor : mean;
    for (int col = lane() * GROUP; col < width; col += WARP * GROUP) {
        Group value = load(x, first + col, width - col);
        Group w = load(weight, col, width - col, 1.f), b = load(bias, col, width - col);
        EACH(i) value.at[i] = (value.at[i] - mean) * factor * w.at[i] + b.at[i];
        store(out, first + col, width - col, value);
    }
}

// A warp per row. With n = (x - mean) · factor and g = d_out · weight:
// d_x = (g - mean(g) - n · mean(g · n)) · factor + addend, without mean(g) unless the norm is centred.
KERNEL norm_backward(Floats x, Floats weight, const float *stats, Floats d_out, Floats addend, Floats d_x,
                     int centred, i64 rows, int width) {
    i64 row = warp_index(), first = row * width;
    if (row >= rows) return;
    float mean = stats[2 * row], factor = stats[2 * row + 1], level = 0.f, along = 0.f;
    for (int col = lane() * GROUP; col < width; col += WARP * GROUP) {
        Group value = load(x, first + col, width - col), d = load(d_out, first + col, width - col);
        Group w = load(weight, col, width - col, 1.f);
        EACH(i) {
            level += d.at[i] * w.at[i];
            along += d.at[i] * w.at[i] * (value.at[i] - mean) * factor;
        }
    }
    level = centred ? over_warp<Sum>(level) / width : 0.f;
    along = over_warp<Sum>(along) / width;
    for (int col = lane() * GROUP; col < width; col += WARP * GROUP) {
        Group value = load(x, first + col, width - col), d = load(d_out, first + col, width - col);
        Group w = load(weight, col, width - col, 1.f), total = load(addend, first + col, width - col);
        EACH(i) total.at[i] += (d.at[i] * w.at[i] - level - (value.at[i] - mean) * factor * along) * factor;
        store(d_x, first + col, width - col, total);
    }
}

// Adds each `strip` rows of `terms` into one row of `out`; a thread per group of `out`. Given a norm's input `x`
// and its `stats`, it first multiplies each term by the normalised input.
KERNEL sum_strips(Floats terms, Floats x, const float *stats, Floats addend, Floats out, i64 rows, i64 cols,
                  int strip) {
    Place place(cols);
    i64 begin = place.row * strip, end = begin + strip < rows ? begin + strip : rows;
    if (begin >= rows) return;
    Group total = load(addend, place.col, place.available);
    for (i64 row = begin; row < end; row++) {
        Group term = load(terms, row * cols + place.col, place.available);
        Group input = load(x, row * cols + place.col, place.available, 1.f);
        float mean = stats ? stats[2 * row] : 0.f, factor = stats ? stats[2 * row + 1] : 1.f;
        EACH(i) total.at[i] += term.at[i] * ((input.at[i] - mean) * factor);
    }
    store(out, place.row * cols + place.col, place.available, total);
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
    total = over_block<Sum>(total);
    if (threadIdx.x == 0) out[blockIdx.x] = total;
}

// Sums over logits x, relative to the largest so far: Σ exp(x - top), and Σ exp(x - top) · (x - top).
struct Softmax {
    float top, total, moment;

    INLINE void raise_to(float new_top) {
        float shift = top - new_top, shrink = expf(shift);
        moment = (moment + total * shift) * shrink;
        total *= shrink;
        top = new_top;
    }
};

// A block per row. It reads the row once for the statistics, and once more to replace it by its gradient.
KERNEL cross_entropy(Floats logits, const u32 *targets, const float *weights, float *stats, int cols) {
    i64 first = (i64)blockIdx.x * cols;
    int target = targets[blockIdx.x];
    float chosen = get(logits, first + target), beaten = 0.f;
    Softmax softmax = {LOWEST, 0.f, 0.f};
    for (int col = threadIdx.x * GROUP; col < cols; col += BLOCK * GROUP) {
        Group x = load(logits, first + col, cols - col, LOWEST);
        float top = softmax.top;
        EACH(i) top = fmaxf(top, x.at[i]);
        softmax.raise_to(top);
        EACH(i) {
            float term = expf(x.at[i] - top);
            softmax.total += term;
            softmax.moment += term * (x.at[i] - top);
            if (x.at[i] > chosen || (x.at[i] == chosen && col + i < target)) beaten = 1.f;
        }
    }
    softmax.raise_to(over_block<Max>(softmax.top));
    float total = over_block<Sum>(softmax.total), moment = over_block<Sum>(softmax.moment);
    beaten = over_block<Max>(beaten);
    if (threadIdx.x == 0) {
        stats[3 * (i64)blockIdx.x] = logf(total) + (softmax.top - chosen);
        stats[3 * (i64)blockIdx.x + 1] = 1.f - beaten;
        stats[3 * (i64)blockIdx.x + 2] = logf(total) - moment / total;
    }
    if (!weights) return;
    float weight = weights[blockIdx.x], share = weight / total;
    for (int col = threadIdx.x * GROUP; col < cols; col += BLOCK * GROUP) {
        Group x = load(logits, first + col, cols - col);
        EACH(i) x.at[i] = expf(x.at[i] - softmax.top) * share - (col + i == target ? weight : 0.f);
        store(logits, first + col, cols - col, x);
    }
}
