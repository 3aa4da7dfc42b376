// The gated delta rule, token by token, with the state in registers.
//
// The columns of a head's state do not meet, so a block takes 16 of them, and 8 lanes share the KEY_SIZE
// rows of each. The same 16 groups of lanes first prepare 16 tokens in shared memory, one each.
// With BY_CHANNEL each row of the state has a decay of its own, which is KDA.
#include "matrix.cuh"

constexpr int LANES = 8, GROUPS = 16, SHARE = (KEY_SIZE + LANES - 1) / LANES;
constexpr int DECAYS = BY_CHANNEL ? KEY_SIZE : 1;

struct Token {
    float query[SHARE * LANES], key[SHARE * LANES], value[GROUPS], decays[BY_CHANNEL ? SHARE * LANES : 1], beta;
};

INLINE void read_unit(const Element* from, float* to, float factor) {
    const int lane = threadIdx.x % LANES;
    float values[SHARE], squares = 0.0f;
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
        values[i] = i * LANES + lane < KEY_SIZE ? widen(from[i * LANES + lane]) : 0.0f;
        squares = fmaf(values[i], values[i], squares);
    }
    factor /= sqrtf(sum_across(LANES, squares) + 1e-6f);
#pragma unroll
    for (int i = 0; i < SHARE; i++) to[i * LANES + lane] = values[i] * factor;
}

// A positive `floor` stands for none.
INLINE float decay(float rate, float alpha, float floor) {
    return expf(floor <= 0.0f ? floor * sigmoid(rate * alpha) : -rate * (alpha > 20.0f ? alpha : log1pf(expf(alpha))));
}

// A row of `gates` is `beta + alpha`.
// Blocks run over value heads and sequences along x, and over a head's columns along y.
KERNEL __launch_bounds__(LANES * GROUPS)
    delta_rule(const Element* qkv
                   COUNT(gridDim.x / value_heads * length * (2 * key_heads * KEY_SIZE + value_heads * value_size)),
               const Element* gates COUNT(gridDim.x * length * (2 + BY_CHANNEL * (KEY_SIZE - 1))),
               Element* out COUNT(gridDim.x * length * value_size), int key_heads, int value_heads, int value_size,
               int length, const float* a_log COUNT(value_heads),
               const float* dt_bias COUNT(value_heads * (1 + BY_CHANNEL * (KEY_SIZE - 1))), float floor)
    REQUIRES(blockDim.x == 128, gridDim.x % value_heads == 0, value_heads % key_heads == 0, 0 < value_size) {
    DYNAMIC_SHARED(shared);
    Token* tokens = (Token*)shared;
    const int lane = threadIdx.x % LANES, group = threadIdx.x / LANES, first_column = blockIdx.y * GROUPS;
    const int head = blockIdx.x % value_heads, key_head = head / (value_heads / key_heads);
    const int keys = key_heads * KEY_SIZE, values = value_heads * value_size;
    const Index first_row = (Index)(blockIdx.x / value_heads) * length;

    float state[SHARE] = {};
    for (int first = 0; first < length; first += GROUPS) {
        const Index row = first_row + min(first + group, length - 1);
        const Element* from = qkv + row * (2 * keys + values);
        Token& own = tokens[group];
        __syncthreads();
        read_unit(from + key_head * KEY_SIZE, own.query, 1.0f / sqrtf(KEY_SIZE));
        read_unit(from + keys + key_head * KEY_SIZE, own.key, 1.0f);
        for (int i = lane; i < GROUPS; i += LANES)
            own.value[i] = widen(from[2 * keys + head * value_size + min(first_column + i, value_size - 1)]);
        const Element* betas = gates + row * value_heads * (1 + DECAYS);
        for (int i = lane; i < (BY_CHANNEL ? SHARE * LANES : 1); i += LANES) {
            const int at = head * DECAYS + min(i, DECAYS - 1);
            own.decays[i] = decay(expf(a_log[head]), widen(betas[value_heads + at]) + dt_bias[at], floor);
        }
        if (lane == 0) own.beta = sigmoid(widen(betas[head]));
        __syncthreads();

        for (int step = 0; step < min(GROUPS, length - first); step++) {
            const Token& token = tokens[step];
            float known = 0.0f, answer = 0.0f;
#pragma unroll
            for (int i = 0; i < SHARE; i++) {
                state[i] *= token.decays[BY_CHANNEL ? i * LANES + lane : 0];
                known = fmaf(token.key[i * LANES + lane], state[i], known);
            }
            const float news = token.beta * (token.value[group] - sum_across(LANES, known));
#pragma unroll
            for (int i = 0; i < SHARE; i++) {
                state[i] = fmaf(token.key[i * LANES + lane], news, state[i]);
                answer = fmaf(token.query[i * LANES + lane], state[i], answer);
            }
            answer = sum_across(LANES, answer);
            if (lane == 0 && first_column + group < value_size)
                store(out + (first_row + first + step) * values + head * value_size + first_column + group, answer);
        }
    }
}
