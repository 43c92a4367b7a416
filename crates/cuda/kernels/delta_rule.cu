// The gated delta rule in chunks. The operation's definition has the formulas and names their matrices.
//
// `delta_prepare` and `delta_gradients` take all chunks at once. Only the two scans go from chunk to chunk, each block
// with some columns of one head's state in its registers. KEY is the key's size, rounded up to whole squares.

// In fp32 a chunk is shorter, so that its tiles fit into the shared memory of any GPU.
template <class T> constexpr int CHUNK = IS_BF16<T> ? 64 : 32;
// A block of a scan takes this many columns of the values.
constexpr int COLUMNS = 32;

struct Heads {
    u32 value_heads, group, key_dim, value_dim;
};

constexpr u32 NO_SLOT = ~0u;

// The backward pass has the states at the chunk's two ends, or their gradients, in the slots `before` and `after`.
struct Chunk {
    u32 start, len, before, after;
};

// Where a sequence's carried states lie.
struct Slots {
    u32 initial, last;
};

// Returns one head's columns of a matrix, from a row on and from a column of that head on.
template <class T> INLINE Rows<T> head_of(Rows<T> x, i64 row, u32 head, u32 dim, u32 col = 0) {
    return {x.at(row, (i64)head * dim + col), x.stride};
}

template <class T> INLINE Rows<T> state_in(Rows<T> states, Heads heads, u32 slot, u32 head, u32 col = 0) {
    return {states.at(((i64)slot * heads.value_heads + head) * heads.key_dim, col), states.stride};
}

// Returns a head's state before the chunk that starts at `token`, which is not a sequence's first. Such chunks lie at
// least a chunk apart.
template <class T> INLINE Rows<T> state_before(Rows<T> states, Heads heads, u32 token, u32 head, u32 col) {
    return state_in(states, heads, token / CHUNK<T>, head, col);
}

// A token's factors: exp(γ), w and β. They are zero past the chunk's end.
struct __align__(16) Factors {
    float from_start, to_end, beta, unused;
};

// γ with the rounding error of its sum, since a difference of two long sums would otherwise lose its low bits.
template <int C> struct Decays {
    float logs[C], sums[C], errors[C];

    INLINE void compute(const float *log_decay, Chunk chunk, Heads heads, u32 head) {
        int token = threadIdx.x;
        i64 gate = (i64)(chunk.start + token) * heads.value_heads + head;
        if (token < C) logs[token] = token < chunk.len ? log_decay[gate] : 0.f;
        __syncthreads();
        if (token < C) {
            float sum = 0.f, error = 0.f;
            for (int earlier = 0; earlier <= token; earlier++) {
                float next = sum + logs[earlier], added = next - sum;
                error += (sum - (next - added)) + (logs[earlier] - added);
                sum = next;
            }
            sums[token] = sum;
            errors[token] = error;
        }
        __syncthreads();
    }

    // Returns D[row, col].
    template <class T> INLINE float between(int row, int col) const {
        return row < col ? 0.f : exp_for<T>((sums[row] - sums[col]) + (errors[row] - errors[col]));
    }
};

template <int C>
INLINE void fetch_factors(Factors (&to)[C], const Factors *from, u32 start, u32 len, Heads heads, u32 head) {
    int token = threadIdx.x;
    if (token < len) start_copy(to + token, from + (i64)(start + token) * heads.value_heads + head);
    else if (token < C) to[token] = {};
}

