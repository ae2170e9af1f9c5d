//! Adds what a custom loss or a gradient needs to a model.

mod calls;
mod gradient;
