// Kernels that prepare the operands of cuDNN's attention.

// Tells cuDNN where `sequences` sequences lie, with a thread per slot and one more. Spare slots are empty and repeat
// the last offset. Offsets count elements. The seed follows from the first token's key, so the backward pass finds the
// same one.
KERNEL(BLOCK) describe_slots(const u32 *starts, i64 sequences, i64 slots, i64 heads, i64 kv_heads, i64 head_dim,
                             Dropout dropout, int *lengths, i64 *q_offsets, i64 *kv_offsets, i64 *lse_offsets,
                             u64 *seed, u64 *rng_offset) {
    i64 slot = thread_index();
    if (slot > slots) return;
    i64 start = starts[slot < sequences ? slot : sequences];
    if (slot < slots) lengths[slot] = slot < sequences ? starts[slot + 1] - start : 0;
    q_offsets[slot] = start * heads * head_dim;
    kv_offsets[slot] = start * kv_heads * head_dim;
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
