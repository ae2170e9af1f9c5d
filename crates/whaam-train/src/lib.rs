//! Autodiff, losses and optimisers, all as graph builders.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod autodiff;
mod control;
mod loss;
mod optimizer;
mod rules;
mod step;

pub use autodiff::backpropagate;
pub use loss::{Loss, LossKind};
pub use optimizer::Optimizer;
pub use step::{EntryPoint, HYPERPARAMETERS, TrainingStep, Updating, training_step};
