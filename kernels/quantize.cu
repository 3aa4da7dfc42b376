// The encoders. Every rounding is the CPU's, so the bytes are the same.
// The weights are bfloat16 if BF16, float16 if F16, and otherwise float32.
// `encode_…` takes a band that zoo has uploaded, and `batch_…` whole matrices that a trainer has on the GPU.
#include "matrix.cuh"

#if F16
typedef Half Weight;
INLINE float read(Weight weight) { return half_to_float(weight); }
INLINE float rounded(float value) { return half_to_float(float_to_half(value)); }
INLINE void write(Weight* to, float value) { *to = float_to_half(value); }
#else
typedef Element Weight;
INLINE float rounded(float value) { return as_stored(value); }
INLINE void write(Weight* to, float value) { store(to, value); }
#endif

constexpr float EPSILON = BF16 ? 0x1p-7f : F16 ? 0x1p-10f : 0x1p-23f;

// In the order of `Int4Grid` and `Fp8Scale` in Rust. BY_RECIPROCAL is slime's live kernel.
enum Grid { RTN, MIN_MAX, MIN_MAX_ASYMMETRIC };
enum Scale { AMAX, POWER_OF_TWO, GIVEN, BY_RECIPROCAL };
// The groups of 32 under a power of two.
enum Microscale { NEAREST_FP8, NEAREST_FP4, COVERING_FP8 };

// Where a kernel says that a weight is not finite, and the number that it leaves there.
struct Alarm {
    unsigned* place;
    unsigned number;
};

// The next eight weights, or as many as are `left` and then zeros.
INLINE void read_eight(const Weight* from, Index left, float (&values)[8]) {
#if F16
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = i < left ? read(from[i]) : 0.0f;
#else
    load_eight(from, left, values);
#endif
}

// Magnitudes order as their bits do, with infinity and NaN on top.
INLINE float largest_of(const float (&values)[8], Alarm alarm) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) bits = max(bits, __float_as_uint(values[i]) & 0x7fffffff);
    if (bits >= 0x7f800000) *alarm.place = alarm.number;
    return __uint_as_float(bits);
}

INLINE float nearest_code(float value) { return rintf(fminf(fmaxf(value, -8.0f), 7.0f)); }

// `lanes` threads, 32 at most, take each group of `size` weights, and write words of eight codes.
template <typename Keep>
INLINE void int4_groups(const Weight* weights, Index groups, int size, int lanes, int grid, unsigned* codes,
                        Alarm alarm, Keep keep) {
    const Index group = thread_index() >> (31 - __clz(lanes));
    const int first = (threadIdx.x & (lanes - 1)) * 8, end = group < groups ? size : 0;
    weights += group * size;
    float amax = 0.0f, high = 0.0f, low = 0.0f, values[8];
    for (int at = first; at < end; at += lanes * 8) {
        read_eight(weights + at, 8, values);
        amax = fmaxf(amax, largest_of(values, alarm));
        if (grid == MIN_MAX_ASYMMETRIC)
            for (int i = 0; i < 8; i++) high = fmaxf(high, values[i]), low = fminf(low, values[i]);
    }
    amax = max_across(lanes, amax);

    float scale = grid == RTN ? fmaxf(amax * (1.0f / 7.0f), 1e-5f) : rounded(amax / 7.5f), zero = 0.0f;
    if (grid == MIN_MAX_ASYMMETRIC) {
        high = max_across(lanes, high), low = -max_across(lanes, -low);
        scale = rounded(rounded(high - low) / 15.0f);
        zero = rounded(-8.0f - rounded(low / scale));
        zero = zero == zero ? nearest_code(zero) : 0.0f;
    }
    if (scale == 0.0f) scale = EPSILON;

    for (int at = first; at < end; at += lanes * 8) {
        if (size > lanes * 8) read_eight(weights + at, 8, values);
        unsigned word = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float steps = values[i] / scale;
            word |= (unsigned)(nearest_code(grid == RTN ? steps : rounded(rounded(steps) + zero)) + 8.0f) << 4 * i;
        }
        codes[(group * size + at) / 8] = word;
    }
    if (first == 0 && group < groups) keep(group, scale, zero);
}

KERNEL encode_int4(const Weight* weights COUNT(groups * size), Index groups, int size, int lanes, int grid,
                   unsigned* codes COUNT(groups * size / 8), float* scales COUNT(groups),
                   unsigned char* zeros COUNT(groups), unsigned* not_finite COUNT(1))
    REQUIRES(size % 8 == 0, 0 < lanes, 32 % lanes == 0) {
    int4_groups(weights, groups, size, lanes, grid, codes, {not_finite, 1}, [&](Index group, float scale, float zero) {
        scales[group] = rounded(scale), zeros[group] = (unsigned char)(zero + 8.0f);
    });
}

