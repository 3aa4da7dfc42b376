// Tiles of bf16 in shared memory, as operands of the tensor cores, for blocks of four warps.
#pragma once
#include "matrix.cuh"

constexpr int THREADS = 128;

// COLUMNS is a multiple of 16. Rows are padded by 16 bytes, which puts any eight in different banks.
template <int ROWS, int COLUMNS> struct Tile {
    static constexpr int PITCH = 2 * COLUMNS + 16, BYTES = ROWS * PITCH, PIECES = COLUMNS / 8;
    unsigned address;

    // Starts to copy the corner of a matrix that has `rows` and `columns` left. The rest is zeroed.
    INLINE void fetch(const Half* from, int stride, int rows, int columns = COLUMNS) const {
        static_assert(ROWS * PIECES % THREADS == 0, "every thread copies as much");
#pragma unroll
        for (unsigned round = 0; round < ROWS * PIECES / THREADS; round++) {
            const unsigned piece = round * THREADS + threadIdx.x % THREADS;
            const int row = piece / PIECES, column = piece % PIECES * 8;
            const bool present = row < rows && column < columns;
            copy_async(address + row * PITCH + 2 * column, from + (present ? row * stride + column : 0), present);
        }
    }

    // The 16 x 16 square at (row, column) as the left operand.
    INLINE void left(unsigned (&to)[4], int row, int column) const {
        const int lane = threadIdx.x % 32;
        load_matrices(to, address + (row + lane % 16) * PITCH + 2 * (column + lane / 16 * 8));
    }

    // Its transpose as two right operands: to[0], to[1] for its first 8 rows, and to[2], to[3].
    INLINE void right_transposed(unsigned (&to)[4], int row, int column) const {
        const int lane = threadIdx.x % 32;
        load_matrices(to, address + (row + lane % 8 + lane / 16 * 8) * PITCH + 2 * (column + (lane & 8)));
    }

    // The square itself as two right operands: to[0], to[1] for its first 8 columns, and to[2], to[3].
    INLINE void right(unsigned (&to)[4], int row, int column) const {
        const int lane = threadIdx.x % 32;
        load_matrices_transposed(to, address + (row + lane % 16) * PITCH + 2 * (column + lane / 16 * 8));
    }
};
