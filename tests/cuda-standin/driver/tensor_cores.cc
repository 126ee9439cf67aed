// `mma.sync.aligned.m16n8k8` on TF32, with the fragments' layout from the PTX manual.
//
// The manual leaves the order and the rounding of the sums open, and GPU models differ in them. These
// round toward zero, as real ones do: even devices after all eight terms, and odd ones after each four.

#include <cmath>

#include "grid.h"

namespace standin {

static double from_tf32(unsigned bits) { return __builtin_bit_cast(float, bits & 0xffffe000u); }

static float toward_zero(double value) {
    float nearest = value;
    bool is_further = std::isfinite(nearest) && std::fabs(nearest) > std::fabs(value);
    return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, nearest) - is_further);
}

void multiply_fragments(const Device& device, Fragments* const* lanes) {
    double a[16][8], b[8][8];
    for (unsigned lane = 0; lane < 32; lane++) {
        unsigned group = lane / 4, place = lane % 4;
        for (unsigned i = 0; i < 4; i++)
            a[group + i % 2 * 8][place + i / 2 * 4] = from_tf32(lanes[lane]->a[i]);
        for (unsigned i = 0; i < 2; i++) b[group][place + i * 4] = from_tf32(lanes[lane]->b[i]);
    }
    for (unsigned lane = 0; lane < 32; lane++) {
        for (unsigned i = 0; i < 4; i++) {
            const double *row = a[lane / 4 + i / 2 * 8], *column = b[lane % 4 * 2 + i % 2];
            double sum = lanes[lane]->sums[i];
            for (unsigned k = 0; k < 4; k++) sum += row[k] * column[k];
            if (device.ordinal % 2) sum = toward_zero(sum);
            for (unsigned k = 4; k < 8; k++) sum += row[k] * column[k];
            lanes[lane]->sums[i] = toward_zero(sum);
        }
    }
}

}  // namespace standin
