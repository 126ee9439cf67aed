//! Builds formulas for the host's own work on whole tensors.

use super::{Binary, Buffer, Formula, Kind, Recorder, Reduction, Token, View};

/// As scratch memory, which no non-finite value has the host overwrite.
pub fn attach(recorder: &mut Recorder, buffer: Buffer) -> View {
    let id = recorder.attach(buffer.of_kind(Kind::Scratch));
    recorder.buffers.whole(id)
}

pub fn load(view: &View) -> Formula {
    vec![Token::Tensor(view.clone())]
}

pub fn constant(value: f64) -> Formula {
    vec![Token::Constant(value)]
}

pub fn apply(op: Binary, left: Formula, right: Formula) -> Formula {
    [left, right, vec![Token::Binary(op)]].concat()
}

pub fn reduce(reduction: Reduction, source: Formula) -> Formula {
    [source, vec![Token::Reduce(reduction, None)]].concat()
}
