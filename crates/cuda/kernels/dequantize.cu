// Decodes a part of a quantised matrix, with a thread per group. `quant::Format` describes the layout.

// A group lies within one block. The matrix has `stride` columns, and the part starts at its element `first`.
template <int N, int CODEBOOK, int BITS, bool NESTED, bool EXPONENT, int BLOCK_LEN, int SUPER_LEN, int SUPER_BYTES,
          class Out>
KERNEL(BLOCK) dequantize(const u32 *stored, i64 first, i64 stride, Out *out, i64 rows, i64 cols) {
    constexpr int PER_WORD = 32 / BITS, CODE_WORDS = SUPER_LEN / PER_WORD, BLOCKS = SUPER_LEN / BLOCK_LEN;
    auto [row, col] = Position<N>(cols);
    if (row >= rows) return;
    u64 element = first + row * stride + col;
    const u32 *super_block = stored + element / SUPER_LEN * (SUPER_BYTES / 4), *scales = super_block + CODE_WORDS;
    u32 index = element % SUPER_LEN, block = index / BLOCK_LEN;

    u32 words[(N + PER_WORD - 1) / PER_WORD];
    EACH(i, sizeof words / 4) words[i] = super_block[index / PER_WORD + i];
    u32 scale_word = scales[block / 4], byte = scale_word >> block % 4 * 8 & 255;
    float scale;
    if constexpr (NESTED) {
        float absmax = __uint_as_float(scales[BLOCKS / 4]), offset = __uint_as_float(scales[BLOCKS / 4 + 1]);
        scale = code_value(DYNAMIC, byte) * absmax + offset;
    } else if constexpr (EXPONENT) {
        scale = __uint_as_float(byte ? byte << 23 : 1 << 22);
    } else {
        scale = __uint_as_float(scale_word);
    }
    float values[N];
    EACH(i, N) {
        u32 code = words[i / PER_WORD] >> (index + i) % PER_WORD * BITS & ((1 << BITS) - 1);
        values[i] = code_value(CODEBOOK, code) * scale;
    }
    store(out + row * cols + col, values);
}
