//! The hand-written loops around a body, and the constants that shape them.

use super::{Access, Action, KernelKey, Layout, Merge, Type};

/// What a map does apart from its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MapKind {
    Plain,
    /// Of this depth.
    Product(u8),
    Fold(Merge),
    FirstDigits,
}

/// The arguments of `Tile` in kernels/slabs.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub height: usize,
    pub width: usize,
    pub depth: usize,
    /// A thread's squares of 4 x 4 sums.
    pub squares: [usize; 2],
    /// Whether it is a `TensorTile`, of skeletons/tensor_cores.cu.
    pub may_use_tensor_cores: bool,
}

/// Each is described in its file in skeletons/.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Skeleton {
    Map {
        goes_across: bool,
        quads: u8,
        kind: MapKind,
    },
    Lines {
        spans_warps: bool,
    },
    /// A thread has 4 quads in each of this many rows.
    Tiles {
        rows: u8,
    },
    ThinRows {
        thin: u8,
    },
    ThinColumns {
        thin: u8,
        quads: u8,
    },
    TiledSums {
        tile: Tile,
        along_rows: bool,
        has_thin_blocks: bool,
        is_transposed: bool,
    },
    TiledOuter {
        tile: Tile,
        are_transposed: [bool; 2],
    },
}

const PRELUDE: &str = concat!(
    include_str!("../kernels/block.cu"),
    include_str!("../kernels/convert.cu"),
    include_str!("../kernels/scalar.cu"),
    include_str!("skeletons/operands.cu"),
);
const DITHER: &str =
    concat!(include_str!("../kernels/dither.cu"), include_str!("skeletons/dithering.cu"));
const TABLE: &str =
    concat!(include_str!("../kernels/table.cu"), include_str!("skeletons/table_operand.cu"));
const TILES: &str = concat!(
    include_str!("../kernels/slabs.cu"),
    include_str!("skeletons/tensor_cores.cu"),
    include_str!("skeletons/factor.cu"),
);

impl Skeleton {
    /// As a profiler shows it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Map { kind: MapKind::Plain, .. } => "map",
            Self::Map { kind: MapKind::Product(_), .. } => "thin_outer",
            Self::Map { kind: MapKind::Fold(_), .. } => "fold",
            Self::Map { kind: MapKind::FirstDigits, .. } => "first_digits",
            Self::Lines { .. } => "lines",
            Self::Tiles { .. } => "tiles",
            Self::ThinRows { .. } => "thin_rows",
            Self::ThinColumns { .. } => "thin_columns",
            Self::TiledSums { along_rows: true, .. } => "tiled_rows",
            Self::TiledSums { .. } => "tiled_columns",
            Self::TiledOuter { .. } => "tiled_outer",
        }
    }

    /// How many the body takes at a time.
    fn quads(self) -> usize {
        match self {
            Self::Map { quads, .. } | Self::ThinColumns { quads, .. } => quads.into(),
            Self::Lines { .. } | Self::ThinRows { .. } => 4,
            Self::Tiles { rows } => 4 * usize::from(rows),
            Self::TiledSums { tile, .. } => tile.height * tile.depth / 1024,
            Self::TiledOuter { tile, .. } => 4 * tile.squares[0] * tile.squares[1],
        }
    }

    /// How many of them in a row are sure to share a row.
    fn row_quads(self) -> usize {
        match self {
            Self::Lines { .. } | Self::Map { goes_across: true, .. } => self.quads(),
            Self::Tiles { .. } => 4,
            _ => 1,
        }
    }

    /// Whether a thread has the same columns in each of its rows.
    pub fn shares_columns(self) -> bool {
        matches!(self, Self::Tiles { .. } | Self::Map { goes_across: false, .. })
    }

    /// Its macros, what it needs after the prelude, and its own source.
    fn parts(self) -> (Vec<(&'static str, String)>, &'static str, &'static str) {
        let thin = |thin: u8| ("THIN", format!("{thin}u"));
        let tile =
            |Tile { height, width, depth, squares: [down, across], may_use_tensor_cores }| {
                let template = if may_use_tensor_cores { "TensorTile<" } else { "Tile<float, " };
                ("TILE", format!("{template}{height}, {width}, {depth}, {down}, {across}>"))
            };
        let flag = |name, value: bool| (name, value.to_string());
        match self {
            Self::Map { kind, .. } => {
                let (own, needs) = match kind {
                    MapKind::Plain => (None, ""),
                    MapKind::Product(depth) => (Some(thin(depth)), ""),
                    MapKind::Fold(merge) => (Some(("FOLD", merge.name().into())), ""),
                    MapKind::FirstDigits => {
                        (Some(flag("FIRST_DIGITS", true)), include_str!("../kernels/digits.cu"))
                    }
                };
                (own.into_iter().collect(), needs, include_str!("skeletons/map.cu"))
            }
            Self::Lines { spans_warps } => {
                (vec![flag("SPANS_WARPS", spans_warps)], "", include_str!("skeletons/lines.cu"))
            }
            Self::Tiles { .. } => (
                Vec::new(),
                include_str!("skeletons/fold_tile.cu"),
                include_str!("skeletons/tiles.cu"),
            ),
            Self::ThinRows { thin: width } => (
                vec![thin(width)],
                include_str!("../kernels/scan.cu"),
                include_str!("skeletons/thin_rows.cu"),
            ),
            Self::ThinColumns { thin: width, .. } => {
                (vec![thin(width)], "", include_str!("skeletons/thin_columns.cu"))
            }
            Self::TiledSums { tile: shape, along_rows, has_thin_blocks, is_transposed } => {
                let macros = vec![
                    tile(shape),
                    flag("ALONG_ROWS", along_rows),
                    flag("HAS_THIN_BLOCKS", has_thin_blocks),
                    flag("IS_TRANSPOSED_0", is_transposed),
                ];
                (macros, TILES, include_str!("skeletons/tiled_sums.cu"))
            }
            Self::TiledOuter { tile: shape, are_transposed: [left, right] } => {
                let macros = vec![
                    tile(shape),
                    flag("IS_TRANSPOSED_0", left),
                    flag("IS_TRANSPOSED_1", right),
                ];
                (macros, TILES, include_str!("skeletons/tiled_outer.cu"))
            }
        }
    }
}