// Writes each chunk's T and P, a row for each token, and its factors. A block takes one chunk of one key head.
template <int N, class T, int KEY>
KERNEL(BLOCK, 1) delta_prepare(
    const Chunk *chunks, Heads heads, float scale, Rows<T> q, Rows<T> k, const float *log_decay,
    const float *log_beta, Factors *factors, Rows<T> inverses, Rows<T> scores) {
    constexpr int C = CHUNK<T>;
    struct Shared {
        Tile<T, C, KEY> keys, queries;
        Tile<T, C, C> inverse, scores;
        Tile<float, C, C> system;
    } &shared = *dynamic_shared<Shared>();
    __shared__ Decays<C> decays;
    Chunk chunk = chunks[blockIdx.x];
    shared.keys.template fetch<N>(head_of(k, chunk.start, blockIdx.y, heads.key_dim), chunk.len, heads.key_dim);
    shared.queries.template fetch<N>(head_of(q, chunk.start, blockIdx.y, heads.key_dim), chunk.len, heads.key_dim);
    finish_fetches();
    Sums<C, C> key_products, query_products;
    key_products.template add<A_BT>(shared.keys, shared.keys);
    key_products.store(shared.system);
    query_products.template add<A_BT>(shared.queries, shared.keys);

    __shared__ float betas[C];
    for (u32 head = blockIdx.y * heads.group; head < (blockIdx.y + 1) * heads.group; head++) {
        int token = threadIdx.x;
        i64 gate = (i64)(chunk.start + token) * heads.value_heads + head;
        if (token < C) betas[token] = token < chunk.len ? expf(log_beta[gate]) : 0.f;
        decays.compute(log_decay, chunk, heads, head);
        if (token < chunk.len) {
            float from_start = expf(decays.sums[token] + decays.errors[token]);
            factors[gate] = {from_start, decays.template between<float>(C - 1, token), betas[token], 0.f};
        }
        query_products.store(shared.scores, [&](int row, int col, float product) {
            return scale * product * decays.template between<T>(row, col);
        });
        // Each of the first threads solves for one column of the inverse, by forward substitution.
        if (token < C) {
            float column[C];
            EACH(row, C) {
                float sum = 0.f;
                EACH(earlier, row) sum += shared.system.data[row][earlier] * column[earlier];
                column[row] = row == token ? 1.f : -betas[row] * sum;
                shared.inverse.template set<1>(row, token, {column[row] * decays.template between<T>(row, token)});
            }
        }
        __syncthreads();
        shared.inverse.template write<16 / sizeof(T)>(head_of(inverses, chunk.start, head, C), chunk.len, C);
        shared.scores.template write<16 / sizeof(T)>(head_of(scores, chunk.start, head, C), chunk.len, C);
    }
}

// What a block of either scan works on. Its x runs over the sequences or the groups of siblings, their value heads, and
// each head's columns.
template <int N, class T, int KEY> struct Scan {
    static constexpr int C = CHUNK<T>;
    struct Shared {
        Tile<T, C, KEY> keys, queries;
        Tile<T, C, C> inverse, scores;
        Tile<T, KEY, COLUMNS> state;
        Tile<T, C, COLUMNS> values[5];
        Factors factors[C];
    } &shared = *dynamic_shared<Shared>();
    Heads heads;
    u32 index, head, col, begin, end;
    int cols;

    INLINE Scan(Heads heads) : heads(heads) {
        u32 parts = (heads.value_dim + COLUMNS - 1) / COLUMNS;
        index = blockIdx.x / parts / heads.value_heads;
        head = blockIdx.x / parts % heads.value_heads;
        col = blockIdx.x % parts * COLUMNS;
        cols = heads.value_dim - col;
    }

    // Moves to a sequence, and returns its slots. `slots` is null if no state is carried.
    INLINE Slots select(u32 sequence, const u32 *starts, const Slots *slots) {
        begin = starts[sequence];
        end = starts[sequence + 1];
        return slots ? slots[sequence] : Slots{NO_SLOT, NO_SLOT};
    }

    // Calls `visit(stored, value)` with each of this thread's elements of `state`, if there is a slot.
    template <class Visit> INLINE void with_slot(Rows<float> carried, u32 slot, Sums<KEY, COLUMNS> &state, Visit visit) {
        if (slot == NO_SLOT) return;
        Rows<float> stored = state_in(carried, heads, slot, head, col);
        state.each([&](int row, int column, float &value) {
            if (row < heads.key_dim && column < cols) visit(*stored.at(row, column), value);
        });
    }

    INLINE u32 len(u32 start) const { return end - start < C ? end - start : C; }
    INLINE Rows<T> values_of(Rows<T> x, u32 start) const { return head_of(x, start, head, heads.value_dim, col); }

    // The first of `values` gets `by_value`.
    template <bool WITH_QUERIES>
    INLINE void fetch(u32 start, Rows<T> q, Rows<T> k, Rows<T> by_value, const Factors *factors, Rows<T> inverses,
                      Rows<T> scores) {
        u32 key_head = head / heads.group;
        shared.keys.template fetch<N>(head_of(k, start, key_head, heads.key_dim), len(start), heads.key_dim);
        shared.inverse.template fetch<16 / sizeof(T)>(head_of(inverses, start, head, C), len(start), C);
        if constexpr (WITH_QUERIES) {
            shared.queries.template fetch<N>(head_of(q, start, key_head, heads.key_dim), len(start), heads.key_dim);
            shared.scores.template fetch<16 / sizeof(T)>(head_of(scores, start, head, C), len(start), C);
        }
        shared.values[0].template fetch<N>(values_of(by_value, start), len(start), cols);
        fetch_factors(shared.factors, factors, start, len(start), heads, head);
    }
};

