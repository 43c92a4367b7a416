// Sums over rows and over whole vectors. None uses atomics, so each gives the same bits every time.

// A block is this many groups wide, and its threads take every ROW_LANES-th row.
constexpr int COLUMN_LANES = 8, ROW_LANES = BLOCK / COLUMN_LANES;

// Sets a block's columns of `out`, from `tile` on, to `addend` plus the sum of `count` rows of `x` from `begin` on.
template <int N, class X, class Addend, class Out>
INLINE void sum_columns(Rows<X> x, i64 begin, int count, i64 tile, i64 cols, const Addend *addend, Out *out) {
    __shared__ float partial[ROW_LANES][COLUMN_LANES * N + 1];
    int row_lane = threadIdx.x / COLUMN_LANES, in_tile = threadIdx.x % COLUMN_LANES * N;
    float total[N] = {};
    if (tile + in_tile < cols) {
        _Pragma("unroll 8") for (int row = row_lane; row < count; row += ROW_LANES) {
            auto term = load<N>(x.at(begin + row, tile + in_tile));
            EACH(i, N) total[i] += term[i];
        }
    }
    EACH(i, N) partial[row_lane][in_tile + i] = total[i];
    __syncthreads();
    i64 col = tile + threadIdx.x;
    if (threadIdx.x >= COLUMN_LANES * N || col >= cols) return;
    float sum[1] = {load<1>(addend + col)[0]};
    EACH(from, ROW_LANES) sum[0] += partial[from][threadIdx.x];
    store(out + col, sum);
}

// Adds each `strip` rows of `x` into one row of `out`. The grid's x runs over the strips and the columns.
template <int N, class X, class Addend, class Out>
KERNEL(BLOCK) sum_strips(Rows<X> x, const Addend *addend, Rows<Out> out, i64 rows, i64 cols, int strip) {
    u32 tiles = (cols + COLUMN_LANES * N - 1) / (COLUMN_LANES * N), strip_index = blockIdx.x / tiles;
    i64 tile = (i64)(blockIdx.x % tiles) * COLUMN_LANES * N, begin = (i64)strip_index * strip;
    sum_columns<N>(x, begin, rows - begin < strip ? rows - begin : strip, tile, cols, addend, out.at(strip_index, 0));
}

// Adds each expert's rows of `x` into its row of `out`. The grid's x runs over the columns, and its y over the experts.
template <int N, class X, class Addend, class Out>
KERNEL(BLOCK, 2) sum_groups(const u32 *starts, Rows<X> x, Rows<Addend> addend, Rows<Out> out, i64 cols) {
    u32 expert = blockIdx.y, begin = starts[expert];
    i64 tile = (i64)blockIdx.x * COLUMN_LANES * N;
    sum_columns<N>(x, begin, starts[expert + 1] - begin, tile, cols, addend.at(expert, 0), out.at(expert, 0));
}

// Each block sums its share of `x`, or of the squares, into its element of `out`.
template <int N, bool SQUARED>
KERNEL(BLOCK) sum_blocks(const float *x, float *out, i64 len) {
    float totals[N] = {};
    _Pragma("unroll 4") for (i64 first = thread_index() * N; first < len; first += (i64)gridDim.x * BLOCK * N) {
        auto value = load<N>(x + first);
        EACH(i, N) totals[i] += SQUARED ? value[i] * value[i] : value[i];
    }
    float total = 0.f;
    EACH(i, N) total += totals[i];
    total = block_reduce<Sum>(total);
    if (threadIdx.x == 0) out[blockIdx.x] = total;
}
