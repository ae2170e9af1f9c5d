//! The programs of PopART's sessions: replicas of a model, its anchors, and PopART's optimisers.

mod backward;
mod optimizer;
mod precision;
mod program;
mod replicas;
mod request;
mod state;
mod training;
mod update;

pub use optimizer::Optimizer;
pub use program::{CONTROLS, Model, Step, step};
pub use request::{Request, Subject};
