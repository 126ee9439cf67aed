//! Checks and records collectives.

use super::{Gradient, Recorder, Token};
use crate::Result;
use crate::error::require;
use crate::limits::{Limit, Meter};
use crate::message::{Operator, Pattern};
use crate::plan::{Binary, Collective, Expr, Op, Shape, View};

impl Recorder {
    /// For all-reduce and broadcast, `target` and `source` must be the same view.
    pub fn collective(
        &mut self,
        pattern: Pattern,
        target: View,
        source: View,
        world_size: usize,
    ) -> Result<()> {
        let (given, shape) = (target.shape(), source.shape());
        let needed: Shape = match pattern {
            Pattern::AllGather => [world_size].into_iter().chain(shape.iter().copied()).collect(),
            Pattern::AllToAll => {
                require!(
                    shape.first() == Some(&world_size),
                    "the first axis must have an entry for each of {world_size} ranks, and the shape is {shape:?}"
                );
                shape
            }
            Pattern::Broadcast { root } => {
                require!(root < world_size, "there is no rank {root} among {world_size}");
                shape
            }
            Pattern::AllReduce(_) => shape,
        };
        require!(given == needed, "the target must have the shape {needed:?}, not {given:?}");
        let (dtype, received) = (self.buffers.dtype(&source), self.buffers.dtype(&target));
        require!(dtype == received, "the source is {dtype}, and the target {received}");
        require!(
            !(dtype.is_fp8() && matches!(pattern, Pattern::AllReduce(_))),
            "{dtype} is too coarse to reduce; cast to bf16, or use `QuantizedMean`"
        );

        let bytes = |view: &View| view.len() as f64 * dtype.size() as f64;
        self.meter.charge(Limit::SentBytes, bytes(&source))?;
        self.meter.charge(Limit::TensorBytes, bytes(&target))?;
        self.push(Op::Collective(Collective { pattern, target, source, by_host: false }))
    }

    pub fn average_in_place(&mut self, view: View, world_size: usize) -> Result<()> {
        let ranks = Token::Constant(world_size as f64);
        self.assign(
            view.clone(),
            vec![Token::Tensor(view.clone()), ranks, Token::Binary(Binary::Divide)],
        )?;
        self.collective(Pattern::AllReduce(Operator::Sum), view.clone(), view, world_size)
    }

    /// Plain averaging by the host, which no limit applies to.
    pub fn average_exactly(&mut self, gradient: &Gradient, world_size: usize) -> Result<()> {
        let Gradient { input, output } = gradient.clone();
        let ranks = Expr::constant(world_size as f64, input.shape());
        let share = Op::Assign {
            target: output.clone(),
            source: Expr::from(input).binary(Binary::Divide, ranks),
        };
        let pattern = Pattern::AllReduce(Operator::Sum);
        let sum = Op::Collective(Collective {
            pattern,
            target: output.clone(),
            source: output,
            by_host: true,
        });

        let hooks_meter = std::mem::replace(&mut self.meter, Meter::unlimited());
        let outcome = self.push(share).and_then(|()| self.push(sum));
        self.meter = hooks_meter;
        outcome
    }
}
