// Kernels whose threads do not communicate. Each has a thread per group unless it says otherwise.

KERNEL dropout_add(Floats x, Dropout dropout, Floats addend, Floats out, i64 rows, i64 cols) {
    GroupPosition position(cols);
    if (position.row >= rows) return;
    i64 first = position.row * cols + position.col;
    Group value = load(x, first, position.available), other = load(addend, first, position.available);
    u64 key = mask_key(dropout, position.row, 0);
    EACH(i) value.at[i] = value.at[i] * mask_factor(dropout, key, position.col + i) + other.at[i];
    store(out, first, position.available, value);
}

KERNEL gather_rows(Floats table, const u32 *indices, Floats addend, Floats out, i64 rows, i64 cols) {
    GroupPosition position(cols);
    if (position.row >= rows) return;
    i64 first = position.row * cols + position.col;
    Group value = load(table, indices[position.row] * cols + position.col, position.available);
    Group other = load(addend, first, position.available);
    EACH(i) value.at[i] += other.at[i];
    store(out, first, position.available, value);
}

KERNEL scatter_add_rows(Floats x, const u32 *table_rows, const u32 *starts, const u32 *members, Floats table,
                    i64 row_groups, i64 cols) {
    GroupPosition position(cols);
    if (position.row >= row_groups) return;
    i64 first = table_rows[position.row] * cols + position.col;
    Group total = load(table, first, position.available);
    for (u32 member = starts[position.row], end = starts[position.row + 1]; member < end; member++) {
        Group term = load(x, members[member] * cols + position.col, position.available);
        EACH(i) total.at[i] += term.at[i];
    }
    store(table, first, position.available, total);
}

enum Activation { RELU, GELU, GELU_TANH, SILU };

// Every activation is x · gate(x).
struct Gate {
    float value, slope;
};

INLINE Gate sigmoid(float z, float z_slope) {
    float value = __fdividef(1.f, 1.f + expf(fminf(-z, 80.f)));
    return {value, value * (1.f - value) * z_slope};
}

INLINE Gate gate(int activation, float x) {
    // (1 + tanh z) / 2 = σ(2z), and this is 2 √(2/π).
    constexpr float C = 1.5957691216f;
    if (activation == SILU) return sigmoid(x, 1.f);
    if (activation == GELU_TANH) return sigmoid(C * x * (1.f + 0.044715f * x * x), C * (1.f + 0.134145f * x * x));
    if (activation == GELU) return {0.5f + 0.5f * erff(0.7071067812f * x), 0.3989422804f * expf(-0.5f * x * x)};
    return {x > 0.f ? 1.f : 0.f, 0.f};
}

KERNEL activate(int activation, Floats x, Floats up, Floats out, i64 len) {
    i64 first = thread_index() * GROUP, available = len - first;
    if (available <= 0) return;
    Group value = load(x, first, available), factor = load(up, first, available, 1.f);
    EACH(i) value.at[i] *= gate(activation, value.at[i]).value * factor.at[i];
    store(out, first, available, value);
}

KERNEL activate_backward(int activation, Floats x, Floats up, Floats d_out, i64 len) {
    i64 first = thread_index() * GROUP, available = len - first;
    if (available <= 0) return;
    Group input = load(x, first, available), factor = load(up, first, available, 1.f);
    Group d = load(d_out, first, available), d_x, d_up, out;
    EACH(i) {
        Gate g = gate(activation, input.at[i]);
        float value = input.at[i] * g.value;
        d_x.at[i] = d.at[i] * factor.at[i] * (g.value + input.at[i] * g.slope);
        d_up.at[i] = d.at[i] * value;
        out.at[i] = value * factor.at[i];
    }
    store(x, first, available, d_x);
    if (up.data) store(up, first, available, d_up);
    store(d_out, first, available, out);
}

// A row here is the first half of one head of one token.
KERNEL rope(Floats x, Floats table, const u32 *positions, float direction, i64 rows, u32 heads, i64 half) {
    GroupPosition position(half);
    if (position.row >= rows) return;
    i64 first = position.row * 2 * half + position.col;
    i64 angle = positions[(u64)position.row / heads] * 2 * half + position.col;
    Group a = load(x, first, position.available), b = load(x, first + half, position.available);
    Group cosine = load(table, angle, position.available), sine = load(table, angle + half, position.available);
    EACH(i) {
        float rotated = a.at[i] * cosine.at[i] - b.at[i] * direction * sine.at[i];
        b.at[i] = b.at[i] * cosine.at[i] + a.at[i] * direction * sine.at[i];
        a.at[i] = rotated;
    }
    store(x, first, position.available, a);
    store(x, first + half, position.available, b);
}

// Each thread takes one element. Its four loads are in flight together, and each of a warp's loads fills one 128-byte
// transfer, which also suits state in host memory.
KERNEL adamw(const float *gradient, float *weights, float *exp_avg, float *exp_avg_sq, bf16 *bf16_copy, i64 len,
             float clip, float one_minus_beta1, float one_minus_beta2, float decay, float step_size,
             float variance_correction, float epsilon) {
    i64 i = thread_index();
    if (i >= len) return;
    float g = gradient[i] * clip, p = weights[i], m = exp_avg[i], v = exp_avg_sq[i];
    m += (g - m) * one_minus_beta1;
    v += (g * g - v) * one_minus_beta2;
    p = p * decay - step_size * m / (sqrtf(v) * variance_correction + epsilon);
    weights[i] = p;
    exp_avg[i] = m;
    exp_avg_sq[i] = v;
    if (bf16_copy) bf16_copy[i] = (bf16)round_to_bf16(p);
}

struct Matrix {
    Floats values;
    i64 row_step, col_step;

    INLINE i64 at(i64 row, i64 col) const { return row * row_step + col * col_step; }
};

// This runs the GEMMs that cuBLASLt refuses, with a thread per element of the output.
KERNEL naive_matmul(Matrix a, Matrix b, float scale, Floats bias, Matrix addend, Matrix out, i64 m, i64 n, i64 k) {
    i64 row = thread_index() / n, col = thread_index() % n;
    if (row >= m) return;
    float total = 0.f;
    for (i64 i = 0; i < k; i++) total += get(a.values, a.at(row, i)) * get(b.values, b.at(i, col));
    total *= scale;
    if (bias.data) total += get(bias, col);
    if (addend.values.data) total += get(addend.values, addend.at(row, col));
    set(out.values, out.at(row, col), total);
}
