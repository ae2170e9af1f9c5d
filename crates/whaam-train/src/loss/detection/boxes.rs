//! Boxes as values of a graph, and how much they overlap.

use std::f64::consts::PI;

use whaam_ir::{Unary, Val};

/// Keeps a box without an area from dividing by 0.
const EPSILON: f64 = 1e-7;

/// Boxes, as a tensor for each side.
#[derive(Clone, Copy)]
pub(super) struct Boxes<'b> {
    pub left: Val<'b>,
    pub top: Val<'b>,
    pub right: Val<'b>,
    pub bottom: Val<'b>,
}

impl<'b> Boxes<'b> {
    pub fn map(self, change: impl Fn(Val<'b>) -> Val<'b>) -> Self {
        let [left, top, right, bottom] = [self.left, self.top, self.right, self.bottom].map(change);
        Self { left, top, right, bottom }
    }

    fn width(self) -> Val<'b> {
        self.right - self.left
    }

    fn height(self) -> Val<'b> {
        self.bottom - self.top
    }

    fn area(self) -> Val<'b> {
        self.width() * self.height()
    }

    fn angle(self) -> Val<'b> {
        (self.width() / (self.height() + EPSILON)).apply(Unary::Atan)
    }

    /// The intersection over the union, less a penalty for the distance between the centres and one for
    /// unlike proportions: equation 10 of Zheng et al. (2020). The two sides broadcast.
    pub fn complete_iou(self, other: Self) -> Val<'b> {
        let common = Self {
            left: self.left.max(other.left),
            top: self.top.max(other.top),
            right: self.right.min(other.right),
            bottom: self.bottom.min(other.bottom),
        };
        let intersection = common.width().max(0.0) * common.height().max(0.0);
        let iou = intersection / (self.area() + other.area() - intersection + EPSILON);

        let hull = Self {
            left: self.left.min(other.left),
            top: self.top.min(other.top),
            right: self.right.max(other.right),
            bottom: self.bottom.max(other.bottom),
        };
        let squared = |value: Val<'b>| value * value;
        let across = ((self.left + self.right) - (other.left + other.right)) * 0.5;
        let down = ((self.top + self.bottom) - (other.top + other.bottom)) * 0.5;
        let diagonal = squared(hull.width()) + squared(hull.height()) + EPSILON;
        let distance = (squared(across) + squared(down)) / diagonal;

        let mismatch = squared(self.angle() - other.angle()) * (4.0 / (PI * PI));
        // The paper treats this factor as a constant.
        let trade_off = (mismatch / ((1.0 + EPSILON) - iou + mismatch)).detach();
        iou - distance - trade_off * mismatch
    }
}
