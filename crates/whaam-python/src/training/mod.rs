//! The native side of `whaam.Trainer`, of its `fit`, and of custom losses.

pub(crate) mod builder;
pub(crate) mod fit;
pub(crate) mod trainer;
