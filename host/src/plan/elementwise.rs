//! The table of elementwise ops. Each takes any dtype, and works in f32, or in f64 where an i32 or
//! an i64 takes part. Its arithmetic is a row in `cpu/scalar.rs` and one in `kernels/scalar.cu`.

/// Makes an enum of the rows, and a macro that gives each op a copy of some code, in which it is a
/// constant. `$d` is the dollar sign, for that inner macro.
macro_rules! ops {
    ($d:tt $type:ident, $each:ident: $($op:ident = $code:literal, $name:literal, $work:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $type {
            $($op),*
        }

        impl $type {
            pub const ALL: [Self; [$($code),*].len()] = [$(Self::$op),*];

            /// Takes a code of the hook interface.
            pub fn from_code(code: u32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$op),)*
                    _ => None,
                }
            }

            /// For messages.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            /// Roughly the multiply-adds that it takes for an element, for the limit on work.
            pub fn work(self) -> f64 {
                [$($work),*][self as usize]
            }
        }

        macro_rules! $each {
            ($d op:ident => $d body:expr) => {
                match $d op {
                    $($crate::plan::$type::$op => {
                        let $d op = $crate::plan::$type::$op;
                        $d body
                    })*
                }
            };
        }
        pub(crate) use $each;
    };
}

/// A series in f64, summed for one element at a time.
const SERIES: f64 = 64.0;

// A row has the op's code in hook.wit, its name, and its work.
ops! { $ Unary, each_unary:
    Negate = 16, "a negation", 1.0;
    Abs = 17, "an absolute value", 1.0;
    Sign = 18, "a sign", 1.0;
    Sqrt = 19, "a square root", 1.0;
    Round = 20, "a rounding", 1.0;
    Floor = 21, "a floor", 1.0;
    IsFinite = 22, "a test for finiteness", 1.0;
    Log2 = 23, "a logarithm", SERIES;
    Exp2 = 24, "a power of two", SERIES;
}

ops! { $ Binary, each_binary:
    Add = 32, "an addition", 1.0;
    Subtract = 33, "a subtraction", 1.0;
    Multiply = 34, "a multiplication", 1.0;
    Divide = 35, "a division", 1.0;
    Min = 36, "a minimum", 1.0;
    Max = 37, "a maximum", 1.0;
    Less = 38, "a comparison", 1.0;
    LessOrEqual = 39, "a comparison", 1.0;
    Equal = 40, "a comparison", 1.0;
    NotEqual = 41, "a comparison", 1.0;
}