// Clamps to 448 and rounds to nearest even.
INLINE unsigned e4m3(float value) {
    const float size = fminf(fabsf(value), 448.0f);
    const unsigned bits = __float_as_uint(size);
    const unsigned normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    return (__float_as_uint(value) >> 24 & 0x80) | (size < 0x1p-6f ? (unsigned)rintf(size * 512.0f) : normal);
}

INLINE unsigned e4m3_pair(float even, float odd) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(odd), "f"(even));
    return pair;
#else
    return e4m3(even) | e4m3(odd) << 8;
#endif
}

// The codes of eight values, or of as many as are `left`.
INLINE void store_e4m3(unsigned char* to, Index left, const float (&values)[8]) {
    unsigned long long codes = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) codes |= (unsigned long long)e4m3_pair(values[2 * i], values[2 * i + 1]) << 16 * i;
    if (left >= 8 && (Index)to % 8 == 0) return void(*(unsigned long long*)to = codes);
    for (int i = 0; i < 8 && i < left; i++) to[i] = (unsigned char)(codes >> 8 * i);
}

// Eight E2M1 codes in a word. Adding 2^22 times its power of two leaves a magnitude in halves of that.
INLINE unsigned e2m1_word(const float (&values)[8]) {
    unsigned word = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const float size = fminf(fabsf(values[i]), 6.0f);
        const unsigned power = max(__float_as_uint(size) & 0x7f800000, 127u << 23);
        const unsigned halves = __float_as_uint(size + __uint_as_float(power + (22 << 23)));
        word |= (((halves + (power >> 22) - (127 << 1)) & 7) | (__float_as_uint(values[i]) >> 28 & 8)) << 4 * i;
    }
    return word;
}

// Triton's quotient, which may be off by a bit or two.
INLINE float rough_quotient(float a, float b) {
    float quotient;
    asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
    return quotient;
}

INLINE float fp8_scale(int kind, float amax) {
    if (kind == BY_RECIPROCAL) return rough_quotient(fmaxf(amax, 1e-10f), 448.0f);
    if (kind == AMAX) return fmaxf(amax, as_stored(1e-12f)) * (1.0f / 448.0f);
    return __uint_as_float((__float_as_uint(fmaxf(amax, 1e-4f) / 448.0f) + 0x7fffff) & 0xff800000);
}

// A block of threads takes a block of weights, and returns its scale. That is `given` if GIVEN.
INLINE float fp8_block(const Weight* weights, Index rows, Index columns, Index block_rows, Index block_columns,
                       int kind, float given, bool round_quotient, unsigned char* codes, Alarm alarm) {
    const unsigned across = (columns + block_columns - 1) / block_columns;
    const Index top = blockIdx.x / across * block_rows, left = blockIdx.x % across * block_columns;
    const unsigned width = min(block_columns, columns - left), eights = (width + 7) / 8;
    const unsigned count = min(block_rows, rows - top) * eights;
    auto place = [&](unsigned i) { return (top + i / eights) * columns + left + i % eights * 8; };

    float amax = 0.0f, values[8];
    for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
        read_eight(weights + place(i), width - i % eights * 8, values);
        amax = fmaxf(amax, largest_of(values, alarm));
    }
    const float scale = kind == GIVEN ? given : fp8_scale(kind, max_across(blockDim.x, amax));
    const float reciprocal = rough_quotient(1.0f, scale);
    for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
        read_eight(weights + place(i), width - i % eights * 8, values);
#pragma unroll
        for (int j = 0; j < 8; j++) {
            values[j] = kind == BY_RECIPROCAL ? values[j] * reciprocal : values[j] / scale;
            if (round_quotient) values[j] = rounded(values[j]);
        }
        store_e4m3(codes + place(i), width - i % eights * 8, values);
    }
    return scale;
}

KERNEL encode_fp8(const Weight* weights COUNT(rows * columns), Index rows, Index columns, Index block_rows,
                  Index block_columns, int kind, float given, int round_quotient,
                  unsigned char* codes COUNT(rows * columns), float* scales COUNT(gridDim.x),
                  unsigned* not_finite COUNT(1))
    REQUIRES(0 < block_rows * block_columns, block_rows * block_columns < 2147483648, block_rows <= rows,
             block_columns <= columns) {
    const float scale = fp8_block(weights, rows, columns, block_rows, block_columns, kind, given, round_quotient,
                                  codes, {not_finite, 1});
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
}

// Matrices of one shape, as `Parameters` in src/device/cuda/batches.rs. `blockIdx.y` is the matrix.
// Each kind of result lies end to end for all of them.
struct Batch {
    const Weight* weights[64];
    unsigned char* codes;
    void* scales;
    float* global_scales;
    // For each matrix, the largest magnitude of those with which it shares a scale.
    const float* amaxes;
    unsigned* not_finite;
    Index first_number, rows, columns, block_rows, block_columns, lanes, kind;

