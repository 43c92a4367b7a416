// The fallback attention, for fp32 and for shapes that cuDNN refuses, and the kernels that prepare cuDNN's operands.
//
// A warp serves one head of one token, and takes the tokens that it is paired with 32 at a time. Each lane scores one
// pair, and then the lanes split the head's elements among them to add up the weighted rows. No score is stored.

// These kernels need more registers than the others.
#undef RESIDENT_BLOCKS
#define RESIDENT_BLOCKS 2

// Heads are at most WARP · GROUP wide.
struct Attention {
    const u32 *starts;
    i64 sequences, tokens, heads, kv_heads, head_dim, window;
    float scale;
};

struct Span {
    i64 begin, end;
};

INLINE Span sequence_of(Attention attention, i64 token) {
    i64 low = 0, high = attention.sequences;
    while (high - low > 1) {
        i64 middle = (low + high) / 2;
        if (attention.starts[middle] <= token) low = middle;
        else high = middle;
    }
    return {attention.starts[low], attention.starts[high]};
}

// Returns the dot product of two heads, each indexed by token · heads + head.
INLINE float dot(Floats a, i64 a_head, Floats b, i64 b_head, int head_dim) {
    float total = 0.f;
    for (int col = 0; col < head_dim; col += GROUP) {
        Group x = load(a, a_head * head_dim + col, head_dim - col);
        Group y = load(b, b_head * head_dim + col, head_dim - col);
        EACH(i) total += x.at[i] * y.at[i];
    }
    return total;
}

// total += Σ_j (lane j's weight) · (head first + j · step of x), for j below `count` and WARP.
// Element i of a lane's `total` is column lane + i · WARP.
INLINE void add_weighted(Group &total, float weight, Floats x, i64 first, i64 step, i64 count, int head_dim) {
    __shared__ float weights[BLOCK];
    weights[threadIdx.x] = weight;
    __syncwarp();
    for (int j = 0; j < WARP && j < count; j++) {
        float w = weights[threadIdx.x - lane() + j];
        i64 at = (first + j * step) * head_dim + lane();
        EACH(i) if (lane() + i * WARP < head_dim) total.at[i] += w * get(x, at + i * WARP);
    }
    __syncwarp();
}

INLINE void store_head(Floats out, i64 head, int head_dim, const Group &total, float factor) {
    EACH(i) if (lane() + i * WARP < head_dim) set(out, head * head_dim + lane() + i * WARP, total.at[i] * factor);
}

// The warp's query, and the keys that it sees: from `first_key` to its own token.
struct Query {
    i64 index, token, kv_head, sequence_start, first_key;
    u64 mask;

    INLINE Query(Attention attention, Dropout dropout) {
        index = warp_index();
        token = index / attention.heads;
        int head = index % attention.heads;
        kv_head = head / (int)(attention.heads / attention.kv_heads);
        sequence_start = sequence_of(attention, token).begin;
        first_key = token - sequence_start < attention.window ? sequence_start : token + 1 - attention.window;
        mask = mask_key(dropout, token, head);
    }
};

KERNEL attention_forward(Attention a, Dropout dropout, Floats q, Floats k, Floats v, Floats out, float *lse) {
    if (warp_index() >= a.tokens * a.heads) return;
    Query query(a, dropout);
    Group mixed = {};
    float running_max = LOWEST, total = 0.f;
    for (i64 tile = query.first_key; tile <= query.token; tile += WARP) {
        i64 key = tile + lane(), first = tile * a.kv_heads + query.kv_head;
        float score = LOWEST;
        if (key <= query.token) score = a.scale * dot(q, query.index, k, first + lane() * a.kv_heads, a.head_dim);
        float new_max = fmaxf(running_max, warp_reduce<Max>(score)), rescale = expf(running_max - new_max);
        float weight = expf(score - new_max);
        running_max = new_max;
        total = total * rescale + weight;
        EACH(i) mixed.at[i] *= rescale;
        weight *= mask_factor(dropout, query.mask, key - query.sequence_start);
        add_weighted(mixed, weight, v, first, a.kv_heads, query.token + 1 - tile, a.head_dim);
    }
    total = warp_reduce<Sum>(total);
    store_head(out, query.index, a.head_dim, mixed, 1.f / total);
    if (lane() == 0) lse[query.index] = running_max + logf(total);
}

