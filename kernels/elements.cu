// Element-wise operations on row-major matrices of any width.
#include "matrix.cuh"

// In the order of `Activation` in Rust.
enum Activation { SIGMOID, SILU, GELU, GELU_TANH, QUICK_GELU };

INLINE float activate(int activation, float x) {
    switch (activation) {
    case SIGMOID: return sigmoid(x);
    // Where the result keeps 8 bits, exact division would make this slower than the memory.
    case SILU: return BF16 ? __fdividef(x, 1.0f + __expf(-x)) : x / (1.0f + expf(-x));
    case GELU: return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    case GELU_TANH: return 0.5f * x * (1.0f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    default: return x * sigmoid(1.702f * x);
    }
}

template <typename T> INLINE void convert(const T* from, Element* to, Index count) {
    const Index at = thread_index() * 8;
    if (at >= count) return;
    float values[8];
    load_eight(from + at, count - at, values);
    store_eight(to + at, count - at, values);
}

KERNEL from_bfloat16(const Half* from COUNT(count), Element* to COUNT(count), Index count) {
    convert(from, to, count);
}

KERNEL from_float32(const float* from COUNT(count), Element* to COUNT(count), Index count) {
    convert(from, to, count);
}

KERNEL from_float16(const Half* from COUNT(count), Element* to COUNT(count), Index count) {
    const Index first = thread_index() * 8;
    for (Index at = first; at < min(first + 8, count); at++) store(to + at, half_to_float(from[at]));
}

KERNEL compare(const Element* x COUNT(count), const Element* y COUNT(count), Index count, unsigned* differs COUNT(1)) {
    const Index at = thread_index();
    if (at < count && __float_as_uint(widen(x[at])) != __float_as_uint(widen(y[at]))) atomicOr(differs, 1u);
}

KERNEL repeat_row(const float* row COUNT(columns), Element* out COUNT(rows * columns), Index rows, int columns)
    REQUIRES(0 < columns) {
    const Place at = place(columns);
    if (at.row >= rows) return;
    float values[8];
    load_eight(row + at.column, at.left, values);
    store_eight(out + at.row * columns + at.column, at.left, values);
}

KERNEL add(Element* x COUNT(count), const Element* y COUNT(count), Index count) {
    const Index at = thread_index() * 8;
    if (at >= count) return;
    float sum[8], other[8];
    load_eight(x + at, count - at, sum);
    load_eight(y + at, count - at, other);
#pragma unroll
    for (int i = 0; i < 8; i++) sum[i] += other[i];
    store_eight(x + at, count - at, sum);
}

KERNEL apply_activation(const Element* x COUNT(count), Element* out COUNT(count), Index count, int activation) {
    const Index at = thread_index() * 8;
    if (at >= count) return;
    float values[8];
    load_eight(x + at, count - at, values);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = activate(activation, values[i]);
    store_eight(out + at, count - at, values);
}

// Each gate serves `spread` neighbouring elements.
KERNEL gate(Element* x COUNT(count), const Element* gates COUNT(count / spread), Index count, int spread,
            int activation)
    REQUIRES(count % spread == 0) {
    const Index at = thread_index();
    if (at >= count) return;
    store(x + at, widen(x[at]) * activate(activation, widen(gates[spread == 1 ? at : at / spread])));
}

KERNEL glu(const Element* x COUNT(rows * 2 * columns), Element* out COUNT(rows * columns), Index rows, int columns,
           int activation, float limit, float offset)
    REQUIRES(0 < columns) {
    const Place at = place(columns);
    if (at.row >= rows) return;
    float gates[8], ups[8];
    load_eight(x + at.row * 2 * columns + at.column, at.left, gates);
    load_eight(x + (at.row * 2 + 1) * columns + at.column, at.left, ups);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        // Comparisons, since fminf would hide a NaN.
        const float up = ups[i] > limit ? limit : ups[i] < -limit ? -limit : ups[i];
        ups[i] = activate(activation, gates[i] > limit ? limit : gates[i]) * (up + offset);
    }
    store_eight(out + at.row * columns + at.column, at.left, ups);
}

KERNEL squared_relu(const Element* x COUNT(count), Element* out COUNT(count), Index count) {
    const Index at = thread_index() * 8;
    if (at >= count) return;
    float values[8];
    load_eight(x + at, count - at, values);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = values[i] < 0.0f ? 0.0f : values[i] * values[i];
    store_eight(out + at, count - at, values);
}

KERNEL convolve(const Element* x COUNT(rows * columns), Element* out COUNT(rows * columns), Index rows, int columns,
                const float* taps COUNT(columns * width), int width, int length)
    REQUIRES(0 < columns, 0 < length) {
    const Index at = thread_index(), row = at / columns;
    if (row >= rows) return;
    taps += (at - row * columns) * width + width - 1;
    float sum = 0.0f;
    for (int back = min(width - 1, (int)(row % length)); back >= 0; back--)
        sum = fmaf(taps[-back], widen(x[at - (Index)back * columns]), sum);
    store(out + at, activate(SILU, sum));
}