    INLINE Index elements() const { return rows * columns; }
    INLINE Alarm alarm() const { return {not_finite, (unsigned)first_number + blockIdx.y}; }
};

KERNEL batch_int4(const Batch batch) {
    const Index groups = batch.elements() / batch.block_columns;
    Weight* scales = (Weight*)batch.scales + blockIdx.y * groups;
    unsigned* codes = (unsigned*)batch.codes + blockIdx.y * (batch.elements() / 8);
    int4_groups(batch.weights[blockIdx.y], groups, batch.block_columns, batch.lanes, batch.kind, codes, batch.alarm(),
                [&](Index group, float scale, float) { write(scales + group, scale); });
}

KERNEL batch_fp8(const Batch batch) {
    const float scale = fp8_block(batch.weights[blockIdx.y], batch.rows, batch.columns, batch.block_rows,
                                  batch.block_columns, batch.kind, 0.0f, false,
                                  batch.codes + blockIdx.y * batch.elements(), batch.alarm());
    if (threadIdx.x == 0) ((float*)batch.scales)[(Index)blockIdx.y * gridDim.x + blockIdx.x] = scale;
}

// One scale for the matrix. slime divides in the weights' type, which float16 does only for a scale that it holds.
KERNEL batch_fp8_tensor(const Batch batch) {
    const float scale = fp8_scale(batch.kind, batch.amaxes[blockIdx.y]);
    const bool narrow = BF16 || scale >= 0x1p-14f;
    fp8_block(batch.weights[blockIdx.y], batch.rows, batch.columns, batch.block_rows, batch.block_columns, GIVEN,
              narrow ? rounded(scale) : scale, narrow, batch.codes + blockIdx.y * batch.elements(), batch.alarm());
    if (thread_index() == 0) ((float*)batch.scales)[blockIdx.y] = scale;
}

// A thread's eight weights of a batch, and the largest magnitude of their group, which `lanes` threads share.
struct Share {
    float values[8], amax;
    // Its first element among those of the whole batch, or -1 beyond the matrix.
    Index at;
};

INLINE Share share_of(const Weight* weights, Index elements, int lanes, Alarm alarm) {
    Share share;
    const Index at = thread_index() * 8;
    read_eight(weights + at, elements - at, share.values);
    share.amax = max_across(lanes, largest_of(share.values, alarm));
    share.at = at < elements ? blockIdx.y * elements + at : -1;
    return share;
}

KERNEL batch_mx(const Batch batch) {
    auto [values, amax, at] = share_of(batch.weights[blockIdx.y], batch.elements(), 4, batch.alarm());
    if (at < 0) return;
    const int headroom = batch.kind == NEAREST_FP4 ? 2 : 8;
    const int nearest = min(max((int)((__float_as_uint(amax) + (1 << 21)) >> 23) - headroom, 0), 253);
    const bool covers = batch.kind == COVERING_FP8;
    const int exponent = covers ? __float_as_uint(fp8_scale(POWER_OF_TWO, amax)) >> 23 : nearest;
    // compressed-tensors adds a zero point of 0, which takes the sign from -0.
    for (float& value : values) value = value * __uint_as_float((254 - exponent) << 23) + (covers ? -0.0f : 0.0f);
    if (batch.kind == NEAREST_FP4) ((unsigned*)batch.codes)[at / 8] = e2m1_word(values);
    else store_e4m3(batch.codes + at, 8, values);
    if (at % 32 == 0) ((unsigned char*)batch.scales)[at / 32] = exponent;
}

KERNEL batch_nvfp4(const Batch batch) {
    auto [values, amax, at] = share_of(batch.weights[blockIdx.y], batch.elements(), 2, batch.alarm());
    if (at < 0) return;
    const float largest = batch.amaxes[blockIdx.y];
    float global = rounded(rounded(1.0f / largest) * 2688.0f);
    if (!(global < INFINITE)) global = 2688.0f / largest;
    if (!(global < INFINITE)) global = 1.0f;
    unsigned code = e4m3(global * rounded(amax / 6.0f));
    if (code == 0) code = 0x20;
    const float step = (code < 8 ? code * 0x1p-9f : __uint_as_float((code << 20) + (120 << 23))) / global;
    for (float& value : values) value = value / step + 0.0f;
    ((unsigned*)batch.codes)[at / 8] = e2m1_word(values);
    if (at % 16 == 0) ((unsigned char*)batch.scales)[at / 16] = code;
    if (thread_index() == 0) batch.global_scales[blockIdx.y] = global;
}
