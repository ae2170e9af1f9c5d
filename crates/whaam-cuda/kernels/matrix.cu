// Strided matrices in global memory, as the hand-written kernels take them.

// The Rust side lists the fields in this order. It writes the last two as literals, so that testing
// them costs nothing.
template <typename T> struct MatrixOf {
    T* data;
    int rows;
    int columns;
    int row_stride;
    int column_stride;
    // An operand that is missing is written as `{}`.
    bool exists;
    // Whether its rows are contiguous, start at multiples of 16 bytes, and have a multiple of eight
    // elements.
    bool is_aligned;

    INLINE bool contains(int row, int column) const {
        return row < rows && column < columns;
    }

    INLINE T& at(int row, int column) const {
        return data[row * row_stride + column * column_stride];
    }

    // Tiles reach past the edges, where zeros add nothing to a sum.
    INLINE T at_or_zero(int row, int column) const {
        return contains(row, column) ? at(row, column) : T{};
    }
};
using Matrix = MatrixOf<float>;

// A tensor of [examples, heads, rows, columns]. The Rust side lists the fields in this order.
template <typename T> struct HeadsOf {
    MatrixOf<T> first;
    int count;
    int example_stride;
    int head_stride;

    INLINE MatrixOf<T> matrix(int example, int head) const {
        MatrixOf<T> result = first;
        result.data += example * example_stride + head * head_stride;
        return result;
    }
};
using Heads = HeadsOf<float>;
