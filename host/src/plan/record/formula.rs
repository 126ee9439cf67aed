//! Lowers a hook's formula, which may nest reductions, matrix products and transforms, to ops.

use super::Recorder;
use crate::error::require;
use crate::limits::Limit;
use crate::plan::view::{broadcasts_to, common_shape, shape_from};
use crate::plan::{
    Binary, Expr, Kind, LONGEST_FUSED_ROW, LONGEST_TABLE, Matmul, Op, Reduction, Shape, Streamed,
    TableUse, Term, Unary, View, element_count,
};
use crate::{DType, Error, Result};

/// Backends hold one tile per value on an expression's stack.
const MAX_TOKENS: usize = 128;

#[derive(Clone, Debug)]
pub enum Token {
    Tensor(View),
    Constant(f64),
    Unary(Unary),
    Binary(Binary),
    Select,
    /// Along one axis, or over everything.
    Reduce(Reduction, Option<usize>),
    Matmul,
    Hadamard,
    /// The table is its second argument.
    Table(TableUse),
}

/// Tokens in postfix order, not yet checked.
pub type Formula = Vec<Token>;

/// A value on the stack. The last costly step stays pending, so that it can write straight
/// to the target.
enum Node {
    Elementwise(Expr),
    Product { a: Expr, b: Expr, epilogue: Expr },
    Reduced { source: Expr, reduction: Reduction, length: usize, inner: usize, shape: Shape },
    Hadamard(Expr),
    Table { source: Expr, table: View, usage: TableUse },
}

impl Node {
    fn shape(&self) -> &Shape {
        match self {
            Self::Elementwise(expr) | Self::Product { epilogue: expr, .. } => &expr.shape,
            Self::Hadamard(source) | Self::Table { source, .. } => &source.shape,
            Self::Reduced { shape, .. } => shape,
        }
    }
}

impl Recorder {
    pub fn assign(&mut self, target: View, source: Formula) -> Result<()> {
        let node = self.lower(source)?;
        self.store(target, node)
    }

    pub fn evaluate(&mut self, source: Formula) -> Result<View> {
        let node = self.lower(source)?;
        self.store_in_scratch(node)
    }

    /// Records the formula's costly steps, and returns what is left to do per element.
    pub(super) fn elementwise(&mut self, formula: Formula) -> Result<Expr> {
        let node = self.lower(formula)?;
        self.settle(node)
    }

    fn lower(&mut self, formula: Formula) -> Result<Node> {
        let count = formula.len();
        require!(
            count <= MAX_TOKENS,
            "an expression has over {MAX_TOKENS} terms; compute a part of it first, with eval()"
        );
        let ((leading, shape), mut tokens) = (leading_value(&formula), formula.into_iter());
        let mut stack = Vec::new();
        if leading > 0 {
            let first = Node::Elementwise(self.flat(tokens.by_ref().take(leading), shape)?);
            if leading == count {
                return Ok(first);
            }
            stack.push(first);
        }
        for token in tokens {
            let node = match token {
                Token::Tensor(view) => Node::Elementwise(view.into()),
                Token::Constant(value) => {
                    let terms = vec![Term::Number(self.number(value))];
                    Node::Elementwise(Expr { shape: Shape::new(), terms })
                }
                Token::Unary(op) => self.combine(pop::<1>(&mut stack)?, Term::Unary(op))?,
                Token::Binary(op) => self.combine(pop::<2>(&mut stack)?, Term::Binary(op))?,
                Token::Select => self.combine(pop::<3>(&mut stack)?, Term::Select)?,
                Token::Reduce(reduction, axis) => {
                    let [source] = pop(&mut stack)?;
                    reduced(self.settle(source)?, reduction, axis)?
                }
                Token::Matmul => {
                    let [a, b] = pop(&mut stack)?;
                    product(self.settle(a)?, self.settle(b)?)?
                }
                Token::Hadamard => {
                    let [source] = pop(&mut stack)?;
                    hadamard(self.settle(source)?)?
                }
                Token::Table(usage) => {
                    let [source, table] = pop(&mut stack)?;
                    let table = self.table(table)?;
                    Node::Table { source: self.settle(source)?, table, usage }
                }
            };
            stack.push(node);
        }
        let [result] = pop(&mut stack)?;
        require!(stack.is_empty(), "an expression leaves {} values unused", stack.len());
        Ok(result)
    }

    /// The expression for the tokens that [`leading_value`] counts.
    fn flat(&mut self, tokens: impl ExactSizeIterator<Item = Token>, shape: Shape) -> Result<Expr> {
        let mut terms = Vec::with_capacity(tokens.len());
        for token in tokens {
            terms.push(match token {
                Token::Tensor(view) if view.has_shape(&shape) => Term::Load(view),
                Token::Tensor(view) => Term::Load(view.broadcast(&shape)?),
                Token::Constant(value) => Term::Number(self.number(value)),
                Token::Unary(op) => Term::Unary(op),
                Token::Binary(op) => Term::Binary(op),
                Token::Select => Term::Select,
                _ => unreachable!("other tokens end the leading value"),
            });
        }
        Ok(Expr { shape, terms })
    }

