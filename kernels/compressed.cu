// Compressed attention, apart from its products. src/device/compressed.rs has the arithmetic.
#include "matrix.cuh"

// A thread for each column of each entry. Rows are `values + scores`, each `width` wide.
KERNEL pool(const Element* x COUNT(sequences * length * 2 * width),
            Element* out COUNT(sequences * (length / ratio) * size), Index sequences, int length, int ratio, int size,
            int width, const float* bias COUNT(ratio * width))
    REQUIRES(0 < size, size <= width, ratio <= length) {
    const int each = length / ratio, column = thread_index() % size;
    const Index entry = thread_index() / size;
    if (entry >= sequences * each) return;
    x += (entry / each * length + entry % each * ratio) * 2 * width;
    // The run before lies at negative places.
    const int first = width > size && entry % each > 0 ? -ratio : 0;
    auto column_of = [&](int place) { return place < 0 ? column : width - size + column; };
    auto score = [&](int place) {
        const int at = column_of(place);
        return widen(x[(Index)(2 * place + 1) * width + at]) + bias[(place + ratio) % ratio * width + at];
    };
    float top = -INFINITE, total = 0.0f, sum = 0.0f;
    for (int place = first; place < ratio; place++) top = fmaxf(top, score(place));
    for (int place = first; place < ratio; place++) {
        const float share = expf(score(place) - top);
        total += share;
        sum = fmaf(share, widen(x[(Index)2 * place * width + column_of(place)]), sum);
    }
    store(out + thread_index(), sum / total);
}

// A warp for each row of scores, which are [queries, heads, stride]. A row has `tokens` tokens from
// `first_token` on, and from the column `gap` on `entries` entries. `selected` has a row of `each` for each query.
KERNEL softmax(const float* scores COUNT(queries * heads * stride), Element* out COUNT(queries * heads * stride),
               int queries, int heads, int stride, int first_query, int first_token, int tokens, int gap, int entries,
               int ratio, float scale, int window, const float* sinks COUNT(heads),
               const Element* selected COUNT_OR_NULL(queries * each), int each)
    REQUIRES(tokens <= gap, gap + entries <= stride, entries <= each, 0 < ratio) {
    const Index row = thread_index() / 32;
    if (row >= (Index)queries * heads) return;
    const int lane = threadIdx.x % 32, query = row / heads, position = first_query + query, end = gap + entries;
    scores += row * stride, out += row * stride;
    auto score = [&](int column) {
        const int distance = position - first_token - column, entry = column - gap;
        const bool seen = entry < 0 ? column < tokens && 0 <= distance && distance < window
                                    : entry < (position + 1) / ratio &&
                                          (!selected || widen(selected[(Index)query * each + entry]) != 0.0f);
        return seen ? scores[column] * scale : -INFINITE;
    };
    const float sink = sinks[row % heads];
    float top = sink, total = 0.0f;
    for (int column = lane; column < end; column += 32) top = fmaxf(top, score(column));
    top = max_across(32, top);
    for (int column = lane; column < end; column += 32) total += expf(score(column) - top);
    total = sum_across(32, total) + expf(sink - top);
    for (int column = lane; column < end; column += 32) store(out + column, expf(score(column) - top) / total);
}
