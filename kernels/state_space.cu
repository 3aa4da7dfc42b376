// Mamba-2 in three steps, on rows `z + x + B + C + dt`. What lies between the steps is f32.
#include "matrix.cuh"

constexpr int LANES = 8, COLUMNS = 16, TOKENS = 32, SHARE = (STATE_SIZE + LANES - 1) / LANES;

INLINE float silu(float x) { return x / (1.0f + expf(-x)); }

// Takes `columns` columns from `first` on.
KERNEL convolve(const Element* x COUNT(rows * inputs), float* out COUNT(rows * columns), Index rows, int inputs,
                int first, int columns, const float* taps COUNT(columns * width),
                const float* bias COUNT_OR_NULL(columns), int width, int length)
    REQUIRES(0 < columns, 0 < length, first + columns <= inputs) {
    const Index at = thread_index(), row = at / columns;
    if (row >= rows) return;
    const int column = at - row * columns;
    x += row * inputs + first + column, taps += column * width + width - 1;
    float sum = bias ? bias[column] : 0.0f;
    for (int back = min(width - 1, (int)(row % length)); back >= 0; back--)
        sum = fmaf(taps[-back], widen(x[-(Index)back * inputs]), sum);
    out[at] = silu(sum);
}

struct Token {
    float b[SHARE * LANES], c[SHARE * LANES], x[COLUMNS], step, decay;
};

// The state stays in registers. Its columns do not meet, so a block takes 16 of a head, and 8 lanes share the
// rows of each. Blocks run over heads and sequences along x, and over a head's columns along y.
KERNEL __launch_bounds__(LANES * COLUMNS)
    scan(const Element* rows COUNT(gridDim.x / heads * length * inputs),
         const float* convolved COUNT(gridDim.x / heads * length * (heads * head_size + 2 * groups * STATE_SIZE)),
         float* out COUNT(gridDim.x * length * head_size), int inputs, int heads, int head_size, int groups,
         int length, const float* a_log COUNT(heads), const float* dt_bias COUNT(heads),
         const float* skip COUNT(heads), float least_step)
    REQUIRES(blockDim.x == 128, gridDim.x % heads == 0, heads % groups == 0, 0 < head_size, heads <= inputs) {
    DYNAMIC_SHARED(shared);
    Token* tokens = (Token*)shared;
    const int lane = threadIdx.x % LANES, own = threadIdx.x / LANES, first_column = blockIdx.y * COLUMNS;
    const int head = blockIdx.x % heads, group = head / (heads / groups), inner = heads * head_size;
    const Index first_row = (Index)(blockIdx.x / heads) * length;

    float state[SHARE] = {};
    for (int first = 0; first < length; first += TOKENS) {
        __syncthreads();
#pragma unroll
        for (int round = 0; round < TOKENS / COLUMNS; round++) {
            const Index row = first_row + min(first + round * COLUMNS + own, length - 1);
            const float* from = convolved + row * (inner + 2 * groups * STATE_SIZE);
            Token& token = tokens[round * COLUMNS + own];
#pragma unroll
            for (int i = 0; i < SHARE; i++) {
                const int at = i * LANES + lane;
                token.b[at] = at < STATE_SIZE ? from[inner + group * STATE_SIZE + at] : 0.0f;
                token.c[at] = at < STATE_SIZE ? from[inner + (groups + group) * STATE_SIZE + at] : 0.0f;
            }
            for (int i = lane; i < COLUMNS; i += LANES)
                token.x[i] = from[head * head_size + min(first_column + i, head_size - 1)];
            if (lane == 0) {
                const float dt = widen(rows[(row + 1) * inputs - heads + head]) + dt_bias[head];
                const float step = dt > 20.0f ? dt : log1pf(expf(dt));
                // A comparison, since fmaxf would hide a NaN.
                token.step = step < least_step ? least_step : step;
                token.decay = expf(-expf(a_log[head]) * token.step);
            }
        }
        __syncthreads();

        for (int at = 0; at < min(TOKENS, length - first); at++) {
            const Token& token = tokens[at];
            const float x = token.x[own], news = token.step * x;
            float answer = 0.0f;
#pragma unroll
            for (int i = 0; i < SHARE; i++) {
                state[i] = fmaf(token.b[i * LANES + lane], news, token.decay * state[i]);
                answer = fmaf(token.c[i * LANES + lane], state[i], answer);
            }
            answer = fmaf(skip[head], x, sum_across(LANES, answer));
            if (lane == 0 && first_column + own < head_size)
                out[(first_row + first + at) * inner + head * head_size + first_column + own] = answer;
        }
    }
}

// A block for each group of each row. Without a scale there is no norm.
KERNEL gated_norm(const Element* rows COUNT(gridDim.x / groups * inputs), const float* y COUNT(gridDim.x * size),
                  Element* out COUNT(gridDim.x * size), int inputs, int groups, int size,
                  const float* scale COUNT_OR_NULL(groups * size), int before_gate, float epsilon)
    REQUIRES(blockDim.x == 128, gridDim.x % groups == 0, groups * size <= inputs) {
    const int start = blockIdx.x % groups * size;
    const Element* z = rows + (Index)(blockIdx.x / groups) * inputs + start;
    y += (Index)blockIdx.x * size, out += (Index)blockIdx.x * size;
    float squares = 0.0f;
    for (int at = threadIdx.x; at < size; at += blockDim.x) {
        const float value = before_gate ? y[at] : y[at] * silu(widen(z[at]));
        squares = fmaf(value, value, squares);
    }
    const float factor = inverse_rms(sum_across(blockDim.x, squares), size, epsilon);
    for (int at = threadIdx.x; at < size; at += blockDim.x)
        store(out + at, y[at] * silu(widen(z[at])) * (scale ? factor * scale[start + at] : 1.0f));
}
