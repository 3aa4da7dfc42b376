// Norms, modulation, RoPE and selections, on row-major matrices of any width.
#include "matrix.cuh"

struct Moments {
    float mean, inverse_rms;
};

// Of a run of `size` elements, of which this thread takes every `lanes`-th eight from `first` to `end`.
INLINE Moments moments(const Element* x, int size, int lanes, int first, int end, bool centred, float epsilon) {
    float values[8], mean = 0.0f, squares = 0.0f;
    if (centred) {
        for (int at = first; at < end; at += lanes * 8) {
            load_eight(x + at, size - at, values);
#pragma unroll
            for (int i = 0; i < 8; i++) mean += values[i];
        }
        mean = sum_across(lanes, mean) / (float)size;
    }
    for (int at = first; at < end; at += lanes * 8) {
        load_eight(x + at, size - at, values);
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = at + i < size ? values[i] - mean : 0.0f;
        squares = add_squares(squares, values);
    }
    return {mean, inverse_rms(sum_across(lanes, squares), size, epsilon)};
}

// `lanes` threads take each run of `size` elements. With a bias it is LayerNorm.
KERNEL normalize(const Element* x COUNT(runs * size), Element* out COUNT(runs * size), Index runs, int size, int lanes,
                 const float* scale COUNT(size), const float* bias COUNT_OR_NULL(size), float epsilon)
    REQUIRES(0 < lanes, lanes <= blockDim.x) {
    const Index run = thread_index() / lanes;
    const int first = threadIdx.x % lanes * 8, end = run < runs ? size : 0;
    x += run * size, out += run * size;
    const auto [mean, factor] = moments(x, size, lanes, first, end, bias, epsilon);
    for (int at = first; at < end; at += lanes * 8) {
        float values[8], terms[8];
        load_eight(x + at, size - at, values);
        load_eight(scale + at, size - at, terms);
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = (values[i] - mean) * factor * terms[i];
        if (bias) {
            load_eight(bias + at, size - at, terms);
#pragma unroll
            for (int i = 0; i < 8; i++) values[i] += terms[i];
        }
        store_eight(out + at, size - at, values);
    }
}

// A row's scales start at column `offset` of its entry of `table`, whose rows are `step` apart.
KERNEL modulated_norm(const Element* x COUNT(rows * size), Element* out COUNT(rows * size), Index rows, int size,
                      int lanes, const unsigned* entries COUNT(rows),
                      const Element* table COUNT((entries.max + 1) * step), int step, int offset, float epsilon)
    REQUIRES(0 < lanes, lanes <= blockDim.x, offset + size <= step) {
    const Index row = thread_index() / lanes;
    const int first = threadIdx.x % lanes * 8, end = row < rows ? size : 0;
    x += row * size, out += row * size;
    const auto [mean, factor] = moments(x, size, lanes, first, end, true, epsilon);
    for (int at = first; at < end; at += lanes * 8) {
        float values[8], scales[8];
        load_eight(x + at, size - at, values);
        load_eight(table + (Index)entries[row] * step + offset + at, size - at, scales);
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = (values[i] - mean) * factor * (1.0f + scales[i]);
        store_eight(out + at, size - at, values);
    }
}

// The gates are found as those scales are.
KERNEL add_gated(Element* x COUNT(rows * columns), const Element* change COUNT(rows * columns), Index rows,
                 int columns, const unsigned* entries COUNT(rows),
                 const Element* table COUNT((entries.max + 1) * step), int step, int offset)
    REQUIRES(0 < columns, offset + columns <= step) {
    const Place at = place(columns);
    if (at.row >= rows) return;
    float sums[8], changes[8], gates[8];
    load_eight(x + at.row * columns + at.column, at.left, sums);
    load_eight(change + at.row * columns + at.column, at.left, changes);
    load_eight(table + (Index)entries[at.row] * step + offset + at.column, at.left, gates);
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] = fmaf(tanhf(gates[i]), changes[i], sums[i]);
    store_eight(x + at.row * columns + at.column, at.left, sums);
}

// In place, a thread for each pair of each head.
KERNEL rotate(Element* x COUNT(rows * heads * size), Index rows, int heads, int size,
              const float* table COUNT(length * pairs * 2), int length, int start, int pairs, int interleaved)
    REQUIRES(start + 2 * pairs <= size, 0 < heads * pairs * length) {
    const Index head = thread_index() / pairs, row = head / heads;
    if (row >= rows) return;
    const int pair = thread_index() % pairs;
    Element* first = x + head * size + start + (interleaved ? 2 * pair : pair);
    Element* second = first + (interleaved ? 1 : pairs);
    const float* angle = table + (row % length * pairs + pair) * 2;
    const float a = widen(*first), b = widen(*second);
    store(first, turn(a, b, angle[0], -angle[1]));
    store(second, turn(b, a, angle[0], angle[1]));
}

// Picks beyond the columns of `x` are columns of `beside`.
KERNEL pick_columns(const Element* x COUNT(rows * x_columns), int x_columns,
                    const Element* beside COUNT(rows * beside_columns), int beside_columns,
                    const unsigned* picks COUNT(columns), Element* out COUNT(rows * columns), Index rows, int columns)
    REQUIRES(picks.max < x_columns + beside_columns, 0 < columns) {
    const Place at = place(columns);
    if (at.row >= rows) return;
    x += at.row * x_columns, beside += at.row * beside_columns;
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const unsigned pick = picks[at.column + (i < at.left ? i : 0)];
        values[i] = widen(pick < x_columns ? x[pick] : beside[pick - x_columns]);
    }
    store_eight(out + at.row * columns + at.column, at.left, values);
}

KERNEL pick_rows(const Element* x COUNT((picks.max + 1) * columns), const unsigned* picks COUNT(rows),
                 Element* out COUNT(rows * columns), Index rows, int columns)
    REQUIRES(0 < columns) {
    const Place at = place(columns);
    if (at.row >= rows) return;
    float values[8];
    load_eight(x + (Index)picks[at.row] * columns + at.column, at.left, values);
    store_eight(out + at.row * columns + at.column, at.left, values);
}

KERNEL mix_rows(const Element* x COUNT((picks.max + 1) * columns), const unsigned* picks COUNT(rows * each),
                const float* weights COUNT(rows * each), int each, Element* out COUNT(rows * columns), Index rows,
                int columns)
    REQUIRES(0 < columns) {
    const Place at = place(columns);
    if (at.row >= rows) return;
    float sum[8] = {}, values[8];
    for (Index pick = at.row * each; pick < (at.row + 1) * each; pick++) {
        load_eight(x + (Index)picks[pick] * columns + at.column, at.left, values);
#pragma unroll
        for (int i = 0; i < 8; i++) sum[i] = fmaf(weights[pick], values[i], sum[i]);
    }
    store_eight(out + at.row * columns + at.column, at.left, sum);
}
