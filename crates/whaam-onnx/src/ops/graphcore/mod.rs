//! The domain `ai.graphcore`, which holds the ops that Graphcore's PopART adds to ONNX.
//!
//! They are part of the importer, and not of the crate `whaam-popart`, because a file that PopART wrote
//! loads in any session or trainer. Each op has the inputs, attributes and defaults of PopART's.

mod beam_search;
mod calls;
mod collectives;
mod conv;
mod dynamic;
mod elementwise;
mod layers;
mod losses;
mod movement;
mod ordering;
mod print;
mod scatter;
mod splines;

use whaam_ir::{Dim, Val};

pub(super) const TABLES: &[&[super::Operator]] = &[
    beam_search::OPERATORS,
    calls::OPERATORS,
    collectives::OPERATORS,
    conv::OPERATORS,
    dynamic::OPERATORS,
    elementwise::OPERATORS,
    layers::OPERATORS,
    losses::OPERATORS,
    movement::OPERATORS,
    ordering::OPERATORS,
    print::OPERATORS,
    scatter::OPERATORS,
    splines::OPERATORS,
];

/// Whether `value` may have `shape`: the ranks agree, and no two lengths are known to differ.
fn may_have_shape(value: Val<'_>, shape: &[Dim]) -> bool {
    value.rank() == shape.len()
        && value.shape().iter().zip(shape).all(|(found, &expected)| !found.contradicts(expected))
}