    fn combine<const N: usize>(&mut self, arguments: [Node; N], op: Term) -> Result<Node> {
        let shape = arguments
            .iter()
            .try_fold(Shape::new(), |shape, node| common_shape(&shape, node.shape()))
            .map_err(|error| error.reworded(|cause| format!("in {}, {cause}", name_of(&op))))?;
        let (mut terms, mut factors) = (Vec::new(), None);
        for argument in arguments {
            let expr = match argument {
                Node::Product { a, b, epilogue }
                    if factors.is_none() && epilogue.shape == shape =>
                {
                    factors = Some((a, b));
                    epilogue
                }
                other => self.settle(other)?.broadcast(&shape)?,
            };
            terms.extend(expr.terms);
        }
        terms.push(op);
        let expr = Expr { shape, terms };
        Ok(match factors {
            Some((a, b)) => Node::Product { a, b, epilogue: expr },
            None => Node::Elementwise(expr),
        })
    }

    fn table(&mut self, node: Node) -> Result<View> {
        let shape = node.shape();
        require!(
            matches!(shape[..], [1..=LONGEST_TABLE]),
            "a table is a vector of 1 to {LONGEST_TABLE} entries, and this has the shape {shape:?}"
        );
        if let Node::Elementwise(Expr { terms, .. }) = &node
            && let [Term::Load(view)] = &terms[..]
            && let buffer = &self.buffers[view.buffer]
            && (buffer.dtype, buffer.scaled) == (DType::F32, false)
            && !matches!(buffer.kind, Kind::Input { .. })
        {
            return Ok(view.clone());
        }
        self.store_in_scratch(node)
    }

    fn settle(&mut self, node: Node) -> Result<Expr> {
        match node {
            Node::Elementwise(expr) => Ok(expr),
            pending => Ok(self.store_in_scratch(pending)?.into()),
        }
    }

    fn store_in_scratch(&mut self, node: Node) -> Result<View> {
        let target = self.scratch(DType::F32, node.shape())?;
        self.store(target.clone(), node)?;
        Ok(target)
    }

    fn store(&mut self, target: View, node: Node) -> Result<()> {
        let (given, shape) = (node.shape(), target.shape());
        let fits = broadcasts_to(given, &shape);
        require!(fits, "a value of shape {given:?} doesn't fit a target of shape {shape:?}");
        let is_one_to_one = given.iter().product::<usize>() == target.len();
        let op = match node {
            Node::Product { a, b, epilogue } if epilogue.shape == shape => {
                let matmul = oriented(target, a, b, epilogue);
                self.meter.charge(Limit::TensorBytes, expansion_bytes(&matmul))?;
                Op::Matmul(Box::new(matmul))
            }
            // As an assignment, it can share a walk with what made its source.
            Node::Reduced { source, reduction: Reduction::Sum, length: 1, inner: 2.., .. }
                if source.shape == shape && self.buffers.dtype(&target).is_float() =>
            {
                Op::Assign {
                    target,
                    source: Expr::constant(0.0, shape).binary(Binary::Add, source),
                }
            }
            Node::Reduced { source, reduction, length, inner, .. } if is_one_to_one => match length
            {
                0 => Op::fill(target, 0.0),
                _ => Op::Reduce { target, source, reduction, length, inner },
            },
            Node::Hadamard(source) if source.shape == shape => Op::Hadamard { target, source },
            Node::Table { source, table, usage } if source.shape == shape => {
                Op::Table { target, source, table, usage }
            }
            other => Op::Assign { target, source: self.settle(other)?.broadcast(&shape)? },
        };
        self.push(op)
    }
}

fn name_of(op: &Term) -> &'static str {
    match op {
        Term::Unary(op) => op.name(),
        Term::Binary(op) => op.name(),
        _ => "a select",
    }
}

/// How many of the first tokens make one value with elementwise steps alone, and its shape. That
/// is all of most formulas, which then need no stack. It stops short of any mistake.
fn leading_value(formula: &[Token]) -> (usize, Shape) {
    let (mut depth, mut shape, mut found) = (0, Shape::new(), (0, Shape::new()));
    for (position, token) in formula.iter().enumerate() {
        if let Token::Tensor(view) = token
            && !view.has_shape(&shape)
        {
            let Ok(common) = common_shape(&shape, &view.shape()) else { break };
            shape = common;
        }
        depth = match (token, depth) {
            (Token::Tensor(_) | Token::Constant(_), _) => depth + 1,
            (Token::Unary(_), 1..) => depth,
            (Token::Binary(_), 2..) => depth - 1,
            (Token::Select, 3..) => depth - 2,
            _ => break,
        };
        if depth == 1 {
            found = (position + 1, shape_from(&shape));
        }
    }
    found
}

