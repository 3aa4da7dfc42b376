// What all kernels share: the element type, access by eights, and sums across threads.
// BF16 (0 or 1) chooses how activations are stored. Arithmetic is always f32.
#pragma once
#include "ptx.cuh"

typedef long long Index;
typedef unsigned short Half;

constexpr unsigned WARP = 0xffffffff;
#define INFINITE __uint_as_float(0x7f800000)

#if BF16
typedef Half Element;
#else
typedef float Element;
#endif

INLINE float widen(float value) { return value; }
INLINE float widen(Half bits) { return __uint_as_float((unsigned)bits << 16); }
INLINE void store(float* to, float value) { *to = value; }
INLINE void store(Half* to, float value) { *to = (Half)pack_bf16(value, 0.0f); }

// The value that storing and loading again would give.
INLINE float as_stored(float value) { return BF16 ? __uint_as_float(pack_bf16(0.0f, value)) : value; }

INLINE Index thread_index() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }

// A thread's eight columns of one row.
struct Place {
    Index row;
    int column, left;
};

INLINE Place place(int columns) {
    const int per_row = (columns + 7) / 8;
    const Index index = thread_index();
    const Index row = index >> 32 ? index / per_row : (unsigned)index / (unsigned)per_row;
    const int column = (int)(index - row * per_row) * 8;
    return {row, column, columns - column};
}

// Eight neighbours, moved by 16-byte accesses.
template <typename T> struct alignas(16) Eight {
    T at[8];
};

template <> struct alignas(16) Eight<Half> {
    unsigned pairs[4];
};

INLINE void unpack(const Eight<float>& eight, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = eight.at[i];
}

INLINE void unpack(const Eight<Half>& eight, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        values[2 * i] = __uint_as_float(eight.pairs[i] << 16);
        values[2 * i + 1] = __uint_as_float(eight.pairs[i] & 0xffff0000);
    }
}

INLINE void store_aligned(float* to, const float (&values)[8]) {
    Eight<float> eight;
#pragma unroll
    for (int i = 0; i < 8; i++) eight.at[i] = values[i];
    *(Eight<float>*)to = eight;
}

INLINE void store_aligned(Half* to, const float (&values)[8]) {
    Eight<Half> eight;
#pragma unroll
    for (int i = 0; i < 4; i++) eight.pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
    *(Eight<Half>*)to = eight;
}

template <typename T> INLINE void load_aligned(const T* from, float (&values)[8]) {
    const Eight<T> eight = *(const Eight<T>*)from;
    unpack(eight, values);
}

INLINE bool is_whole(const void* pointer, Index left) { return left >= 8 && (Index)pointer % 16 == 0; }

// The next eight values, or as many as are `left` and then zeros, at any alignment.
template <typename T> INLINE void load_eight(const T* from, Index left, float (&values)[8]) {
    if (is_whole(from, left)) return load_aligned(from, values);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = i < left ? widen(from[i]) : 0.0f;
}

template <typename T> INLINE void store_eight(T* to, Index left, const float (&values)[8]) {
    if (is_whole(to, left)) return store_aligned(to, values);
#pragma unroll
    for (int i = 0; i < 8; i++)
        if (i < left) store(to + i, values[i]);
}

// Combines one value from each of `lanes` neighbouring threads: a power of two up to 32, or the whole
// block. Every thread of the warp, or of the block, must call it, and all of a group get the same bits.
template <typename Combine> INLINE float across(int lanes, float value, Combine combine) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2)
        if (step < lanes) value = combine(value, __shfl_xor_sync(WARP, value, step));
    if (lanes <= 32) return value;
    __shared__ float of_warp[32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < lanes / 32; warp++) value = combine(value, of_warp[warp]);
    return value;
}

INLINE float sum_across(int lanes, float value) {
    return across(lanes, value, [](float a, float b) { return a + b; });
}

INLINE float max_across(int lanes, float value) {
    return across(lanes, value, [](float a, float b) { return fmaxf(a, b); });
}

// An integer in the order of the floats, and never 0.
INLINE unsigned rank(float value) {
    const unsigned bits = __float_as_uint(value);
    return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// The steps of RMSNorm and RoPE, for the fused kernel and the plain ones alike.

INLINE float add_squares(float sum, const float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; i++) sum = fmaf(values[i], values[i], sum);
    return sum;
}

INLINE float inverse_rms(float squares, int size, float epsilon) {
    return 1.0f / sqrtf(squares / (float)size + epsilon);
}

// The first of a pair passes the negated sine.
INLINE float turn(float own, float partner, float cosine, float sine) { return fmaf(partner, sine, own * cosine); }
