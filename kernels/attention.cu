// Attention in bf16 on the tensor cores, with a running softmax, so that no score reaches memory.
//
// KEY_SIZE and VALUE_SIZE are multiples of 16. A block takes 64 * STRIPS queries of one head, and a
// warp STRIPS strips of 16. Values arrive while the keys are in use, and the next keys while the values are.
#include "tiles.cuh"

constexpr int QUERIES = 64 * STRIPS, KEYS = 64;
constexpr float LOG2_E = 1.44269504f;

// `scale` is positive, and a `cap` of 0 stands for none.
// It is causal unless RANGED. Then `ranges` has each position's first key and the end of its keys. After
// those come two such pairs for each block of queries: the keys that any of them sees, and those that all see.
// Blocks run over heads and sequences along x, and the longest rows come first.
KERNEL __launch_bounds__(THREADS)
    attend(const Half* __restrict__ queries COUNT(gridDim.x * length * KEY_SIZE),
           const Half* __restrict__ keys_values
               COUNT(gridDim.x / query_heads * length * key_heads * (KEY_SIZE + VALUE_SIZE)),
           Half* __restrict__ out COUNT(gridDim.x * length * VALUE_SIZE), int query_heads, int key_heads, int length,
           float scale, float cap, int window, const float* sinks COUNT_OR_NULL(query_heads),
           const unsigned* __restrict__ ranges COUNT(RANGED * (2 * length + 4 * gridDim.y)))
    REQUIRES(blockDim.x == 128, gridDim.x % query_heads == 0, query_heads % key_heads == 0,
             (gridDim.y - 1) * 64 * STRIPS < length, KEY_SIZE % 16 == 0, VALUE_SIZE % 16 == 0, 0 < window,
             ranges.max <= length) {
    DYNAMIC_SHARED(shared);
    const Tile<QUERIES, KEY_SIZE> query_tile = {shared_address(shared)};
    const Tile<KEYS, KEY_SIZE> key_tile = {query_tile.address + query_tile.BYTES};
    const Tile<KEYS, VALUE_SIZE> value_tile = {key_tile.address + key_tile.BYTES};

    const int head = blockIdx.x % query_heads, lane = threadIdx.x % 32;
    const Index first_row = (Index)(blockIdx.x / query_heads) * length;
    const int first_query = (gridDim.y - 1 - blockIdx.y) * QUERIES, warp_row = threadIdx.x / 32 * 16 * STRIPS;
    const int stride = key_heads * (KEY_SIZE + VALUE_SIZE);
    keys_values += first_row * stride + head / (query_heads / key_heads) * (KEY_SIZE + VALUE_SIZE);
    const unsigned* of_block = ranges + 2 * length + first_query / QUERIES * 4;
    const int begin = (RANGED ? (int)of_block[0] : max(first_query - window + 1, 0)) / KEYS * KEYS;
    const int end = RANGED ? (int)of_block[1] : min(first_query + QUERIES, length);

    queries += ((first_row + first_query) * query_heads + head) * KEY_SIZE;
    query_tile.fetch(queries, query_heads * KEY_SIZE, length - first_query);
    key_tile.fetch(keys_values + (Index)begin * stride, stride, length - begin);
    commit_copies();

    // For each of a lane's rows: the largest score so far, in powers of two, and the lane's part of the
    // denominator. A finite start keeps a row that has seen no key yet clear of NaN.
    float sums[STRIPS][VALUE_SIZE / 8][4] = {}, tops[STRIPS][2], totals[STRIPS][2];
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; i++) {
        tops[i / 2][i % 2] = sinks ? fmaxf(sinks[head] * LOG2_E, -1e30f) : -1e30f;
        totals[i / 2][i % 2] = sinks && lane % 4 == 0 ? 1.0f : 0.0f;
    }
    // With a cap, a score is first replaced by its tanh, and the cap then takes the place of the scale.
    const float squeeze = cap > 0.0f ? scale / cap : 0.0f;
    scale = (cap > 0.0f ? cap : scale) * LOG2_E;

    for (int first_key = begin; first_key < end; first_key += KEYS) {
        await_copies<0>();
        __syncthreads();
        value_tile.fetch(keys_values + (Index)first_key * stride + KEY_SIZE, stride, length - first_key);
        commit_copies();

        float scores[STRIPS][KEYS / 8][4] = {};
#pragma unroll
        for (int depth = 0; depth < KEY_SIZE; depth += 16) {
            unsigned query[STRIPS][4], key[4];
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) query_tile.left(query[strip], warp_row + 16 * strip, depth);
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2) {
                key_tile.right_transposed(key, 8 * n, depth);
#pragma unroll
                for (int strip = 0; strip < STRIPS; strip++) {
                    multiply_add(scores[strip][n], query[strip], key[0], key[1]);
                    multiply_add(scores[strip][n + 1], query[strip], key[2], key[3]);
                }
            }
        }

        await_copies<0>();
        __syncthreads();
        if (const int next = first_key + KEYS; next < end) {
            key_tile.fetch(keys_values + (Index)next * stride, stride, length - next);
            commit_copies();
        }

        if (cap > 0.0f) {
#pragma unroll
            for (int i = 0; i < STRIPS * KEYS / 2; i++) {
                float& score = scores[i / (KEYS / 2)][i / 4 % (KEYS / 8)][i % 4];
                score = tanhf(score * squeeze);
            }
        }

        const int ahead = first_query + warp_row - first_key;
        if (RANGED && (first_key < (int)of_block[2] || first_key + KEYS > (int)of_block[3])) {
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; i++) {
                const unsigned* own = ranges + 2 * min(first_query + warp_row + 8 * i + lane / 4, length - 1);
                const unsigned first = first_key + lane % 4 * 2 - own[0], count = own[1] - own[0];
#pragma unroll
                for (int j = 0; j < KEYS / 4; j++)
                    if (first + j / 2 * 8 + j % 2 >= count) scores[i / 2][j / 2][i % 2 * 2 + j % 2] = -INFINITE;
            }
        }
        if (!RANGED && (ahead < KEYS - 1 || ahead + 16 * STRIPS > window)) {
#pragma unroll
            for (int i = 0; i < STRIPS * KEYS / 2; i++) {
                const int strip = i / (KEYS / 2), n = i / 4 % (KEYS / 8), part = i % 4;
                const int distance = ahead + 16 * strip + lane / 4 + part / 2 * 8 - (8 * n + lane % 4 * 2 + part % 2);
                if ((unsigned)distance >= (unsigned)window) scores[strip][n][part] = -INFINITE;
            }
        }

