// Definitions that all kernels share. No header is included, so NVRTC needs nothing but itself.
//
// An operand's dtype is a run-time flag. These kernels are memory-bound, so a uniform branch costs nothing, and one
// small module serves every mixture of fp32 and bf16.

typedef unsigned short bf16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// This many blocks must fit on a multiprocessor together. Four leave each thread 64 registers.
#define RESIDENT_BLOCKS 4
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, RESIDENT_BLOCKS)
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define EACH(i) UNROLL for (int i = 0; i < GROUP; i++)

constexpr int BLOCK = 256;
constexpr int WARP = 32;
// A thread loads and stores a group of this many elements at once, which is 16 bytes of bf16.
constexpr int GROUP = 8;
constexpr float LOWEST = -1e30f;

// An fp32 or bf16 array. One that is absent has no data.
struct Floats {
    char *data;
    u64 is_bf16;
};

struct Group {
    float at[GROUP];
};

struct __align__(16) Words {
    u32 at[4];
};

INLINE u32 round_to_bf16(float x) {
#ifdef __CUDA_ARCH__
    bf16 rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(x));
    return rounded;
#else
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

INLINE float get(Floats x, i64 i) {
    return x.is_bf16 ? __uint_as_float((u32)((const bf16 *)x.data)[i] << 16) : ((const float *)x.data)[i];
}

INLINE void set(Floats x, i64 i, float value) {
    if (x.is_bf16) ((bf16 *)x.data)[i] = (bf16)round_to_bf16(value);
    else ((float *)x.data)[i] = value;
}

// Returns the group at `first` as 16-byte words, or null if it is partial or misaligned.
INLINE Words *as_words(Floats x, i64 first, i64 available) {
    char *address = x.data + first * (x.is_bf16 ? 2 : 4);
    return available >= GROUP && (u64)address % 16 == 0 ? (Words *)address : nullptr;
}

// Elements past the `available` ones, and all those of an absent array, are `fill`.
INLINE Group load(Floats x, i64 first, i64 available, float fill = 0.f) {
    Group group;
    const Words *words = as_words(x, first, available);
    if (!x.data) {
        EACH(i) group.at[i] = fill;
    } else if (!words) {
        EACH(i) group.at[i] = i < available ? get(x, first + i) : fill;
    } else if (x.is_bf16) {
        Words pairs = words[0];
        EACH(i) group.at[i] = __uint_as_float(i % 2 ? pairs.at[i / 2] & 0xffff0000u : pairs.at[i / 2] << 16);
    } else {
        Words low = words[0], high = words[1];
        EACH(i) group.at[i] = __uint_as_float(i < 4 ? low.at[i % 4] : high.at[i % 4]);
    }
    return group;
}

INLINE void store(Floats x, i64 first, i64 available, const Group &group) {
    Words *words = as_words(x, first, available);
    Words low, high;
    if (!words) {
        EACH(i) if (i < available) set(x, first + i, group.at[i]);
    } else if (x.is_bf16) {
        UNROLL for (int i = 0; i < 4; i++) {
            low.at[i] = round_to_bf16(group.at[2 * i]) | round_to_bf16(group.at[2 * i + 1]) << 16;
        }
        words[0] = low;
    } else {
        UNROLL for (int i = 0; i < 4; i++) {
            low.at[i] = __float_as_uint(group.at[i]);
            high.at[i] = __float_as_uint(group.at[4 + i]);
        }
        words[0] = low;
        words[1] = high;
    }
}

INLINE i64 thread_index() { return (i64)blockIdx.x * BLOCK + threadIdx.x; }
INLINE i64 warp_index() { return thread_index() / WARP; }
INLINE int lane() { return threadIdx.x % WARP; }

// The position of this thread's group, where each row of `cols` elements has a thread for each group.
struct GroupPosition {
    i64 row, col, available;

    INLINE explicit GroupPosition(i64 cols) {
        u64 groups = (cols + GROUP - 1) / GROUP;
        row = (u64)thread_index() / groups;
        col = (thread_index() - row * groups) * GROUP;
        available = cols - col;
    }
};

struct Sum {
    INLINE static float of(float a, float b) { return a + b; }
};

struct Max {
    INLINE static float of(float a, float b) { return fmaxf(a, b); }
};

// Every thread gets the result, and the order of the terms is fixed.
template <class Operation> INLINE float warp_reduce(float value) {
    UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value = Operation::of(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    return value;
}

template <class Operation> INLINE float block_reduce(float value) {
    __shared__ float of_warp[BLOCK / WARP];
    value = warp_reduce<Operation>(value);
    if (lane() == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    UNROLL for (int warp = 1; warp < BLOCK / WARP; warp++) value = Operation::of(value, of_warp[warp]);
    // The next call writes `of_warp` again.
    __syncthreads();
    return value;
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

INLINE float mask_factor(Dropout dropout, u64 key, u32 element) {
    if (!dropout.token_keys) return 1.f;
    u32 x = element + (u32)key;
    x = (x ^ x >> 16) * 0x21f0aaadu ^ (u32)(key >> 32);
    x = (x ^ x >> 15) * 0x735a2d97u;
    return (x ^ x >> 15) >= dropout.threshold ? dropout.scale : 0.f;
}
