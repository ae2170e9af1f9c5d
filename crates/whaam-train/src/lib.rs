//! Autodiff, losses and optimisers, all as graph builders.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod autodiff;
pub mod distributed;
mod loss;
mod optim;
mod step;

pub use autodiff::backpropagate;
pub use loss::{Loss, LossKind, mean_loss};
pub use optim::schedule::{Decay, Schedule};
pub use optim::update::flushed;
pub use optim::{Optimizer, Rule};
pub use step::{
    EntryPoint, HYPERPARAMETERS, TrainingStep, Updating, diverged, finite, training_step,
};
