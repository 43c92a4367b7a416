// Attention for one query in each sequence. A block takes a split of a head's keys, and a second kernel merges the splits.

// A split has this many keys, and its block as many threads.
constexpr int SPLIT = 128;

// The grid's x runs over the queries and their heads, and its y over the splits. Each sequence's `key_bounds` are a start
// and an end. The results are the softmax's output and log-sum-exp within each split: [queries · heads, splits, head_dim]
// and [queries · heads, splits].
template <int N, class T, bool CAPPED>
KERNEL(SPLIT) attend_to_split(const T *q, Rows<T> k, Rows<T> v, const u32 *key_bounds, u32 window, u32 heads, u32 kv_heads,
                              int head_dim, float scale, float cap, float *split_out, float *split_lse) {
    __shared__ float probabilities[SPLIT];
    u32 query = blockIdx.x / heads, kv_col = blockIdx.x % heads / (heads / kv_heads) * head_dim;
    u32 start = key_bounds[2 * query], end = key_bounds[2 * query + 1];
    i64 first = (i64)(end - start < window ? start : end - window) + blockIdx.y * SPLIT;
    // A sequence that is shorter than the longest has splits with no key.
    int keys = end - first < SPLIT ? end - first : SPLIT;
    bool has_key = (int)threadIdx.x < keys;

    float score = LOWEST;
    if (has_key) {
        float sums[N] = {}, dot = 0.f;
        _Pragma("unroll 4") for (int col = 0; col < head_dim; col += N) {
            auto of_query = load<N>(q + (i64)blockIdx.x * head_dim + col);
            auto of_key = load<N>(k.at(first + threadIdx.x, kv_col + col));
            EACH(i, N) sums[i] += of_query[i] * of_key[i];
        }
        EACH(i, N) dot += sums[i];
        score = soft_capped<CAPPED>(scale * dot, cap).value;
    }
    float largest = block_reduce<Max>(score);
    float weight = has_key ? exp_for<T>(score - largest) : 0.f;
    float total = block_reduce<Sum>(weight);
    probabilities[threadIdx.x] = has_key ? weight / total : 0.f;
    __syncthreads();

    i64 split = (i64)blockIdx.x * gridDim.y + blockIdx.y;
    if (threadIdx.x == 0) split_lse[split] = has_key ? largest + logf(total) : LOWEST;
    for (int col = threadIdx.x; col < head_dim; col += SPLIT) {
        float sum = 0.f;
        _Pragma("unroll 16") for (int key = 0; key < keys; key++) {
            sum += probabilities[key] * load<1>(v.at(first + key, kv_col + col))[0];
        }
        split_out[split * head_dim + col] = sum;
    }
}

// out = Σ exp(split_lse - lse) · split_out, with a thread for each element. A row is one head of one query.
template <class T>
KERNEL(BLOCK) merge_splits(const float *split_out, const float *split_lse, i64 rows, int splits, i64 head_dim, T *out,
                           float *lse) {
    auto [row, col] = Position<1>(head_dim);
    if (row >= rows) return;
    float largest = LOWEST, total = 0.f, sum = 0.f;
    _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
        largest = fmaxf(largest, split_lse[row * splits + split]);
    }
    _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
        float weight = exp_for<T>(split_lse[row * splits + split] - largest);
        total += weight;
        sum += weight * split_out[(row * splits + split) * head_dim + col];
    }
    store(out + row * head_dim + col, {sum / total});
    if (col == 0) lse[row] = largest + logf(total);
}
