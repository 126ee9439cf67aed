// A view bound to memory. Its loads and stores apply the loss scale and watch for non-finite
// values, so neither costs a pass of its own.

struct Dim {
    u64 size, stride;
};

// Elements are numbered in the view's row-major order. Strides count elements.
struct Tensor {
    u64 address;
    // Of the outermost axis.
    u64 stride;
    // The other axes, innermost first.
    const Dim* inner;
    // Within one of the job's matrices, if `is_tiled`.
    u64 row_stride, column_stride;
    // Storing a magnitude of at least these bits raises the flag `on_overflow`. 0 if none does.
    u32 overflow_bits;
    u8 on_overflow, inner_count;
    Format format;
    bool is_tiled, is_scaled, is_input;
};
static_assert(sizeof(Tensor) == 56, "as in tensor.rs");

template <class Bits>
DEVICE Bits* element(const Tensor& tensor, u64 index) {
    u64 offset = 0;
#pragma unroll 1
    for (u32 axis = 0; axis < tensor.inner_count; axis++) {
        Dim dim = tensor.inner[axis];
        u64 outer = index / dim.size;
        offset += (index - outer * dim.size) * dim.stride;
        index = outer;
    }
    return (Bits*)tensor.address + offset + index * tensor.stride;
}

template <class T, u32 N>
DEVICE void after_load(const Tensor& tensor, Control* control, T (&values)[N]) {
    if (tensor.is_scaled) {
        float factor = 1.0f / control->loss_scale;
        EACH(i, N) values[i] = (float)values[i] * factor;
    }
    if (tensor.is_input) {
        bool are_finite = true;
        EACH(i, N) are_finite &= is_finite(values[i]);
        if (!are_finite) {
            raise_flag(control, BAD_INPUT);
            EACH(i, N) values[i] = is_finite(values[i]) ? values[i] : 0;
        }
    }
}

// `mask` has a bit for each value that will be stored.
template <class T, u32 N>
DEVICE void before_store(const Tensor& tensor, Control* control, u32 mask, T (&values)[N]) {
    if (tensor.is_scaled) {
        float factor = control->loss_scale;
        EACH(i, N) values[i] = (float)values[i] * factor;
    }
    if (tensor.overflow_bits != 0) {
        u32 limit = tensor.overflow_bits, overflowed = 0;
        EACH(i, N) overflowed |= (u32)(magnitude((float)values[i]) >= limit) << i;
        if (overflowed & mask) raise_flag(control, tensor.on_overflow);
    }
}

DEVICE double get(const Tensor& tensor, Control* control, u64 index) {
    double values[1];
    with_bits<double>(tensor.format, [&](auto zero) {
        decltype(zero) bits[1] = {*element<decltype(zero)>(tensor, index)};
        decode(tensor.format, bits, values);
    });
    after_load(tensor, control, values);
    return values[0];
}

DEVICE void set(const Tensor& tensor, Control* control, u64 index, double value) {
    double values[1] = {value};
    before_store(tensor, control, 1, values);
    with_bits<double>(tensor.format, [&](auto zero) {
        decltype(zero) bits[1];
        encode(tensor.format, values, bits);
        *element<decltype(zero)>(tensor, index) = bits[0];
    });
}

// An element of an i32 or i64 tensor.
DEVICE i64 get_index(const Tensor& tensor, u64 position) {
    return tensor.format == I64 ? *element<i64>(tensor, position) : *element<i32>(tensor, position);
}

DEVICE void set_index(const Tensor& tensor, u64 position, i64 index) {
    if (tensor.format == I64) {
        *element<i64>(tensor, position) = index;
    } else {
        *element<i32>(tensor, position) = (i32)index;
    }
}
