// Definitions that all kernels share. No header is included, so NVRTC needs nothing but itself.
//
// A kernel is a template, and is compiled for the types and sizes that a run gives it. So no load lies behind a branch
// on a dtype, and a thread requests all of its operands before it uses the first.
//
// A thread loads and stores a group of N elements at once. N is 1 for operands that are not aligned to a group.

typedef unsigned short bf16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
// The element type of an optional operand that is not given.
struct Absent {};

// It takes the most threads in a block, and perhaps the blocks that must fit on a multiprocessor together.
#define KERNEL(...) __global__ void __launch_bounds__(__VA_ARGS__)
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

constexpr int BLOCK = 256;
constexpr int MAX_BLOCK = 1024;
constexpr int WARP = 32;
constexpr float LOWEST = -1e30f;

template <class T> constexpr bool IS_GIVEN = sizeof(T) > 1;
template <class T> constexpr bool IS_BF16 = sizeof(T) == 2;

// A matrix whose rows may lie apart.
template <class T> struct Rows {
    T *data;
    i64 stride;

    INLINE T *at(i64 row, i64 col) const { return data + row * stride + col; }
};

// Rounds two floats to bf16. The first goes into the low half.
INLINE u32 round_pair(float low, float high) {
#ifdef __CUDA_ARCH__
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto round = [](float x) {
        u32 bits = __float_as_uint(x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
#endif
}

// A group as it lies in memory. An element is widened only where it is used, so bf16 takes half the registers.
template <class T, int N> struct __align__(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Group {
    u32 words[N * sizeof(T) / 4];

    INLINE float operator[](int i) const {
        if constexpr (IS_BF16<T>) return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
        else return __uint_as_float(words[i]);
    }

    INLINE void set(const float (&values)[N]) {
        EACH(i, sizeof words / 4) {
            if constexpr (IS_BF16<T>) words[i] = round_pair(values[2 * i], values[2 * i + 1]);
            else words[i] = __float_as_uint(values[i]);
        }
    }
};

template <> struct Group<bf16, 1> {
    bf16 bits;

    INLINE float operator[](int) const { return __uint_as_float((u32)bits << 16); }
    INLINE void set(const float (&values)[1]) { bits = (bf16)round_pair(values[0], 0.f); }
};

// An absent group reads as -0, which the compiler drops from any sum.
template <int N> struct Group<Absent, N> {
    INLINE float operator[](int) const { return -0.f; }
};

// Left to itself, the compiler splits some wide accesses into several, so those of global memory are written out.
template <int WORDS> INLINE void load_words(u32 *w, const void *from) {
#ifdef __CUDA_ARCH__
    if constexpr (WORDS == 2) {
        asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
    } else {
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                     : "l"(from));
    }
#else
    *(Group<float, WORDS> *)w = *(const Group<float, WORDS> *)from;
#endif
}

template <int WORDS> INLINE void store_words(void *to, const u32 *w) {
#ifdef __CUDA_ARCH__
    if constexpr (WORDS == 2) {
        asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(w[0]), "r"(w[1]));
    } else {
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
    }
#else
    *(Group<float, WORDS> *)to = *(const Group<float, WORDS> *)w;
#endif
}

// The words of a group that one instruction moves: 8 or 16 bytes.
template <class T, int N> constexpr int WORDS_AT_ONCE = N * sizeof(T) < 16 ? 2 : 4;

template <int N, class T> INLINE Group<T, N> load(const T *from) {
    Group<T, N> group = {};
    if constexpr (IS_GIVEN<T> && N == 1) {
        group = *(const Group<T, N> *)from;
    } else if constexpr (IS_GIVEN<T>) {
        EACH(i, (sizeof group + 15) / 16) {
            load_words<WORDS_AT_ONCE<T, N>>(group.words + 4 * i, (const u32 *)from + 4 * i);
        }
    }
    return group;
}

template <int N, class T> INLINE void store(T *to, const Group<T, N> &group) {
#ifndef __CUDA_ARCH__
    // The simulator's compiler would not report a store to an address that it has just seen loaded.
    asm("" : "+r"(to));
#endif
    if constexpr (N == 1) {
        *(Group<T, N> *)to = group;
    } else {
        EACH(i, (sizeof group + 15) / 16) store_words<WORDS_AT_ONCE<T, N>>((u32 *)to + 4 * i, group.words + 4 * i);
    }
}

// Rounds the values to the type of `to`, unless that is absent.
template <int N, class T> INLINE void store(T *to, const float (&values)[N]) {
    if constexpr (IS_GIVEN<T>) {
        Group<T, N> group;
        group.set(values);
        store(to, group);
    }
}

// Returns an element of a factor, which is 1 if the factor is absent.
template <class T, int N> INLINE float factor(const Group<T, N> &group, int i) { return IS_GIVEN<T> ? group[i] : 1.f; }

// Returns exp(x) as precisely as a result of type T needs. For bf16 that takes two instructions.
template <class T> INLINE float exp_for(float x) {
#ifdef __CUDA_ARCH__
    if constexpr (IS_BF16<T>) {
        asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950409f));
        return x;
    }
