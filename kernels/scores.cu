// What follows a product of queries and keys. Scores are f32 [heads, queries, stride] for a band of
// one sequence: queries from `first_query` on, and `keys` keys from `first_key` on.
#include "matrix.cuh"

// A warp for each row of scores. `selected` has a row of `length` for each query of the band.
// A `cap` of 0 stands for none. `ranges` has each position's first key and the end of its keys, unless
// attention is causal.
KERNEL softmax(const float* scores COUNT(heads * queries * stride), Element* out COUNT(heads * queries * stride),
               int heads, int queries, int keys, int stride, int first_query, int first_key, float scale, float cap,
               int window, const float* sinks COUNT_OR_NULL(heads),
               const Element* selected COUNT_OR_NULL(queries * length),
               const unsigned* ranges COUNT_OR_NULL(2 * length), int length)
    REQUIRES(keys <= stride, first_query + queries <= length, first_key + keys <= length) {
    const Index row = thread_index() / 32;
    if (row >= (Index)heads * queries) return;
    const int lane = threadIdx.x % 32, query = row % queries, own = first_query + query;
    const int begin = max((ranges ? (int)ranges[2 * own] : own + 1 - window) - first_key, 0);
    const int end = min((ranges ? (int)ranges[2 * own + 1] : own + 1) - first_key, keys);
    scores += row * stride, out += row * stride;
    auto score = [&](int key) {
        const bool near = begin <= key && key < end;
        const bool seen = near && (!selected || widen(selected[(Index)query * length + first_key + key]) != 0.0f);
        if (!seen) return -INFINITE;
        return cap > 0.0f ? cap * tanhf(scores[key] * scale / cap) : scores[key] * scale;
    };
    const float sink = sinks ? sinks[row / queries] : -INFINITE;
    float top = sink, total = 0.0f;
    for (int key = lane; key < end; key += 32) top = fmaxf(top, score(key));
    top = max_across(32, top);
    for (int key = lane; key < end; key += 32) total += expf(score(key) - top);
    total = sum_across(32, total) + expf(sink - top);
    for (int key = lane; key < keys; key += 32) store(out + key, begin < end ? expf(score(key) - top) / total : 0.0f);
}

// Larger for a better key: the higher score, and then the earlier key. No two are equal.
INLINE unsigned long long merit(float score, int key) {
    return (unsigned long long)rank(score) << 32 | ~(unsigned)key;
}

// A block for each query, whose keys start at 0 and each stand for `ratio` tokens. Head 0's scores make room
// for the weighted sums.
KERNEL select_keys(float* scores COUNT(heads * queries * stride), const Element* weights COUNT(queries * heads),
                   Element* out COUNT(queries * length), int heads, int queries, int stride, int first_query, int ratio,
                   int keep, int length)
    REQUIRES(gridDim.x <= queries, (first_query + queries) / ratio <= stride, 0 < heads) {
    const int query = blockIdx.x, keys = (first_query + query + 1) / ratio;
    scores += (Index)query * stride, weights += (Index)query * heads, out += (Index)query * length;
    for (int key = threadIdx.x; key < keys; key += blockDim.x) {
        float sum = 0.0f;
        for (int head = 0; head < heads; head++)
            sum += widen(weights[head]) * fmaxf(scores[(Index)head * queries * stride + key], 0.0f);
        scores[key] = sum;
    }
    // The merit of the last key to keep, found bit by bit. A thread reads only sums that it wrote.
    unsigned long long least = 0;
    for (int bit = 63; bit >= 0 && keys > keep; bit--) {
        const unsigned long long trial = least | 1ull << bit;
        int count = 0;
        for (int key = threadIdx.x; key < keys; key += blockDim.x) count += merit(scores[key], key) >= trial;
        if (sum_across(blockDim.x, (float)count) >= (float)keep) least = trial;
    }
    for (int key = threadIdx.x; key < length; key += blockDim.x)
        store(out + key, key < keys && merit(scores[key], key) >= least ? 1.0f : 0.0f);
}
