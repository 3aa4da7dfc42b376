// Several residual streams, which lie end to end in a token's row. `StreamWeights` in Rust has the arithmetic.
#include "matrix.cuh"

// Divides `count` values, `step` apart, by their sum plus `epsilon`.
INLINE void divide_by_sum(float* values, int count, int step, float epsilon) {
    float sum = 0.0f;
    for (int i = 0; i < count; i++) sum += values[i * step];
    for (int i = 0; i < count; i++) values[i * step] /= sum + epsilon;
}

// A block for each token, with the square in shared memory and a thread for each of its rows or columns.
KERNEL stream_weights(const Element* x COUNT(gridDim.x * width), const Element* logits COUNT(gridDim.x * columns),
                      Element* out COUNT(gridDim.x * columns), int width, int columns, int count,
                      const float* scales COUNT(1 + 2 * (columns - count) / (count + count * count)),
                      const float* bias COUNT(columns), float under_root, float beside_root, float epsilon,
                      int iterations)
    REQUIRES(blockDim.x == 128, count <= 128, (columns - count) % (count + count * count) == 0,
             columns <= count * (2 + count)) {
    DYNAMIC_SHARED(shared);
    float* square = (float*)shared;
    x += (Index)blockIdx.x * width, logits += (Index)blockIdx.x * columns, out += (Index)blockIdx.x * columns;
    float values[8], squares = 0.0f;
    for (int at = threadIdx.x * 8; at < width; at += blockDim.x * 8) {
        load_eight(x + at, width - at, values);
        squares = add_squares(squares, values);
    }
    const float root = sqrtf(sum_across(blockDim.x, squares) / (float)width + under_root) + beside_root;
    for (int at = threadIdx.x; at < columns; at += blockDim.x) {
        const int part = min(at / count, 2);
        const float logit = widen(logits[at]) / root * scales[part] + bias[at];
        if (part == 2) square[at - 2 * count] = logit;
        else store(out + at, part == 0 ? sigmoid(logit) + epsilon : 2.0f * sigmoid(logit));
    }
    if (columns == count) return;
    __syncthreads();

    const bool works = threadIdx.x < count;
    float* row = square + threadIdx.x * count;
    if (works) {
        float top = -INFINITE;
        for (int i = 0; i < count; i++) top = fmaxf(top, row[i]);
        for (int i = 0; i < count; i++) row[i] = expf(row[i] - top);
        divide_by_sum(row, count, 1, 0.0f);
        for (int i = 0; i < count; i++) row[i] += epsilon;
    }
    __syncthreads();
    for (int iteration = 0; iteration < iterations; iteration++) {
        if (works && iteration > 0) divide_by_sum(row, count, 1, epsilon);
        __syncthreads();
        if (works) divide_by_sum(square + threadIdx.x, count, count, epsilon);
        __syncthreads();
    }
    for (int at = threadIdx.x; at < count * count; at += blockDim.x) store(out + 2 * count + at, square[at]);
}

INLINE void add_scaled(float (&sum)[8], float weight, const Element* from, int left) {
    float values[8];
    load_eight(from, left, values);
#pragma unroll
    for (int i = 0; i < 8; i++) sum[i] = fmaf(weight, values[i], sum[i]);
}

KERNEL read_streams(const Element* x COUNT(rows * count * size), const Element* weights COUNT(rows * count),
                    Element* out COUNT(rows * size), Index rows, int count, int size)
    REQUIRES(0 < size) {
    const Place at = place(size);
    if (at.row >= rows) return;
    float sum[8] = {};
    for (Index from = at.row * count; from < (at.row + 1) * count; from++)
        add_scaled(sum, widen(weights[from]), x + from * size + at.column, at.left);
    store_eight(out + at.row * size + at.column, at.left, sum);
}

// Here a row is one stream of one token.
KERNEL write_streams(const Element* x COUNT(rows * size), const Element* change COUNT(rows / count * size),
                     const Element* gains COUNT(rows), const Element* mixing COUNT_OR_NULL(rows * count),
                     Element* out COUNT(rows * size), Index rows, int count, int size)
    REQUIRES(0 < size, rows % count == 0) {
    const Place at = place(size);
    if (at.row >= rows) return;
    const Index token = at.row / count;
    float sum[8] = {};
    if (mixing) {
        for (Index from = token * count; from < (token + 1) * count; from++)
            add_scaled(sum, widen(mixing[from * count + at.row % count]), x + from * size + at.column, at.left);
    } else {
        load_eight(x + at.row * size + at.column, at.left, sum);
    }
    add_scaled(sum, widen(gains[at.row]), change + token * size + at.column, at.left);
    store_eight(out + at.row * size + at.column, at.left, sum);
}
