//! What each family of ops computes.

pub(crate) mod control;
pub(crate) mod elementwise;
pub(crate) mod linear;
pub(crate) mod lists;
pub(crate) mod movement;
pub(crate) mod objects;
pub(crate) mod reduce;
