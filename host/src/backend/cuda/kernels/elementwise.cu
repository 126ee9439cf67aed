// Interprets expressions. Each instruction handles a whole patch, which pays for decoding it.
//
// The machine has one accumulator, and an instruction at most one other operand. Only an
// expression with two costly branches needs a slot, and so local memory.

enum Opcode : u8 {
    NEGATE, ABS, SIGN, SQRT, ROUND, FLOOR, IS_FINITE, LOG2, EXP2,
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MIN, MAX, LESS, LESS_OR_EQUAL, EQUAL, NOT_EQUAL,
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

template <class T>
DEVICE void calculate(Opcode opcode, T (&x)[LANES], const T (&y)[LANES]) {
    switch (opcode) {
        case NEGATE: EACH(i, LANES) x[i] = -x[i]; break;
        case ABS: EACH(i, LANES) x[i] = absolute(x[i]); break;
        case SIGN: EACH(i, LANES) x[i] = sign_of(x[i]); break;
        case SQRT: EACH(i, LANES) x[i] = root(x[i]); break;
        case ROUND: EACH(i, LANES) x[i] = nearest(x[i]); break;
        case FLOOR: EACH(i, LANES) x[i] = downward(x[i]); break;
        case IS_FINITE: EACH(i, LANES) x[i] = is_finite(x[i]); break;
        case LOG2: EACH(i, LANES) x[i] = logarithm(x[i]); break;
        case EXP2: EACH(i, LANES) x[i] = exponential(x[i]); break;
        case ADD: EACH(i, LANES) x[i] += y[i]; break;
        case SUBTRACT: EACH(i, LANES) x[i] -= y[i]; break;
        case MULTIPLY: EACH(i, LANES) x[i] *= y[i]; break;
        case DIVIDE: EACH(i, LANES) x[i] /= y[i]; break;
        case MIN: EACH(i, LANES) x[i] = minimum(x[i], y[i]); break;
        case MAX: EACH(i, LANES) x[i] = maximum(x[i], y[i]); break;
        case LESS: EACH(i, LANES) x[i] = x[i] < y[i]; break;
        case LESS_OR_EQUAL: EACH(i, LANES) x[i] = x[i] <= y[i]; break;
        case EQUAL: EACH(i, LANES) x[i] = x[i] == y[i]; break;
        case NOT_EQUAL: EACH(i, LANES) x[i] = x[i] != y[i]; break;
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
