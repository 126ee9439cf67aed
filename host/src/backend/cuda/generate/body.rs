//! Renders a key's statements as a struct that skeletons call.
//!
//! Every value is an array with an entry for each of a thread's elements. The compiler unrolls the
//! loops over them, and computes what is the same for several only once.

use super::{Access, Action, KernelKey, Layout, Skeleton, Statement, Type, Value};
use crate::backend::cuda::lower::Format;
use crate::plan::{Binary, Flag, TableUse};

pub fn render(key: &KernelKey) -> String {
    let (mut types, mut members, mut starts) = (String::new(), String::new(), String::new());
    for (index, &access) in key.operands.iter().enumerate() {
        types += &format!("typedef {} Operand{index};\n", operand_type(access));
        if !matches!(access, Access::Floats(_)) {
            members += &format!("    Operand{index} operand{index};\n");
            starts += &format!("operand{index}(job.operands[{index}], window), ");
        }
    }
    for index in 0..key.numbers {
        members += &format!("    u64 number{index};\n");
        starts += &format!("number{index}(job.numbers[{index}]), ");
    }

    let (mut fetched, mut fetch, mut finish) = (String::new(), String::new(), String::new());
    let (mut peaks, mut report) = (String::new(), String::new());
    let mut variations = Vec::new();
    for (value, statement) in key.statements.iter().enumerate() {
        match statement.action {
            Action::Fetch { operand } => {
                fetched += &format!(" {} v{value}[LANES];", type_name(statement.gives));
                fetch += &format!("        operand{operand}.load(quads, fetched.v{value});\n");
            }
            action => {
                if let Some((flag, limit)) = watched(action)
                    && let peak = peak(flag, limit)
                    && !peaks.contains(&peak)
                {
                    peaks += &format!("    Peak {peak};\n");
                    report +=
                        &format!("        {peak}.report(control, {}, {limit:#x}u);\n", flag as u8);
                }
            }
        }
        finish += &format!("        {}\n", line(key, value, *statement));
        variations.push(variation(key, statement.action, &variations));
        // The compiler doesn't see through a branch or a conversion that lanes have the same value.
        let hides =
            matches!(statement.action, Action::Encode(_) | Action::Binary(Binary::Divide, _));
        let first_alike = match variations[value] {
            [true, false] => "e - e % (4 * ROW_QUADS)",
            [false, true] => "e % (4 * ROW_QUADS)",
            _ => continue,
        };
        if hides {
            finish += &format!("        EACH(e, LANES) v{value}[e] = v{value}[{first_alike}];\n");
        }
    }
    if let Some(result) = key.result {
        finish += &format!("        EACH(e, LANES) results[e] = v{result}[e];\n");
    }
    let result = type_name(key.result.map_or(Type::Float, |result| key.statements[result].gives));
    let is_scaled = |action| matches!(action, Action::Scale(_) | Action::Unscale(_));
    let has_scale = key.statements.iter().any(|statement| is_scaled(statement.action));
    let scale = if has_scale { "control->loss_scale" } else { "1" };
    format!(
        "{types}typedef {result} Result;

struct Body {{
{members}    float scale, unscale;
    u32 width;
{peaks}
    DEVICE Body(const Job& job, const Window& window, Control* control)
        : {starts}scale({scale}), unscale(1 / scale), width(1u << job.grid.width_bits) {{}}

    struct Fetched {{{fetched} }};

    DEVICE void fetch(const Quads& quads, Fetched& fetched) const {{
{fetch}    }}

    DEVICE void finish(const Quads& quads, const Fetched& fetched, const float (&product)[LANES],
                       Result (&results)[LANES]) {{
{finish}    }}

    DEVICE void report(Control* control) const {{
{report}    }}
}};
"
    )
}

/// Whether a value may vary from row to row, and from column to column.
fn variation(key: &KernelKey, action: Action, earlier: &[[bool; 2]]) -> [bool; 2] {
    let of = |values: &[Value]| [0, 1].map(|axis| values.iter().any(|&value| earlier[value][axis]));
    match action {
        Action::Number(_) => [false; 2],
        Action::FoldRow(..) => [true, false],
        Action::FoldColumn { .. } => [false, true],
        Action::Fetch { operand } => match key.operands[operand] {
            Access::Elements(_, Layout::ByRow) => [true, false],
            Access::Elements(_, Layout::ByColumn) => [false, true],
            _ => [true; 2],
        },
        Action::Decode(x) | Action::Encode(x) | Action::Cast(x) | Action::Unary(_, x) => earlier[x],
        Action::Binary(_, values) => of(&values),
        Action::Select(values) => of(&values),
        _ => [true; 2],
    }
}

fn watched(action: Action) -> Option<(Flag, u32)> {
    match action {
        Action::Clean(_) => Some((Flag::BadInput, f32::INFINITY.to_bits())),
        Action::Watch { flag, limit, .. } => Some((flag, limit)),
        _ => None,
    }
}

fn peak(flag: Flag, limit: u32) -> String {
    format!("peak_{}_{limit:x}", flag as u8)
}