#endif
    return expf(x);
}

INLINE i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE int lane() { return threadIdx.x % WARP; }

// Where this thread's group starts, if each row of `cols` elements has a thread for each group.
template <int N> struct Position {
    i64 row, col;

    INLINE explicit Position(i64 cols) {
        u64 groups = cols / N;
        row = (u64)thread_index() / groups;
        col = (thread_index() - row * groups) * N;
    }
};

// Returns the shared memory that the launch asked for.
template <class T> INLINE T *dynamic_shared() {
#ifdef __CUDA_ARCH__
    extern __shared__ __align__(16) char shared_bytes[];
#endif
    return (T *)shared_bytes;
}

// Starts to copy 16 bytes to shared memory, past the registers. `finish_copies` waits for this thread's copies.
template <class T> INLINE void start_copy(T *shared, const T *global) {
#ifdef __CUDA_ARCH__
    u32 to = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
#else
    *shared = *global;
#endif
}

INLINE void finish_copies() {
#ifdef __CUDA_ARCH__
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Closes a batch of copies. `await_copies` waits until no more than PENDING of this thread's batches are unfinished.
INLINE void commit_copies() {
#ifdef __CUDA_ARCH__
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> INLINE void await_copies() {
#ifdef __CUDA_ARCH__
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

struct Sum {
    static constexpr float NEUTRAL = 0.f;
    INLINE static float of(float a, float b) { return a + b; }
};

struct Max {
    static constexpr float NEUTRAL = LOWEST;
    INLINE static float of(float a, float b) { return fmaxf(a, b); }
};

// Reduces over each run of LANES lanes. Every thread gets the result, and the order of the terms is fixed.
template <class Operation, int LANES = WARP> INLINE float warp_reduce(float value) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = Operation::of(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    return value;
}

template <class Operation> INLINE float block_reduce(float value) {
    __shared__ float of_warp[MAX_BLOCK / WARP];
    value = warp_reduce<Operation>(value);
    if (lane() == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = lane() < blockDim.x / WARP ? of_warp[lane()] : Operation::NEUTRAL;
    // The next call writes `of_warp` again.
    __syncthreads();
    return warp_reduce<Operation>(value);
}

// This dropout matches the CPU's bit for bit. With no token keys, nothing is dropped.
struct Dropout {
    const u32 *token_keys;
    u64 site;
    u32 threshold;
    float scale;
};

INLINE u64 fold_in(u64 key, u64 value) {
    u64 x = (key ^ value) + 0x9e3779b97f4a7c15ull + (key << 17);
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

INLINE u64 mask_key(Dropout dropout, i64 token, int head) {
    if (!dropout.token_keys) return 0;
    u64 token_key = dropout.token_keys[2 * token] | (u64)dropout.token_keys[2 * token + 1] << 32;
    return fold_in(fold_in(token_key, dropout.site), head);
}

INLINE u32 mask_hash(u64 key, u32 element) {
    u32 x = element + (u32)key;
    x = (x ^ x >> 16) * 0x21f0aaadu ^ (u32)(key >> 32);
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x ^ x >> 15;
}

INLINE float mask_factor(Dropout dropout, u64 key, u32 element) {
    if (!dropout.token_keys) return 1.f;
    return mask_hash(key, element) >= dropout.threshold ? dropout.scale : 0.f;
}
