// Grouped GEMMs. The kernels read each expert's rows from `starts`, so the host launches them without knowing those.
//
// A block of four warps computes 128 x 128 of an output, and each warp 64 x 64 of that in its registers. The operands
// pass through shared memory in a ring of stages, which are fetched while earlier ones are multiplied.

constexpr int GEMM_THREADS = 4 * WARP, GEMM_SIDE = 128, WARP_SIDE = 64, WARP_SQUARES = WARP_SIDE / SIDE, STAGES = 4;
template <class T> constexpr int STAGE_DEPTH = 64 / sizeof(T);

// A matrix as lines by depth. A line is a row of the left operand or a column of the right.
template <class T, bool LINES_ARE_ROWS> struct Operand {
    using Stage = Tile<T, LINES_ARE_ROWS ? GEMM_SIDE : STAGE_DEPTH<T>, LINES_ARE_ROWS ? STAGE_DEPTH<T> : GEMM_SIDE>;

    Rows<T> matrix;
    int first_line, lines;

    template <int N> INLINE void fetch(Stage &stage, int first, int depth) const {
        if constexpr (LINES_ARE_ROWS) {
            stage.template fetch<N, GEMM_THREADS>({matrix.at(first_line, first), matrix.stride}, lines, depth - first);
        } else {
            stage.template fetch<N, GEMM_THREADS>({matrix.at(first, first_line), matrix.stride}, depth - first, lines);
        }
    }
};

// A warp's part of the output, as squares in the layout of `mma`.
template <class T, bool A_ROWS, bool B_ROWS> struct WarpSums {
    struct Stage {
        typename Operand<T, A_ROWS>::Stage a;
        typename Operand<T, B_ROWS>::Stage b;
    };

    float values[WARP_SQUARES][WARP_SQUARES][8] = {};

    INLINE static int first_row() { return threadIdx.x / WARP / 2 * WARP_SIDE; }
    INLINE static int first_col() { return threadIdx.x / WARP % 2 * WARP_SIDE; }
    INLINE static int row(int i, int e) { return first_row() + i * SIDE + row_in_square(e); }
    INLINE static int col(int j, int e) { return first_col() + j * SIDE + col_in_square(e); }

    // Only the squares that reach into the warp's first `rows` and `cols` are computed.
    INLINE void add(const Stage &stage, int rows, int cols) {
        if constexpr (IS_BF16<T>) {
            EACH(step, STAGE_DEPTH<T> / SIDE) {
                u32 left[WARP_SQUARES][4], right[WARP_SQUARES][4];
                EACH(i, WARP_SQUARES) {
                    if (i * SIDE < rows) load_square<A_ROWS>(left[i], stage.a, first_row() + i * SIDE, step * SIDE);
                    if (i * SIDE < cols) load_square<B_ROWS>(right[i], stage.b, first_col() + i * SIDE, step * SIDE);
                }
                EACH(i, WARP_SQUARES) EACH(j, WARP_SQUARES) {
                    if (i * SIDE < rows && j * SIDE < cols) multiply_squares(values[i][j], left[i], right[j]);
                }
            }
        } else {
            add_in_loops(stage, rows, cols);
        }
    }

    UNCHECKED void add_in_loops(const Stage &stage, int rows, int cols) {
        _Pragma("unroll 1") for (int k = 0; k < STAGE_DEPTH<T>; k++) {
            EACH(i, WARP_SQUARES) EACH(j, WARP_SQUARES) if (i * SIDE < rows && j * SIDE < cols) EACH(e, 8) {
                int r = row(i, e), c = col(j, e);
                float left = A_ROWS ? stage.a.data[r][k] : stage.a.data[k][r];
                values[i][j][e] += left * (B_ROWS ? stage.b.data[c][k] : stage.b.data[k][c]);
            }
        }
    }
};