// Writes O to `out`. For the backward pass it instead writes U there, and the states between chunks to `states`.
template <int N, class T, int KEY, bool FOR_BACKWARD>
KERNEL(BLOCK, 2) delta_scan(
    const u32 *starts, const Slots *all_slots, Heads heads, float scale, Rows<T> q, Rows<T> k, Rows<T> v,
    const Factors *factors, Rows<T> inverses, Rows<T> scores, Rows<T> out, Rows<T> states, Rows<float> carried) {
    constexpr int C = CHUNK<T>;
    Scan<N, T, KEY> scan(heads);
    Slots slots = scan.select(scan.index, starts, all_slots);
    // The loop has no register to spare for this, and its barriers publish it.
    __shared__ u32 last_slot;
    if (threadIdx.x == 0) last_slot = slots.last;
    auto &shared = scan.shared;
    auto &values = shared.values[0], &u = shared.values[1], &decayed_u = shared.values[2], &result = shared.values[3];
    Sums<KEY, COLUMNS> state;
    scan.with_slot(carried, slots.initial, state, [](float &stored, float &value) { value = stored; });

    for (u32 start = scan.begin; start < scan.end; start += C) {
        scan.template fetch<!FOR_BACKWARD>(start, q, k, v, factors, inverses, scores);
        state.store(shared.state);
        finish_fetches();
        if (FOR_BACKWARD && start > scan.begin) {
            Rows<T> to = state_before(states, heads, start, scan.head, scan.col);
            shared.state.template write<N>(to, heads.key_dim, scan.cols);
        }
        Sums<C, COLUMNS> key_reads, writes, output;
        key_reads.template add<A_B>(shared.keys, shared.state);
        key_reads.store(values, [&](int row, int col, float read) {
            return shared.factors[row].beta * (values(row, col) - shared.factors[row].from_start * read);
        });
        __syncthreads();
        writes.template add<A_B>(shared.inverse, values);
        writes.store(u);
        writes.store(decayed_u, [&](int row, int, float write) { return shared.factors[row].to_end * write; });
        __syncthreads();
        if constexpr (!FOR_BACKWARD) {
            output.template add<A_B>(shared.queries, shared.state);
            output.each([&](int row, int, float &read) { read *= scale * shared.factors[row].from_start; });
            output.template add<A_B>(shared.scores, u);
            output.store(result);
        }
        float decay = shared.factors[scan.len(start) - 1].from_start;
        state.each([&](int, int, float &value) { value *= decay; });
        state.template add<AT_B>(shared.keys, decayed_u);
        __syncthreads();
        (FOR_BACKWARD ? u : result).template write<N>(scan.values_of(out, start), scan.len(start), scan.cols);
    }
    scan.with_slot(carried, last_slot, state, [](float &stored, float &value) { stored = value; });
}

// Writes one sequence's dR and dV, and the gradients of the states between its chunks. `d_state` comes in as the
// gradient of the final state, and leaves as that of the initial one.
template <int N, class T, int KEY>
INLINE void scan_backward(
    Scan<N, T, KEY> &scan, Sums<KEY, COLUMNS> &d_state, float scale, Rows<T> q, Rows<T> k, Rows<T> d_out,
    const Factors *factors, Rows<T> inverses, Rows<T> scores, Rows<T> d_r, Rows<T> d_v, Rows<T> d_states) {
    constexpr int C = CHUNK<T>;
    Heads heads = scan.heads;
    auto &shared = scan.shared;
    // The first tile holds dO, and then dR.
    auto &first = shared.values[0], &d_u = shared.values[1], &x = shared.values[2], &y = shared.values[3];
    auto &d_values = shared.values[4];
    for (int index = (scan.end - scan.begin - 1) / C; index >= 0; index--) {
        u32 start = scan.begin + index * C;
        scan.template fetch<true>(start, q, k, d_out, factors, inverses, scores);
        d_state.store(shared.state);
        finish_fetches();
        if (start + C < scan.end) {
            Rows<T> to = state_before(d_states, heads, start + C, scan.head, scan.col);
            shared.state.template write<N>(to, heads.key_dim, scan.cols);
        }
        Sums<C, COLUMNS> d_writes, solved;
        d_writes.template add<A_B>(shared.keys, shared.state);
        d_writes.each([&](int row, int, float &value) { value *= shared.factors[row].to_end; });
        d_writes.template add<AT_B>(shared.scores, first);
        d_writes.store(d_u);
        d_writes.store(y, [&](int row, int col, float) {
            return scale * shared.factors[row].from_start * first(row, col);
        });
        __syncthreads();
        solved.template add<AT_B>(shared.inverse, d_u);
        solved.store(first);
        solved.each([&](int row, int, float &value) { value *= shared.factors[row].beta; });
        solved.store(d_values);
        solved.store(x, [&](int row, int, float value) { return -shared.factors[row].from_start * value; });
        __syncthreads();
        first.template write<N>(scan.values_of(d_r, start), scan.len(start), scan.cols);
        d_values.template write<N>(scan.values_of(d_v, start), scan.len(start), scan.cols);
        float decay = shared.factors[scan.len(start) - 1].from_start;
        d_state.each([&](int, int, float &value) { value *= decay; });
        d_state.template add<AT_B>(shared.keys, x);
        d_state.template add<AT_B>(shared.queries, y);
        __syncthreads();
    }
}