#pragma unroll
        for (int i = 0; i < 2 * STRIPS; i++) {
            const int strip = i / 2, half = i % 2;
            float top = -INFINITE;
#pragma unroll
            for (int j = 0; j < KEYS / 4; j++) top = fmaxf(top, scores[strip][j / 2][2 * half + j % 2]);
            top = fmaxf(max_across(4, top) * scale, tops[strip][half]);
            const float shrink = fast_exp2(tops[strip][half] - top);
            tops[strip][half] = top;
            totals[strip][half] *= shrink;
#pragma unroll
            for (int j = 0; j < VALUE_SIZE / 4; j++) sums[strip][j / 2][2 * half + j % 2] *= shrink;
#pragma unroll
            for (int j = 0; j < KEYS / 4; j++) {
                float& score = scores[strip][j / 2][2 * half + j % 2];
                score = fast_exp2(fmaf(score, scale, -top));
                totals[strip][half] += score;
            }
        }

#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
            // Two neighbouring results lie in the lanes just as one left operand does.
            unsigned weights[STRIPS][4], value[4];
#pragma unroll
            for (int i = 0; i < 4 * STRIPS; i++) {
                const float(&four)[4] = scores[i / 4][n + i / 2 % 2];
                weights[i / 4][i % 4] = pack_bf16(four[i % 2 * 2], four[i % 2 * 2 + 1]);
            }
#pragma unroll
            for (int column = 0; column < VALUE_SIZE / 8; column += 2) {
                value_tile.right(value, 8 * n, 8 * column);
#pragma unroll
                for (int strip = 0; strip < STRIPS; strip++) {
                    multiply_add(sums[strip][column], weights[strip], value[0], value[1]);
                    multiply_add(sums[strip][column + 1], weights[strip], value[2], value[3]);
                }
            }
        }
    }

#pragma unroll
    for (int i = 0; i < 2 * STRIPS; i++) {
        const int strip = i / 2, half = i % 2, query = first_query + warp_row + 8 * i + lane / 4;
        const float total = sum_across(4, totals[strip][half]), factor = total == 0.0f ? 0.0f : 1.0f / total;
        if (query >= length) continue;
        unsigned* pairs = (unsigned*)(out + ((first_row + query) * query_heads + head) * VALUE_SIZE) + lane % 4;
#pragma unroll
        for (int column = 0; column < VALUE_SIZE / 8; column++) {
            const float(&four)[4] = sums[strip][column];
            pairs[4 * column] = pack_bf16(four[2 * half] * factor, four[2 * half + 1] * factor);
        }
    }
}