impl Merge {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Sum => "SUM",
            Self::Least => "LEAST",
            Self::Greatest => "GREATEST",
        }
    }
}

impl KernelKey {
    /// How many blocks must fit on a multiprocessor, which caps a thread's registers.
    fn blocks(&self) -> usize {
        let is_fetch = |action| matches!(action, Action::Fetch { .. });
        let fetches = self.statements.iter().filter(|statement| is_fetch(statement.action)).count();
        let is_light = fetches <= 2
            && self.statements.iter().all(|statement| statement.gives != Type::Double)
            && self.has_full_quads;
        match self.skeleton {
            Skeleton::Map { kind: MapKind::Product(_), .. } if is_light => 3,
            Skeleton::Map { .. } | Skeleton::Lines { .. } if is_light => 4,
            Skeleton::TiledSums { tile: Tile { width: 129.., .. }, .. } => 1,
            _ => 2,
        }
    }

    /// Whether the result is an operand as it was loaded, and so 0 outside the window.
    fn is_zero_outside(&self) -> bool {
        let action = |value: usize| self.statements[value].action;
        let Some(Action::Decode(bits)) = self.result.map(action) else { return false };
        matches!(action(bits), Action::Fetch { operand }
            if !matches!(self.operands[operand], Access::Elements(_, Layout::ByRow | Layout::ByColumn)))
    }
}

pub fn around(key: &KernelKey, body: &str) -> String {
    let (own, needs, skeleton) = key.skeleton.parts();
    let goes_across =
        matches!(key.skeleton, Skeleton::Lines { .. } | Skeleton::Map { goes_across: true, .. });
    let common = [
        ("QUADS", format!("{}u", key.skeleton.quads())),
        ("ROW_QUADS", format!("{}u", key.skeleton.row_quads())),
        ("AXES", key.axes.to_string()),
        ("GOES_ACROSS", goes_across.to_string()),
        ("HAS_FULL_QUADS", key.has_full_quads.to_string()),
        ("OPERANDS", key.operands.len().to_string()),
        ("NUMBERS", key.numbers.to_string()),
        ("BLOCKS", key.blocks().to_string()),
        ("IS_ZERO_OUTSIDE", key.is_zero_outside().to_string()),
    ];
    // A tile has a QUADS of its own, so that one is no macro.
    let define = |(name, value): (&str, String)| match name {
        "QUADS" => format!("constexpr unsigned {name} = {value};\n"),
        _ => format!("#define {name} {value}\n"),
    };
    let macros: String = common.into_iter().chain(own).map(define).collect();
    let folds =
        matches!(
            key.skeleton,
            Skeleton::Lines { .. }
                | Skeleton::Tiles { .. }
                | Skeleton::Map { kind: MapKind::Fold(_), .. }
        ) || key.statements.iter().any(|statement| matches!(statement.action, Action::Loop { .. }));
    let has_fields = key.operands.iter().any(|access| matches!(access, Access::Fields(..)));
    let fold = if folds { include_str!("skeletons/fold.cu") } else { "" };
    let fields = if has_fields { include_str!("skeletons/fields.cu") } else { "" };
    let dither = if key.operands.contains(&Access::Dither) { DITHER } else { "" };
    let table = if key.operands.contains(&Access::Table) { TABLE } else { "" };
    let rotates =
        key.statements.iter().any(|statement| matches!(statement.action, Action::Hadamard { .. }));
    let hadamard = if rotates { include_str!("skeletons/hadamard.cu") } else { "" };
    [&macros, PRELUDE, fold, fields, dither, table, hadamard, needs, body, skeleton].join("\n")
}
