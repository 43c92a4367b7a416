// GEMMs within a block: the operands are tiles in shared memory, and the fp32 sums stay in registers.
//
// In bf16 they run on tensor cores. In fp32 each thread computes the same sums in plain loops.

constexpr int WARPS = BLOCK / WARP;
// A warp multiplies squares of this side.
constexpr int SIDE = 16;

// Each row is padded by 16 bytes, so that the rows of a square lie in different banks.
template <class T, int ROWS, int COLS> struct __align__(16) Tile {
    T data[ROWS][COLS + 16 / sizeof(T)];

    INLINE float operator()(int row, int col) const { return (*(const Group<T, 1> *)&data[row][col])[0]; }

    template <int N> INLINE void set(int row, int col, const float (&values)[N]) {
        ((Group<T, N> *)&data[row][col])->set(values);
    }

    template <int N, int THREADS = BLOCK, class Visit> INLINE void for_each_group(Visit visit) {
        for (int index = threadIdx.x; index < ROWS * COLS / N; index += THREADS) {
            int row = index / (COLS / N), col = index % (COLS / N) * N;
            visit(*(Group<T, N> *)&data[row][col], row, col);
        }
    }

    // Starts to copy a matrix in, with zeros past its ends. `finish_fetches` completes it.
    template <int N, int THREADS = BLOCK> INLINE void fetch(Rows<T> from, int rows, int cols) {
        for_each_group<N, THREADS>([&](Group<T, N> &group, int row, int col) {
            if (row >= rows || col >= cols) group = {};
            else if constexpr (N == 1) group = load<N>(from.at(row, col));
            else start_copy(&group, (const Group<T, N> *)from.at(row, col));
        });
    }

    template <int N> INLINE void write(Rows<T> to, int rows, int cols) {
        for_each_group<N>([&](Group<T, N> &group, int row, int col) {
            if (row < rows && col < cols) store(to.at(row, col), Group<T, N>(group));
        });
    }
};

INLINE void finish_fetches() {
    finish_copies();
    __syncthreads();
}

// Loads a square's four quarters: its lines' halves in turn, first for the depth's low half and then for its high one.
// A line is a row of the left operand or a column of the right. LINES_ARE_ROWS says how the tile holds them.
template <bool LINES_ARE_ROWS, class Source>
INLINE void load_square(u32 (&q)[4], const Source &tile, int line, int depth) {
    line += lane() / 8 % 2 * 8;
    depth += lane() / 16 * 8;
    const bf16 *row = LINES_ARE_ROWS ? &tile.data[line + lane() % 8][depth] : &tile.data[depth + lane() % 8][line];
#ifdef __CUDA_ARCH__
    u32 from = __cvta_generic_to_shared(row);
    if constexpr (LINES_ARE_ROWS) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3]) : "r"(from) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3]) : "r"(from) : "memory");
    }
#else
    ldmatrix_x4(q, row, !LINES_ARE_ROWS);
#endif
}

INLINE void multiply_squares(float (&sums)[8], const u32 (&a)[4], const u32 (&b)[4]) {
    EACH(half, 2) {
        float *s = sums + 4 * half;
#ifdef __CUDA_ARCH__
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[half]), "r"(b[2 + half]));
#else
        mma_m16n8k16(s, a, b[half], b[2 + half]);
#endif
    }
}

// The place of a thread's sum e in its square.
INLINE int row_in_square(int e) { return lane() / 4 + e / 2 % 2 * 8; }
INLINE int col_in_square(int e) { return lane() % 4 * 2 + e / 4 * 8 + e % 2; }

#ifdef __CUDA_ARCH__
#define UNCHECKED INLINE
#else
// The simulator would otherwise check each of a GEMM's reads, whose bounds are all constants.
#define UNCHECKED __attribute__((no_sanitize("kernel-address", "alignment")))
#endif

// Which operands of a product are transposed.
enum Form { A_B, A_BT, AT_B };