// In a tree, a block takes all children of one parent in turn, and sums their gradients in the parent's slot of
// `d_carried`. Group g of siblings is `siblings[bounds[g]..bounds[g + 1]]`. With no tree, those and `all_slots` are null.
template <int N, class T, int KEY>
KERNEL(BLOCK, 2) delta_scan_backward(
    const u32 *starts, const Slots *all_slots, const u32 *siblings, const u32 *bounds, Heads heads, float scale,
    Rows<T> q, Rows<T> k, Rows<T> d_out, const Factors *factors, Rows<T> inverses, Rows<T> scores, Rows<T> d_r,
    Rows<T> d_v, Rows<T> d_states, Rows<float> d_carried) {
    Scan<N, T, KEY> scan(heads);
    u32 count = bounds ? bounds[scan.index + 1] - bounds[scan.index] : 1;
    for (u32 sibling = 0; sibling < count; sibling++) {
        Slots slots = scan.select(bounds ? siblings[bounds[scan.index] + sibling] : scan.index, starts, all_slots);
        Sums<KEY, COLUMNS> d_state;
        scan.with_slot(d_carried, slots.last, d_state, [](float &stored, float &value) { value = stored; });
        scan_backward(scan, d_state, scale, q, k, d_out, factors, inverses, scores, d_r, d_v, d_states);
        scan.with_slot(d_carried, slots.initial, d_state, [&](float &stored, float &value) {
            stored = sibling == 0 ? value : stored + value;
        });
    }
}

