// Kernels that prepare the operands of cuDNN's attention.

// Tells cuDNN where `sequences` sequences lie, with a thread per slot and one more. Spare slots are empty and repeat
// the last offset. Offsets count elements. The seed follows from the first token's key, so the backward pass finds the
// same one. `key_bounds` has the start and the end of each sequence's keys, and the next pair `bounds_stride` later.
KERNEL(BLOCK) describe_slots(const u32 *starts, const u32 *key_bounds, i64 bounds_stride, i64 sequences, i64 slots,
                             i64 heads, i64 kv_heads, i64 head_dim, Dropout dropout, int *q_lengths, int *kv_lengths,
                             i64 *q_offsets, i64 *kv_offsets, i64 *lse_offsets, u64 *seed, u64 *rng_offset) {
    i64 slot = thread_index();
    if (slot > slots) return;
    bool is_filled = slot < sequences;
    const u32 *bounds = key_bounds + (is_filled ? slot : sequences - 1) * bounds_stride;
    i64 start = starts[is_filled ? slot : sequences], key_start = bounds[is_filled ? 0 : 1];
    if (slot < slots) {
        q_lengths[slot] = is_filled ? starts[slot + 1] - start : 0;
        kv_lengths[slot] = bounds[1] - key_start;
    }
    q_offsets[slot] = start * heads * head_dim;
    kv_offsets[slot] = key_start * kv_heads * head_dim;
    lse_offsets[slot] = start * heads;
    if (slot == 0) {
        *seed = mask_key(dropout, start, 0) >> 1;
        *rng_offset = 0;
    }
}

// Copies the log-sum-exp between [tokens, heads] and [slots, heads, length], with a thread per element of the second.
KERNEL(BLOCK) copy_lse(const u32 *starts, i64 sequences, i64 slots, i64 heads, i64 length, float *packed, float *padded,
                       int to_padded) {
    i64 i = thread_index(), position = i % length, head = i / length % heads, slot = i / length / heads;
    if (slot >= slots) return;
    bool real = slot < sequences && position < starts[slot + 1] - starts[slot];
    i64 at = real ? (starts[slot] + position) * heads + head : 0;
    if (to_padded) padded[i] = real ? packed[at] : 0.f;
    else if (real) packed[at] = padded[i];
}
