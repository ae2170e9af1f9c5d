//! Autodiff, losses and optimisers, all as builders of graph nodes.
//!
//! Nothing here computes on tensors. [`training_step`] takes a model's program and adds a [`Loss`],
//! its gradients from [`backpropagate`] and an [`Optimizer`]'s update to the same graph. The
//! compiler then treats the whole step like any other program.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod autodiff;
mod loss;
mod optim;
mod step;

pub use autodiff::{backpropagate, varying_values};
pub use loss::distillation::Matching;
pub use loss::{
    AppliedFormula, BOXES_INPUT, DetectionLoss, Formula, LabelKind, Loss, LossArgument, LossInput,
    LossKind, LossTerms, MASKS_INPUT, REFERENCE_INPUT, SegmentationLoss, WEIGHTS_INPUT, divisor,
    mean,
};
pub use optim::{Decay, Optimizer, Rule, Schedule, UpdateSpan, flushed};
pub use step::{
    EntryPoint, Gradients, HYPERPARAMETERS, ModelWithLoss, NoPeers, Objective, Peers, StepBuilder,
    StepSettings, TrainableWeight, TrainingStep, attach_loss, diverged, finite, is_accumulated,
    training_step, value_ids,
};