// With p = exp(score - lse) and the dropout mask m, d_score = p · (m · (d_out · v) - delta). This kernel leaves
// delta = d_out · out for the next.
KERNEL attention_backward_queries(Attention a, Dropout dropout, Floats q, Floats k, Floats v, Floats out,
                                  const float *lse, Floats d_out, float *deltas, Floats d_q) {
    if (warp_index() >= a.tokens * a.heads) return;
    Query query(a, dropout);
    float delta = dot(d_out, query.index, out, query.index, a.head_dim), query_lse = lse[query.index];
    if (lane() == 0) deltas[query.index] = delta;
    Group total = {};
    for (i64 tile = query.first_key; tile <= query.token; tile += WARP) {
        i64 key = tile + lane(), first = tile * a.kv_heads + query.kv_head, own = first + lane() * a.kv_heads;
        float d_score = 0.f;
        if (key <= query.token) {
            float p = expf(a.scale * dot(q, query.index, k, own, a.head_dim) - query_lse);
            float kept = mask_factor(dropout, query.mask, key - query.sequence_start);
            d_score = p * (kept * dot(d_out, query.index, v, own, a.head_dim) - delta);
        }
        add_weighted(total, d_score, k, first, a.kv_heads, query.token + 1 - tile, a.head_dim);
    }
    store_head(d_q, query.index, a.head_dim, total, a.scale);
}

// A warp takes one KV head of one key, and pairs it with the queries of all the heads that share it.
KERNEL attention_backward_keys(Attention a, Dropout dropout, Floats q, Floats k, Floats v, const float *lse,
                               Floats d_out, const float *deltas, Floats d_k, Floats d_v) {
    i64 index = warp_index(), key = index / a.kv_heads;
    if (key >= a.tokens) return;
    Span sequence = sequence_of(a, key);
    i64 end = sequence.end - key < a.window ? sequence.end : key + a.window;
    int group_size = a.heads / a.kv_heads, first_head = index % a.kv_heads * group_size;
    Group key_total = {}, value_total = {};
    for (int head = first_head; head < first_head + group_size; head++) {
        for (i64 tile = key; tile < end; tile += WARP) {
            i64 token = tile + lane(), first = tile * a.heads + head, own = first + lane() * a.heads;
            float weight = 0.f, d_score = 0.f;
            if (token < end) {
                float p = expf(a.scale * dot(q, own, k, index, a.head_dim) - lse[own]);
                float kept = mask_factor(dropout, mask_key(dropout, token, head), key - sequence.begin);
                weight = p * kept;
                d_score = p * (kept * dot(d_out, own, v, index, a.head_dim) - deltas[own]);
            }
            add_weighted(key_total, d_score, q, first, a.heads, end - tile, a.head_dim);
            add_weighted(value_total, weight, d_out, first, a.heads, end - tile, a.head_dim);
        }
    }
    store_head(d_k, index, a.head_dim, key_total, a.scale);
    store_head(d_v, index, a.head_dim, value_total, 1.f);
}

// Tells cuDNN where `sequences` sequences lie, with a thread per slot and one more. Spare slots are empty and repeat
// the last offset. Offsets count elements. The seed follows from the first token's key, so the backward pass finds the
// same one.
KERNEL describe_slots(const u32 *starts, i64 sequences, i64 slots, i64 heads, i64 kv_heads, i64 head_dim,
                      Dropout dropout, int *lengths, i64 *q_offsets, i64 *kv_offsets, i64 *lse_offsets, u64 *seed,
                      u64 *rng_offset) {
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
KERNEL copy_lse(const u32 *starts, i64 sequences, i64 slots, i64 heads, i64 length, float *packed, float *padded,
                  int to_padded) {
    i64 i = thread_index(), position = i % length, head = i / length % heads, slot = i / length / heads;
    if (slot >= slots) return;
    bool real = slot < sequences && position < starts[slot + 1] - starts[slot];
    i64 at = real ? (starts[slot] + position) * heads + head : 0;
    if (to_padded) padded[i] = real ? packed[at] : 0.f;
    else if (real) packed[at] = padded[i];
}
