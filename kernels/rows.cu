// Norms, RoPE and selections, on row-major matrices of any width.
#include "matrix.cuh"

// `lanes` threads take each run of `size` elements. With a bias it is LayerNorm.
KERNEL normalize(const Element* x COUNT(runs * size), Element* out COUNT(runs * size), Index runs, int size, int lanes,
                 const float* scale COUNT(size), const float* bias COUNT_OR_NULL(size), float epsilon)
    REQUIRES(0 < lanes, lanes <= blockDim.x) {
    const Index run = thread_index() / lanes;
    const int first = threadIdx.x % lanes * 8, end = run < runs ? size : 0;
    x += run * size, out += run * size;
    float values[8], mean = 0.0f, squares = 0.0f;
    if (bias) {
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
    const float factor = inverse_rms(sum_across(lanes, squares), size, epsilon);
    for (int at = first; at < end; at += lanes * 8) {
        float terms[8];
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