// An M x N matrix in the block's registers. Each warp has some consecutive squares, and each of its threads eight
// elements of each, as `mma` lays them out.
template <int M, int N> struct Sums {
    static constexpr int ACROSS = N / SIDE, SQUARES = M / SIDE * ACROSS, OWN = (SQUARES + WARPS - 1) / WARPS;
    float values[OWN][8] = {};

    INLINE static int square(int i) { return threadIdx.x / WARP * OWN + i; }
    INLINE static bool has(int i) { return SQUARES % WARPS == 0 || square(i) < SQUARES; }
    INLINE static int row(int i, int e) { return square(i) / ACROSS * SIDE + row_in_square(e); }
    INLINE static int col(int i, int e) { return square(i) % ACROSS * SIDE + col_in_square(e); }

    // Calls `visit(row, col, element, others' elements...)`.
    template <class Visit, class... Others> INLINE void each(Visit visit, Others &...others) {
        EACH(i, OWN) if (has(i)) EACH(e, 8) visit(row(i, e), col(i, e), values[i][e], others.values[i][e]...);
    }

    // Writes `map(row, col, element)`.
    template <class T, class Map> INLINE void store(Tile<T, M, N> &to, Map map) const {
        EACH(i, OWN) if (has(i)) EACH(pair, 4) {
            int r = row(i, 2 * pair), c = col(i, 2 * pair);
            to.template set<2>(r, c, {map(r, c, values[i][2 * pair]), map(r, c + 1, values[i][2 * pair + 1])});
        }
    }

    template <class T> INLINE void store(Tile<T, M, N> &to) const {
        store(to, [](int, int, float value) { return value; });
    }

    // Adds the product of the tiles, or of their first rows if they have more than it takes.
    template <Form FORM, class T, int A_ROWS, int A_COLS, int B_ROWS, int B_COLS>
    INLINE void add(const Tile<T, A_ROWS, A_COLS> &a, const Tile<T, B_ROWS, B_COLS> &b) {
        constexpr int DEPTH = FORM == AT_B ? A_ROWS : A_COLS;
        static_assert((FORM == AT_B ? A_COLS : A_ROWS) == M && (FORM == A_BT ? B_COLS : B_ROWS) == DEPTH);
        static_assert(FORM == A_BT ? B_ROWS >= N : B_COLS == N);
        if constexpr (IS_BF16<T>) {
            EACH(step, DEPTH / SIDE) {
                u32 left[4], right[4];
                EACH(i, OWN) if (has(i)) {
                    bool shares_row = i > 0 && ACROSS % OWN == 0;
                    if (!shares_row) load_square<FORM != AT_B>(left, a, square(i) / ACROSS * SIDE, step * SIDE);
                    load_square<FORM == A_BT>(right, b, square(i) % ACROSS * SIDE, step * SIDE);
                    multiply_squares(values[i], left, right);
                }
            }
        } else {
            add_in_loops<FORM, DEPTH>(a, b);
        }
    }

    template <Form FORM, int DEPTH, class A, class B> UNCHECKED void add_in_loops(const A &a, const B &b) {
        EACH(i, OWN) if (has(i)) {
            _Pragma("unroll 2") for (int k = 0; k < DEPTH; k++) EACH(e, 8) {
                int r = row(i, e), c = col(i, e);
                float left = FORM == AT_B ? a.data[k][r] : a.data[r][k];
                values[i][e] += left * (FORM == A_BT ? b.data[c][k] : b.data[k][c]);
            }
        }
    }

    // Returns to each of the first M threads the dot product of its row with that of `other`.
    template <class Other> INLINE float row_dot(const Other &other, Tile<float, M, 4 * ACROSS> &partials) const {
        EACH(i, OWN) if (has(i)) {
            float sums[2] = {};
            EACH(e, 8) sums[e / 2 % 2] += values[i][e] * other(row(i, e), col(i, e));
            EACH(half, 2) partials.data[row(i, 2 * half)][square(i) % ACROSS * 4 + lane() % 4] = sums[half];
        }
        __syncthreads();
        float dot = 0.f;
        if (threadIdx.x < M) EACH(part, 4 * ACROSS) dot += partials.data[threadIdx.x][part];
        __syncthreads();
        return dot;
    }
};
