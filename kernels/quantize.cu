// INT4 and FP8 encoders. Every rounding is the CPU's, so the bytes are the same.
// The weights are bfloat16 if BF16, float16 if F16, and otherwise float32.
#include "matrix.cuh"

#if F16
typedef Half Weight;
INLINE float read(Weight weight) { return half_to_float(weight); }
INLINE float rounded(float value) { return half_to_float(float_to_half(value)); }
#else
typedef Element Weight;
INLINE float read(Weight weight) { return widen(weight); }
INLINE float rounded(float value) { return as_stored(value); }
#endif

constexpr float EPSILON = BF16 ? 0x1p-7f : F16 ? 0x1p-10f : 0x1p-23f;

// In the order of `Int4Grid` and `Fp8Scale` in Rust.
enum Grid { RTN, MIN_MAX, MIN_MAX_ASYMMETRIC };
enum Scale { AMAX, POWER_OF_TWO, GIVEN };

INLINE float read_finite(Weight weight, unsigned* not_finite) {
    const float value = read(weight);
    if (!(fabsf(value) < INFINITE)) atomicOr(not_finite, 1u);
    return value;
}

INLINE float nearest_code(float value) { return rintf(fminf(fmaxf(value, -8.0f), 7.0f)); }

// `lanes` threads, 32 at most, take each group of `size` weights, and write words of eight codes.
KERNEL encode_int4(const Weight* weights COUNT(groups * size), Index groups, int size, int lanes, int grid,
                   unsigned* codes COUNT(groups * size / 8), float* scales COUNT(groups),
                   unsigned char* zeros COUNT(groups), unsigned* not_finite COUNT(1))
    REQUIRES(size % 8 == 0, 0 < lanes, lanes <= 32) {
    const Index group = thread_index() / lanes;
    const int first = threadIdx.x % lanes * 8, end = group < groups ? size : 0;
    weights += group * size;
    float high = 0.0f, low = 0.0f;
    for (int at = first; at < end; at += lanes * 8)
        for (int i = 0; i < 8; i++) {
            const float value = read_finite(weights[at + i], not_finite);
            high = fmaxf(high, value), low = fminf(low, value);
        }
    high = max_across(lanes, high), low = -max_across(lanes, -low);

    const float amax = fmaxf(high, -low);
    float scale = grid == RTN ? fmaxf(amax * (1.0f / 7.0f), 1e-5f) : rounded(amax / 7.5f), zero = 0.0f;
    if (grid == MIN_MAX_ASYMMETRIC) {
        scale = rounded(rounded(high - low) / 15.0f);
        zero = rounded(-8.0f - rounded(low / scale));
        zero = zero == zero ? nearest_code(zero) : 0.0f;
    }
    if (scale == 0.0f) scale = EPSILON;

    for (int at = first; at < end; at += lanes * 8) {
        unsigned word = 0;
        for (int i = 0; i < 8; i++) {
            const float steps = read(weights[at + i]) / scale;
            word |= (unsigned)(nearest_code(grid == RTN ? steps : rounded(rounded(steps) + zero)) + 8.0f) << 4 * i;
        }
        codes[(group * size + at) / 8] = word;
    }
    if (first == 0 && group < groups) scales[group] = rounded(scale), zeros[group] = (unsigned char)(zero + 8.0f);
}

// Clamps to 448 and rounds to nearest even. The instruction for this needs sm_89.
INLINE unsigned char e4m3(float value) {
    const float size = fminf(fabsf(value), 448.0f);
    const unsigned bits = __float_as_uint(size);
    const unsigned normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    return (__float_as_uint(value) >> 24 & 0x80) | (size < 0x1p-6f ? (unsigned)rintf(size * 512.0f) : normal);
}

// A block of threads for each block of weights. `given` is the divisor if GIVEN, and the least amax otherwise.
KERNEL encode_fp8(const Weight* weights COUNT(rows * columns), Index rows, Index columns, Index block_rows,
                  Index block_columns, int kind, float given, int round_quotient,
                  unsigned char* codes COUNT(rows * columns), float* scales COUNT(gridDim.x),
                  unsigned* not_finite COUNT(1))
    REQUIRES(0 < block_rows * block_columns, block_rows <= rows, block_columns <= columns) {
    const Index across = (columns + block_columns - 1) / block_columns;
    const Index top = blockIdx.x / across * block_rows, left = blockIdx.x % across * block_columns;
    const Index width = min(block_columns, columns - left), count = min(block_rows, rows - top) * width;
    auto place = [&](Index i) { return (top + i / width) * columns + left + i % width; };

    float amax = given;
    for (Index i = threadIdx.x; i < count; i += blockDim.x)
        amax = fmaxf(amax, fabsf(read_finite(weights[place(i)], not_finite)));
    amax = max_across(blockDim.x, amax);

    float scale = kind == GIVEN ? given : amax * (1.0f / 448.0f);
    if (kind == POWER_OF_TWO) scale = __uint_as_float((__float_as_uint(amax / 448.0f) + 0x7fffff) & 0xff800000);
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
    for (Index i = threadIdx.x; i < count; i += blockDim.x) {
        const float quotient = read(weights[place(i)]) / scale;
        codes[place(i)] = e4m3(round_quotient ? rounded(quotient) : quotient);
    }
}
