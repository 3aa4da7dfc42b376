// Many small bf16 products in one launch: each band of rows of `x` by its own expert's weight, transposed.
#include "tiles.cuh"

constexpr int SIDE = 128, DEPTH = 64, STAGES = 3;
typedef Tile<SIDE, DEPTH> Operand;

// Up to SIDE rows that go to one expert.
struct Band {
    const Half* weight;
    const float* bias;
    unsigned first_row, rows;
};

// The warps form a square. The two rows of it take strips of 16 rows in turn, STRIPS each, so a
// short band saves time in all four.
template <int STRIPS>
INLINE void multiply_band(unsigned shared, const Half* x, Half* out, const Band& band, int first_column, int inputs,
                          int outputs) {
    const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 64 * 16, warp_column = threadIdx.x / 32 % 2 * 64;
    const Half* weight = band.weight + (Index)first_column * inputs;
    auto stage = [&](int step) { return shared + step % STAGES * 2 * Operand::BYTES; };
    auto fetch = [&](int step) {
        if (const int depth = step * DEPTH; depth < inputs) {
            Tile<32 * STRIPS, DEPTH>{stage(step)}.fetch(x + depth, inputs, band.rows, inputs - depth);
            Operand{stage(step) + Operand::BYTES}.fetch(weight + depth, inputs, outputs - first_column, inputs - depth);
        }
        commit_copies();
    };

    float sums[STRIPS][8][4] = {};
    for (int step = 0; step < STAGES - 1; step++) fetch(step);
    for (int step = 0; step * DEPTH < inputs; step++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        const Operand rows = {stage(step)}, columns = {stage(step) + Operand::BYTES};
#pragma unroll
        for (int depth = 0; depth < DEPTH; depth += 16) {
            unsigned left[STRIPS][4], right[4];
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) rows.left(left[strip], warp_row + 32 * strip, depth);
#pragma unroll
            for (int n = 0; n < 8; n += 2) {
                columns.right_transposed(right, warp_column + 8 * n, depth);
#pragma unroll
                for (int strip = 0; strip < STRIPS; strip++) {
                    multiply_add(sums[strip][n], left[strip], right[0], right[1]);
                    multiply_add(sums[strip][n + 1], left[strip], right[2], right[3]);
                }
            }
        }
    }

#pragma unroll
    for (int n = 0; n < 8; n++) {
        const int column = first_column + warp_column + 8 * n + lane % 4 * 2;
        if (column >= outputs) continue;
        const float even = band.bias ? band.bias[column] : 0.0f, odd = band.bias ? band.bias[column + 1] : 0.0f;
#pragma unroll
        for (int i = 0; i < 2 * STRIPS; i++) {
            const int row = warp_row + i / 2 * 32 + i % 2 * 8 + lane / 4;
            const float* pair = sums[i / 2][n] + i % 2 * 2;
            if (row < band.rows) *(unsigned*)(out + row * outputs + column) = pack_bf16(pair[0] + even, pair[1] + odd);
        }
    }
}

// `bands.max` is the last row of any band.
KERNEL __launch_bounds__(THREADS)
    multiply_experts(const Half* __restrict__ x COUNT((bands.max + 1) * inputs),
                     Half* __restrict__ out COUNT((bands.max + 1) * outputs),
                     const Band* bands COUNT((gridDim.x - 1) / ((outputs + 127) / 128) + 1), int inputs, int outputs)
    REQUIRES(blockDim.x == 128, inputs % 8 == 0, outputs % 8 == 0) {
    DYNAMIC_SHARED(shared);
    const int across = (outputs + SIDE - 1) / SIDE, column = blockIdx.x % across * SIDE;
    const Band band = bands[blockIdx.x / across];
    x += (Index)band.first_row * inputs, out += (Index)band.first_row * outputs;
    switch ((band.rows + 31) / 32) {
    case 1: return multiply_band<1>(shared_address(shared), x, out, band, column, inputs, outputs);
    case 2: return multiply_band<2>(shared_address(shared), x, out, band, column, inputs, outputs);
    case 3: return multiply_band<3>(shared_address(shared), x, out, band, column, inputs, outputs);
    default: return multiply_band<4>(shared_address(shared), x, out, band, column, inputs, outputs);
    }
}
