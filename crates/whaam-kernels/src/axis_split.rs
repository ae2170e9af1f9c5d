//! A dense tensor seen from one of its axes.

/// A row-major tensor as `[outer, len, inner]`, for a kernel that works along the middle axis.
///
/// Axis 2 of the shape `[2, 3, 5, 7]` has `outer` 6, `len` 5 and `inner` 7.
#[derive(Clone, Copy, Debug)]
pub struct AxisSplit {
    /// The product of the axes before it.
    pub outer: usize,
    /// The length of the axis.
    pub len: usize,
    /// The product of the axes after it, which is its stride.
    pub inner: usize,
}