// out = scale · a b + bias, perhaps added to `out`, for the first GEMM_SIDE lines of each operand. `bias` and `out`
// start at line 0 of both. The depth may be 0.
template <int N, bool ACCUMULATES, class T, bool A_ROWS, bool B_ROWS, class Bias, class Out>
INLINE void multiply_block(Operand<T, A_ROWS> a, Operand<T, B_ROWS> b, int depth, float scale, const Bias *bias,
                           Rows<Out> out) {
    using Own = WarpSums<T, A_ROWS, B_ROWS>;
    auto *stages = dynamic_shared<typename Own::Stage>();
    int steps = (depth + STAGE_DEPTH<T> - 1) / STAGE_DEPTH<T>;
    // Steps past the last commit an empty batch, so that the number of batches in flight is a constant.
    auto fetch = [&](int step) {
        if (step < steps) {
            a.template fetch<N>(stages[step % STAGES].a, step * STAGE_DEPTH<T>, depth);
            b.template fetch<N>(stages[step % STAGES].b, step * STAGE_DEPTH<T>, depth);
        }
        commit_copies();
    };
    int rows = a.lines - Own::first_row(), cols = b.lines - Own::first_col();
    Own sums;
    _Pragma("unroll 1") for (int step = 0; step < STAGES - 1; step++) fetch(step);
    for (int step = 0; step < steps; step++) {
        await_copies<STAGES - 2>();
        // After this, the step's stage is whole, and no warp still reads the one that is fetched next.
        __syncthreads();
        fetch(step + STAGES - 1);
        // With constant bounds, the usual case compiles to no branches.
        if (rows >= WARP_SIDE && cols >= WARP_SIDE) sums.add(stages[step % STAGES], WARP_SIDE, WARP_SIDE);
        else if (rows > 0 && cols > 0) sums.add(stages[step % STAGES], rows, cols);
    }
    // The block's next output overwrites the stages.
    __syncthreads();

    // A thread has pairs of neighbouring columns, which it stores at once where the operands are aligned.
    constexpr int WIDTH = N > 1 ? 2 : 1;
    EACH(i, WARP_SQUARES) EACH(j, WARP_SQUARES) EACH(part, 8 / WIDTH) {
        int row = Own::row(i, part * WIDTH), col = Own::col(j, part * WIDTH);
        if (row >= a.lines || col >= b.lines) continue;
        auto *to = (Group<Out, WIDTH> *)out.at(a.first_line + row, b.first_line + col);
        Group<Out, WIDTH> group = {};
        if constexpr (ACCUMULATES) group = *to;
        float result[WIDTH];
        EACH(e, WIDTH) {
            result[e] = scale * sums.values[i][j][part * WIDTH + e] + load<1>(bias + b.first_line + col + e)[0] + group[e];
        }
        group.set(result);
        *to = group;
    }
}

// The blocks take the outputs in turns. Expert e's blocks of rows are numbered from starts[e] / GEMM_SIDE + e on, which
// leaves room for all of them and needs no table.
template <int N, class T, class Bias, bool TRANSPOSED, bool ACCUMULATES>
KERNEL(GEMM_THREADS, 2) grouped_matmul(const u32 *starts, int experts, Rows<T> x, Rows<T> weights, float scale,
                                       const Bias *bias, Rows<T> out, int n, int k) {
    auto first_number = [&](int expert) { return (starts[expert] - starts[0]) / GEMM_SIDE + expert; };
    u32 across = (n + GEMM_SIDE - 1) / GEMM_SIDE;
    for (u64 index = blockIdx.x; index < (u64)first_number(experts) * across; index += gridDim.x) {
        u32 number = index / across;
        int first_col = index % across * GEMM_SIDE, expert = 0;
        for (int end = experts; end - expert > 1;) {
            int middle = (expert + end) / 2;
            if (first_number(middle) <= number) expert = middle;
            else end = middle;
        }
        int first_row = starts[expert] + (number - first_number(expert)) * GEMM_SIDE;
        int rows = starts[expert + 1] - first_row;
        if (rows <= 0) continue;
        Rows<T> own = {weights.at((i64)expert * (TRANSPOSED ? n : k), 0), weights.stride};
        multiply_block<N, ACCUMULATES>(Operand<T, true>{x, first_row, rows},
                                       Operand<T, TRANSPOSED>{own, first_col, n - first_col}, k, scale,
                                       bias + (i64)expert * n, out);
    }
}

// The grid's x runs over the blocks of one expert's gradient, and its y over the experts.
template <int N, class T, class Out, bool ACCUMULATES>
KERNEL(GEMM_THREADS, 2) grouped_weight_gradient(const u32 *starts, Rows<T> a, Rows<T> b, float scale, Rows<Out> out,
                                                int m, int n) {
    int expert = blockIdx.y, across = (n + GEMM_SIDE - 1) / GEMM_SIDE;
    int first_row = blockIdx.x / across * GEMM_SIDE, first_col = blockIdx.x % across * GEMM_SIDE;
    int start = starts[expert], depth = starts[expert + 1] - start;
    multiply_block<N, ACCUMULATES>(Operand<T, false>{{a.at(start, 0), a.stride}, first_row, m - first_row},
                                   Operand<T, false>{{b.at(start, 0), b.stride}, first_col, n - first_col}, depth, scale,
                                   (const Absent *)nullptr, Rows<Out>{out.at((i64)expert * m, 0), out.stride});
}
