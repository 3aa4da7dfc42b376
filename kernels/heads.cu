// Q/K RMSNorm, RoPE and KV packing in one pass over a packed projection.
//
// KEY_SIZE, VALUE_SIZE, START (of the rotated part) and every head's place are multiples of 8, and so is
// PAIRS, or 2 * PAIRS if INTERLEAVED. NORMED is 0 or 1. LANES threads share a head, eight elements each.
// A warp takes BATCH heads of one kind, for 32 / LANES tokens, so it reads its angles and scales once.
#include "matrix.cuh"

constexpr int TOKENS = 32 / LANES;

struct Angles {
    float cosines[8], sines[8];
    bool turned;
    int partner;  // The lane with the other halves of the pairs.
};

INLINE Angles read_angles(const float* table, int column) {
    Angles angles = {};
    const int at = column - START;
    angles.turned = at >= 0 && at < 2 * PAIRS;
    angles.partner = threadIdx.x % 32;
    if (!angles.turned) return angles;
    float read[2][8];
    if (INTERLEAVED) {
        load_aligned(table + at, read[0]);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            angles.cosines[i] = read[0][i & ~1];
            angles.sines[i] = i % 2 ? read[0][i] : -read[0][i | 1];
        }
    } else {
        const bool first = at < PAIRS;
        angles.partner += first ? PAIRS / 8 : -(PAIRS / 8);
        table += 2 * (first ? at : at - PAIRS);
        load_aligned(table, read[0]);
        load_aligned(table + 8, read[1]);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            angles.cosines[i] = read[i / 4][i % 4 * 2];
            angles.sines[i] = first ? -read[i / 4][i % 4 * 2 + 1] : read[i / 4][i % 4 * 2 + 1];
        }
    }
    return angles;
}

// `starts` holds the columns of the query heads and then of the key heads, and `value_starts` those of the values.
// A row of `keys_values` holds each head's key and then its value.
KERNEL __launch_bounds__(128)
    pack_heads(const Element* __restrict__ x COUNT(rows * columns), int rows, int columns,
               const unsigned* __restrict__ starts COUNT(query_heads + key_heads),
               const unsigned* __restrict__ value_starts COUNT((0 < VALUE_SIZE) * key_heads), int query_heads,
               int key_heads, const float* __restrict__ query_scale COUNT(NORMED * KEY_SIZE), float query_epsilon,
               const float* __restrict__ key_scale COUNT(NORMED * KEY_SIZE), float key_epsilon,
               const float* __restrict__ table COUNT(length * PAIRS * 2), int length,
               Element* __restrict__ queries COUNT(rows * query_heads * KEY_SIZE),
               Element* __restrict__ keys_values COUNT(rows * key_heads * (KEY_SIZE + VALUE_SIZE)))
    REQUIRES(starts.max + KEY_SIZE <= columns, value_starts.max + VALUE_SIZE <= columns, 0 < query_heads * length,
             KEY_SIZE % 8 == 0, VALUE_SIZE % 8 == 0, START % 8 == 0, (1 + INTERLEAVED) * PAIRS % 8 == 0) {
    const unsigned query_batches = (query_heads + BATCH - 1) / BATCH, key_batches = (key_heads + BATCH - 1) / BATCH;
    const unsigned batches = query_batches + (VALUE_SIZE ? 2 : 1) * key_batches;
    const unsigned warp = blockIdx.x * 4 + threadIdx.x / 32, batch = warp % batches;
    const unsigned row = warp / batches * TOKENS + threadIdx.x % 32 / LANES;
    const int column = threadIdx.x % LANES * 8;

    const bool is_query = batch < query_batches, is_value = batch >= query_batches + key_batches;
    const int first = BATCH * (is_query ? batch : batch - query_batches - (is_value ? key_batches : 0));
    const int heads = is_query ? query_heads : key_heads, step = KEY_SIZE + (is_query ? 0 : VALUE_SIZE);
    const bool active = row < rows && column < (is_value ? VALUE_SIZE : KEY_SIZE);
    const unsigned* own_starts = (is_value ? value_starts : starts + (is_query ? 0 : query_heads)) + first;
    x += (Index)row * columns + column;
    Element* out = is_query ? queries : keys_values + (is_value ? KEY_SIZE : 0);
    out += ((Index)row * heads + first) * step + column;

    // All loads are under way before the first is needed.
    Eight<Element> loaded[BATCH] = {};
#pragma unroll
    for (int head = 0; head < BATCH; head++)
        if (active && first + head < heads) loaded[head] = *(const Eight<Element>*)(x + own_starts[head]);

    if (is_value) {
#pragma unroll
        for (int head = 0; head < BATCH; head++)
            if (active && first + head < heads) *(Eight<Element>*)(out + head * step) = loaded[head];
        return;
    }

    float scales[8] = {};
    if (NORMED && active) load_aligned((is_query ? query_scale : key_scale) + column, scales);
    const Angles angles = read_angles(table + (Index)(row % length) * 2 * PAIRS, column);
#pragma unroll
    for (int head = 0; head < BATCH; head++) {
        float values[8], partners[8];
        unpack(loaded[head], values);
        if (NORMED) {
            const float squares = sum_across(LANES, add_squares(0.0f, values));
            const float factor = inverse_rms(squares, KEY_SIZE, is_query ? query_epsilon : key_epsilon);
#pragma unroll
            for (int i = 0; i < 8; i++) values[i] = as_stored(values[i] * factor * scales[i]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            partners[i] = INTERLEAVED ? values[i ^ 1] : __shfl_sync(WARP, values[i], angles.partner);
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (angles.turned) values[i] = turn(values[i], partners[i], angles.cosines[i], angles.sines[i]);
        if (active && first + head < heads) store_aligned(out + head * step, values);
    }
}
