//! Autodiff, losses and optimisers, all as graph builders.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod autodiff;
mod control;
mod ctc;
pub mod distributed;
mod loss;
mod optimizer;
pub mod popart;
mod rules;
mod schedule;
mod slots;
mod step;
mod update;

pub use autodiff::backpropagate;
pub use loss::{Loss, LossKind, mean_loss};
pub use optimizer::{Optimizer, Rule};
pub use schedule::{Decay, Schedule};
pub use step::{EntryPoint, HYPERPARAMETERS, TrainingStep, Updating, diverged, training_step};