// Writes dQ, dK and the gates' gradients. A block takes one chunk of one key head, and DEPTH columns of values at once.
template <int N, class T, int KEY, int DEPTH>
KERNEL(BLOCK, 1) delta_gradients(
    const Chunk *chunks, Heads heads, float scale, Rows<T> q, Rows<T> k, const float *log_decay,
    const Factors *all_factors, Rows<T> u, Rows<T> d_r, Rows<T> d_out, Rows<T> states, Rows<T> d_states, Rows<T> d_q,
    Rows<T> d_k, float *d_log_decay, float *d_log_beta) {
    constexpr int C = CHUNK<T>;
    struct Operands {
        Tile<T, C, DEPTH> left;
        Tile<T, (KEY > C ? KEY : C), DEPTH> right;
    };
    struct Pairs {
        Tile<T, C, C> by_key, by_query;
        Tile<float, C, C> by_decay;
    };
    struct Shared {
        Tile<T, C, KEY> keys, queries;
        Tile<float, C, KEY / 4> partials;
        union {
            Operands operands;
            Pairs pairs;
        };
    } &shared = *dynamic_shared<Shared>();
    __shared__ Decays<C> decays;
    __shared__ Factors factors[C];
    __shared__ float reads[C], writes[C];
    Chunk chunk = chunks[blockIdx.x];
    int token = threadIdx.x;
    auto of_keys = [&](Rows<T> x) { return head_of(x, chunk.start, blockIdx.y, heads.key_dim); };
    shared.keys.template fetch<N>(of_keys(k), chunk.len, heads.key_dim);
    shared.queries.template fetch<N>(of_keys(q), chunk.len, heads.key_dim);
    Sums<C, KEY> d_keys, d_queries;

    for (u32 head = blockIdx.y * heads.group; head < (blockIdx.y + 1) * heads.group; head++) {
        auto of_values = [&](Rows<T> x) { return head_of(x, chunk.start, head, heads.value_dim); };
        auto gate = [&](int row) { return (i64)(chunk.start + row) * heads.value_heads + head; };
        // sums += left rightᵀ, over the head's value columns.
        auto multiply = [&](auto &sums, Rows<T> left, Rows<T> right, int right_rows) {
            for (int col = 0; col < heads.value_dim; col += DEPTH) {
                int cols = heads.value_dim - col;
                shared.operands.left.template fetch<N>({left.data + col, left.stride}, chunk.len, cols);
                shared.operands.right.template fetch<N>({right.data + col, right.stride}, right_rows, cols);
                finish_fetches();
                sums.template add<A_BT>(shared.operands.left, shared.operands.right);
                __syncthreads();
            }
        };
        fetch_factors(factors, all_factors, chunk.start, chunk.len, heads, head);
        decays.compute(log_decay, chunk, heads, head);

        Sums<C, C> g_k, g_q;
        multiply(g_k, of_values(d_r), of_values(u), chunk.len);
        multiply(g_q, of_values(d_out), of_values(u), chunk.len);
        g_k.each([&](int row, int col, float &by_key, float &by_query) {
            if (row == col && row < chunk.len) d_log_beta[gate(row)] = by_key;
            float decay = decays.template between<T>(row, col);
            by_key *= row == col ? 0.f : -factors[row].beta * decay;
            by_query *= scale * decay;
        }, g_q);
        g_k.store(shared.pairs.by_key);
        g_q.store(shared.pairs.by_query);
        auto times_products = [&](Sums<C, C> &g, const Tile<T, C, KEY> &readers) {
            Sums<C, C> products;
            products.template add<A_BT>(readers, shared.keys);
            g.each([](int, int, float &value, float product) { value *= product; }, products);
        };
        times_products(g_k, shared.keys);
        times_products(g_q, shared.queries);
        g_k.each([](int, int, float &by_key, float by_query) { by_key += by_query; }, g_q);
        g_k.store(shared.pairs.by_decay);
        __syncthreads();
        d_queries.template add<A_B>(shared.pairs.by_query, shared.keys);
        d_keys.template add<A_B>(shared.pairs.by_key, shared.keys);
        d_keys.template add<AT_B>(shared.pairs.by_key, shared.keys);
        d_keys.template add<AT_B>(shared.pairs.by_query, shared.queries);
        // A token's decay acts on each pair of a write before it and a read from it on.
        auto &by_decay = shared.pairs.by_decay.data;
        if (token < C) for (int row = C - 2; row > token; row--) by_decay[row][token] += by_decay[row + 1][token];
        __syncthreads();
        float d_decay = 0.f, read = 0.f, written = 0.f;
        if (token < C) for (int col = 0; col < token; col++) d_decay += by_decay[token][col];
        __syncthreads();

        // Adds factor · left stateᵀ to `d_x`, and returns each row of that times its row of `x`.
        auto through_state = [&](auto &d_x, const auto &x, Rows<T> left, Rows<T> state, auto factor) {
            Sums<C, KEY> part;
            multiply(part, of_values(left), state, heads.key_dim);
            part.each([&](int row, int, float &value, float &total) {
                value *= factor(factors[row]);
                total += value;
            }, d_x);
            return part.row_dot(x, shared.partials);
        };
        bool has_state = chunk.before != NO_SLOT, has_next = chunk.after != NO_SLOT;
        Rows<T> state = state_in(states, heads, has_state ? chunk.before : 0, head);
        Rows<T> d_next = state_in(d_states, heads, has_next ? chunk.after : 0, head);
        if (has_state) {
            auto of_query = [&](Factors f) { return scale * f.from_start; };
            read = through_state(d_queries, shared.queries, d_out, state, of_query);
            read += through_state(d_keys, shared.keys, d_r, state, [](Factors f) { return -f.beta * f.from_start; });
        }
        if (has_next) written = through_state(d_keys, shared.keys, u, d_next, [](Factors f) { return f.to_end; });
        if (has_state && has_next) {
            float carried = 0.f;
            _Pragma("unroll 4") for (int i = token * N; i < heads.key_dim * heads.value_dim; i += BLOCK * N) {
                auto a = load<N>(state.data + i), b = load<N>(d_next.data + i);
                EACH(j, N) carried += a[j] * b[j];
            }
            d_decay += factors[chunk.len - 1].from_start * block_reduce<Sum>(carried);
        }
        if (token < C) {
            reads[token] = read;
            writes[token] = written;
        }
        __syncthreads();
        if (token < chunk.len) {
            for (int row = 0; row < C; row++) d_decay += row < token ? writes[row] : reads[row];
            d_log_decay[gate(token)] = d_decay;
        }
    }
    d_keys.store(shared.keys);
    d_queries.store(shared.queries);
    __syncthreads();
    shared.keys.template write<N>(of_keys(d_k), chunk.len, heads.key_dim);
    shared.queries.template write<N>(of_keys(d_q), chunk.len, heads.key_dim);
}
