//! The programs of PopART's sessions: replicas of a model, its anchors, and PopART's optimisers.

mod backward;
mod optimizer;
mod precision;
mod replicas;
mod request;
mod state;
mod step;
mod training;
mod update;

pub use optimizer::Optimizer;
pub use request::{Anchor, GRADIENT, Request, Subject, Training};
pub use step::{CONTROLS, Model, Step, step};