fn line(key: &KernelKey, value: usize, Statement { action, gives }: Statement) -> String {
    let kind = type_name(gives);
    let declared = format!("{kind} v{value}[LANES];");
    let each = |formula: String| format!("{declared} EACH(e, LANES) v{value}[e] = {formula};");
    let format_of = |gives| if let Type::Bits(format) = gives { format_name(format) } else { "" };
    let peak = watched(action).map(|(flag, limit)| peak(flag, limit)).unwrap_or_default();
    match action {
        Action::Fetch { .. } => format!("const auto& v{value} = fetched.v{value};"),
        Action::Load { operand } => {
            format!("{declared} operand{operand}.after(turn).load(quads, v{value});")
        }
        Action::Unpack { operand } => {
            format!("{declared} operand{operand}.unpack(quads, v{value});")
        }
        Action::Draw { operand, are_signs } => {
            format!("{declared} operand{operand}.draw<{are_signs}>(quads, v{value});")
        }
        Action::Number(index) => each(format!("({kind})__longlong_as_double(number{index})")),
        Action::Product => each("product[e]".into()),
        Action::Decode(bits) => {
            format!(
                "{declared} decode({}, v{bits}, v{value});",
                format_of(key.statements[bits].gives)
            )
        }
        Action::Encode(x) => format!("{declared} encode({}, v{x}, v{value});", format_of(gives)),
        Action::Cast(x) => each(format!("({kind})v{x}[e]")),
        Action::Unscale(x) => each(format!("v{x}[e] * unscale")),
        Action::Scale(x) => each(format!("(float)v{x}[e] * scale")),
        Action::Clean(x) => format!("{} {peak}.clean(v{value});", each(format!("v{x}[e]"))),
        Action::Watch { value: x, .. } => format!("{peak}.see(quads, v{x});"),
        // kernels/scalar.cu has a function for each op.
        Action::Unary(op, x) => each(format!("apply_{op:?}(v{x}[e])")),
        Action::Binary(Binary::Divide, [x, y])
            if gives == Type::Float && matches!(key.statements[y].action, Action::Number(_)) =>
        {
            format!("{declared} divide(v{x}, v{y}[0], v{value});")
        }
        Action::Binary(op, [x, y]) => each(format!("apply_{op:?}(v{x}[e], v{y}[e])")),
        Action::Select([condition, yes, no]) => {
            each(format!("v{condition}[e] == 0 ? v{no}[e] : v{yes}[e]"))
        }
        Action::Hadamard { value: x, rounds, factor } => format!(
            "{} hadamard<{rounds}>(v{value});",
            each(format!("v{x}[e] * (float)__longlong_as_double(number{factor})"))
        ),
        Action::Consult { operand, usage, value: x } => {
            let method = if usage == TableUse::Search { "search" } else { "look_up" };
            format!("{declared} operand{operand}.{method}(v{x}, v{value});")
        }
        Action::FoldRow(merge, x) if matches!(key.skeleton, Skeleton::Tiles { .. }) => {
            format!("{declared} fold_tile_rows<{}>(quads, v{x}, v{value});", merge.name())
        }
        Action::FoldColumn { merge, value: x, takes_root } => {
            let merge = merge.name();
            format!("{declared} fold_tile_columns<{merge}, {takes_root}>(quads, v{x}, v{value});")
        }
        Action::FoldRow(merge, x) => {
            let merge = merge.name();
            let own = format!("merge_lanes<{merge}>(quads, v{x}, identity<{merge}, {kind}>())");
            let total = format!("merge_threads<{merge}, SPANS_WARPS>({own}, width)");
            format!("{kind} total{value} = {total}; {}", each(format!("total{value}")))
        }
        Action::Loop { merge, turns } => format!(
            "{}\n#pragma unroll (QUADS == 1 ? 8 : 1)\n        for (u32 turn = 0; turn < (u32)number{turns}; turn++) {{",
            each(format!("identity<{}, {kind}>()", merge.name()))
        ),
        Action::EndLoop { begin, value: x } => {
            let merge = match key.statements[begin].action {
                Action::Loop { merge, .. } => merge.name(),
                _ => "",
            };
            format!("EACH(e, LANES) v{begin}[e] = merge<{merge}>(v{begin}[e], v{x}[e]); }}")
        }
        Action::Store { operand, bits } => format!("operand{operand}.store(quads, v{bits});"),
        Action::Pack { operand, value: x } => format!("operand{operand}.pack(quads, v{x});"),
    }
}

fn operand_type(access: Access) -> String {
    let name = |layout| match layout {
        Layout::Vectors => "VECTORS",
        Layout::Streamed => "STREAMED",
        Layout::Strided => "STRIDED",
        Layout::ByRow => "BY_ROW",
        Layout::ByColumn => "BY_COLUMN",
        Layout::Irregular => "IRREGULAR",
    };
    match access {
        Access::Floats(layout) => format!("Matrix<float, {}>", name(layout)),
        Access::Elements(format, layout) => {
            format!("Matrix<{}, {}>", type_name(Type::Bits(format)), name(layout))
        }
        Access::Fields(bits, layout) => format!("Fields<{bits}, {}>", name(layout)),
        Access::Dither => "Dithering".into(),
        Access::Table => "TableOperand".into(),
    }
}

fn type_name(kind: Type) -> &'static str {
    match kind {
        Type::Float => "float",
        Type::Double => "double",
        Type::Nothing => "void",
        Type::Bits(format) => match format.size() {
            1 => "u8",
            2 => "u16",
            4 => "u32",
            _ => "u64",
        },
    }
}

fn format_name(format: Format) -> &'static str {
    match format {
        Format::F32 => "F32",
        Format::F16 => "F16",
        Format::BF16 => "BF16",
        Format::I32 => "I32",
        Format::I64 => "I64",
        Format::I8 => "I8",
        Format::U8 => "U8",
        Format::F8E4M3 => "F8E4M3",
        Format::F8E5M2 => "F8E5M2",
        Format::U16 => "U16",
        Format::F64 => "F64",
    }
}
