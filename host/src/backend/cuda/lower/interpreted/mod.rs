//! Passes as programs for the embedded kernels to interpret.

mod bits;
mod elementwise;
mod grid;
mod matmul;
mod pass;
mod reduce;
mod transforms;

use super::Lowering;
use super::formula::Formula;
use super::tensor::Operand;
use crate::Result;
use crate::plan::Op;
use pass::InterpretedStep;

impl Lowering<'_> {
    pub(super) fn interpreted_pass<'o>(&mut self, ops: impl Iterator<Item = &'o Op>) -> Result<()> {
        let mut steps = Vec::new();
        for op in ops {
            let step = match *op {
                Op::Assign { ref target, ref source } => {
                    InterpretedStep::store(self.operand(target), self.formula(source))
                }
                Op::Inspect { ref source } => InterpretedStep::inspect(self.operand(source)),
                Op::Reduce { ref target, ref source, reduction, length, inner } => {
                    let (target, source) = (self.operand(target), self.formula(source));
                    reduce::step(target, source, reduction, [length, inner])
                }
                Op::Matmul(ref matmul) => self.matmul(matmul, &mut steps)?,
                _ => {
                    self.walk(std::mem::take(&mut steps))?;
                    match op {
                        Op::Pack { target, source, bits } => self.pack(target, source, *bits),
                        Op::Unpack { target, source, bits } => self.unpack(target, source, *bits),
                        Op::Hadamard { target, source } => self.hadamard(target, source),
                        Op::Table { target, source, table, usage } => {
                            self.table(target, source, table, *usage)
                        }
                        _ => self.on_its_own(op),
                    }?;
                    continue;
                }
            };
            steps.push(step);
        }
        self.walk(steps)
    }

    pub(super) fn interpreted_assign(&mut self, target: Operand, source: Formula) -> Result<()> {
        self.walk(vec![InterpretedStep::store(target, source)])
    }
}
