//! Whole jobs in one call: train, evaluate, predict and profile.
//!
//! The command and the Python functions of the same names only parse their arguments into
//! [`JobOptions`](crate::JobOptions), call these, and print what comes back. So all give the same
//! results, to the byte.

pub(crate) mod evaluate;
pub(crate) mod event;
pub(crate) mod options;
pub(crate) mod predict;
pub(crate) mod profile;
pub(crate) mod setup;
mod teacher;
pub(crate) mod train;
mod verdict;
