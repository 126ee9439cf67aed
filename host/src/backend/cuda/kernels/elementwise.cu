// Interprets expressions. Each instruction handles a whole patch, which pays for decoding it.
//
// The machine has one accumulator, and an instruction at most one other operand. Only an
// expression with two costly branches needs a slot, and so local memory.

#define OPCODE(name, value) OP_##name,
enum Opcode : u8 {
    UNARY_OPS(OPCODE)
    BINARY_OPS(OPCODE)
    // The accumulator becomes the operand.
    TAKE,
    // It does so where the slot `condition` is zero.
    SELECT,
    // It goes to a slot, to a tensor, or into the job's sums.
    SAVE, STORE, ACCUMULATE,
};

enum Source : u8 { NOTHING, TENSOR, CONSTANT, SLOT, PRODUCT, PARTS };

// Enough for any expression of 128 terms.
constexpr u32 SLOTS = 7;

struct Instruction {
    // A constant's bits, a slot's number, or the address of a Tensor, Factors or Parts.
    u64 argument;
    Opcode opcode;
    Source source;
    u8 condition;
    // The operand is on the left.
    bool is_swapped;
};
static_assert(sizeof(Instruction) == 16, "as in elementwise.rs");

#define UNARY_CASE(name, value) case OP_##name: EACH(i, LANES) x[i] = apply_##name(x[i]); break;
#define BINARY_CASE(name, value) case OP_##name: EACH(i, LANES) x[i] = apply_##name(x[i], y[i]); break;

template <class T>
DEVICE void calculate(Opcode opcode, T (&x)[LANES], const T (&y)[LANES]) {
    switch (opcode) {
        UNARY_OPS(UNARY_CASE)
        BINARY_OPS(BINARY_CASE)
        default: EACH(i, LANES) x[i] = y[i];
    }
}

template <class T, class Accumulate>
DEVICE void interpret(const Instruction* program, u32 length, Control* control, u32 matrix,
                      Patch& patch, Accumulate accumulate) {
    T slots[SLOTS][LANES];
    T x[LANES] = {};
#pragma unroll 1
    for (u32 at = 0; at < length; at++) {
        // Or the compiler works out what any instruction might need of it ahead, and spills that.
        asm("" : "+l"(patch.row), "+l"(patch.column), "+r"(patch.row_step), "+r"(patch.mask));
        Instruction instruction = program[at];
        u64 argument = instruction.argument;
        if (instruction.opcode == STORE) {
            store(*(const Tensor*)argument, control, patch, x);
            continue;
        } else if (instruction.opcode == ACCUMULATE) {
            accumulate(x);
            continue;
        } else if (instruction.opcode == SAVE) {
            EACH(i, LANES) slots[argument][i] = x[i];
            continue;
        }

        T y[LANES];
        switch (instruction.source) {
            case TENSOR: load(*(const Tensor*)argument, control, patch, y); break;
            case SLOT: EACH(i, LANES) y[i] = slots[argument][i]; break;
            case PRODUCT: multiply(*(const Factors*)argument, matrix, patch, y); break;
            case PARTS: add_parts(*(const Parts*)argument, patch, y); break;
            default: EACH(i, LANES) y[i] = (T)__longlong_as_double(argument);
        }
        if (instruction.is_swapped) {
            EACH(i, LANES) {
                T left = y[i];
                y[i] = x[i];
                x[i] = left;
            }
        }
        if (instruction.opcode == SELECT) {
            EACH(i, LANES) x[i] = slots[instruction.condition][i] == 0 ? y[i] : x[i];
        } else {
            calculate(instruction.opcode, x, y);
        }
    }
}
