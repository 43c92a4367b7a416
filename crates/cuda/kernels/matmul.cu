// The GEMMs that cuBLASLt refuses, and transposition.

template <class T> struct Matrices {
    T *data;
    i64 row_step, col_step, batch_step;

    INLINE T *at(i64 row, i64 col) const { return data + blockIdx.y * batch_step + row * row_step + col * col_step; }
};

// A thread takes an element of the output. The grid's y runs over a batch.
template <class In, class Bias, class Addend, class Out>
KERNEL(BLOCK) naive_matmul(Matrices<In> a, Matrices<In> b, float scale, const Bias *bias, Matrices<Addend> addend,
                           Matrices<Out> out, i64 m, i64 n, i64 k) {
    auto [row, col] = Position<1>(n);
    if (row >= m) return;
    float total = 0.f;
    for (i64 i = 0; i < k; i++) total += load<1>(a.at(row, i))[0] * load<1>(b.at(i, col))[0];
    float result[1] = {total * scale + load<1>(bias + col)[0] + load<1>(addend.at(row, col))[0]};
    store(out.at(row, col), result);
}

// A block turns a square of WARP x WARP elements in shared memory, so that a warp both reads and writes along a row.
template <class X, class Out>
KERNEL(BLOCK) transpose(Rows<X> x, Rows<Out> out, i64 rows, i64 cols) {
    __shared__ float square[WARP][WARP + 1];
    i64 across = (cols + WARP - 1) / WARP, row = blockIdx.x / across * WARP, col = blockIdx.x % across * WARP;
    for (int i = threadIdx.x / WARP; i < WARP; i += BLOCK / WARP) {
        if (row + i < rows && col + lane() < cols) square[i][lane()] = load<1>(x.at(row + i, col + lane()))[0];
    }
    __syncthreads();
    for (int i = threadIdx.x / WARP; i < WARP; i += BLOCK / WARP) {
        if (col + i < cols && row + lane() < rows) store(out.at(col + i, row + lane()), {square[lane()][i]});
    }
}
