//! PopART's domain, `ai.graphcore`.

mod calls;
mod collectives;
mod decoder;
mod elementwise;
mod layers;
mod losses;
mod movement;
mod ordering;
mod print;
mod splines;
mod windows;

pub(super) const TABLES: &[&[super::Operator]] = &[
    calls::OPERATORS,
    collectives::OPERATORS,
    decoder::OPERATORS,
    elementwise::OPERATORS,
    layers::OPERATORS,
    losses::OPERATORS,
    movement::OPERATORS,
    ordering::OPERATORS,
    print::OPERATORS,
    splines::OPERATORS,
    windows::OPERATORS,
];