fn pop<const N: usize>(stack: &mut Vec<Node>) -> Result<[Node; N]> {
    require!(stack.len() >= N, "an expression lacks an argument");
    let mut arguments = stack.drain(stack.len() - N..);
    Ok(std::array::from_fn(|_| arguments.next().unwrap_or_else(|| unreachable!("there are N"))))
}

fn reduced(source: Expr, reduction: Reduction, axis: Option<usize>) -> Result<Node> {
    let mut shape = source.shape.clone();
    let (length, inner) = match axis {
        None => (shape.drain(..).product(), 1),
        Some(axis) => {
            require!(axis < shape.len(), "the shape {shape:?} has no axis {axis} to reduce");
            (std::mem::replace(&mut shape[axis], 1), shape[axis + 1..].iter().product())
        }
    };
    let is_defined = length > 0 || matches!(reduction, Reduction::Sum | Reduction::Norm);
    require!(is_defined, "the empty shape {:?} has no min or max", source.shape);
    Ok(Node::Reduced { source, reduction, length, inner, shape })
}

fn hadamard(source: Expr) -> Result<Node> {
    let length = source.shape.last().copied().unwrap_or(0);
    require!(
        length.is_power_of_two() && length <= LONGEST_FUSED_ROW,
        "hadamard needs a last axis that is a power of two up to {LONGEST_FUSED_ROW}, and got the \
         shape {:?}; reshape it into such blocks",
        source.shape
    );
    Ok(if length == 1 { Node::Elementwise(source) } else { Node::Hadamard(source) })
}

fn product(a: Expr, b: Expr) -> Result<Node> {
    let mismatch =
        || Error::Hook(format!("matmul can't multiply the shapes {:?} and {:?}", a.shape, b.shape));
    let (&[ref batch_a @ .., n, k], &[ref batch_b @ .., rows, m]) = (&a.shape[..], &b.shape[..])
    else {
        return Err(mismatch());
    };
    let batch = common_shape(batch_a, batch_b).ok().filter(|_| k == rows).ok_or_else(mismatch)?;
    let batched =
        |rows, columns| -> Shape { batch.iter().copied().chain([rows, columns]).collect() };
    let shape = batched(n, m);
    element_count(&shape)?;
    if k == 0 {
        return Ok(Node::Elementwise(Expr::constant(0.0, shape)));
    }
    let (a, b) = (a.broadcast(&batched(n, k))?, b.broadcast(&batched(k, m))?);
    Ok(Node::Product { a, b, epilogue: Expr { shape, terms: vec![Term::Product] } })
}

/// A backend may expand a matrix of each factor in working space. This is how much more that
/// takes than the memory that the factors were broadcast from.
fn expansion_bytes(matmul: &Matmul) -> f64 {
    let [n, k, m] = matmul.sizes();
    let excess = |factor: &Expr, len: usize| {
        len.saturating_sub(factor.views().map(View::distinct_len).max().unwrap_or(0))
    };
    (size_of::<f32>() * (excess(&matmul.a, n * k) + excess(&matmul.b, k * m))) as f64
}

/// Picks the operand to stream, and transposes the whole product if that one is column-major.
fn oriented(mut target: View, mut a: Expr, mut b: Expr, mut epilogue: Expr) -> Matmul {
    fn distinct(expr: &Expr) -> (usize, Option<&View>) {
        let largest = expr.views().max_by_key(|view| view.distinct_len());
        (largest.map_or(0, View::distinct_len), largest)
    }
    let candidates = [
        (Streamed::B, distinct(&b)),
        (Streamed::A, distinct(&a)),
        (Streamed::Target, (target.len(), Some(&target))),
    ];
    let (mut streamed, (_, view)) =
        candidates.into_iter().max_by_key(|(_, (len, _))| *len).unwrap_or(candidates[2]);
    let is_column_major = view.is_some_and(|view| match view.dims[..] {
        [.., rows, columns] => {
            rows.size > 1 && rows.stride > 0 && (columns.size == 1 || rows.stride < columns.stride)
        }
        _ => false,
    });
    if is_column_major {
        std::mem::swap(&mut a, &mut b);
        target.transpose();
        [&mut a, &mut b, &mut epilogue].into_iter().for_each(Expr::transpose);
        streamed = match streamed {
            Streamed::A => Streamed::B,
            Streamed::B => Streamed::A,
            Streamed::Target => Streamed::Target,
        };
    }
    if streamed == Streamed::B && target.dims.len() > 2 {
        streamed = Streamed::Target;
    }
    Matmul { target, a, b, epilogue, streamed, may_differ: false }
}
