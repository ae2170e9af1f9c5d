//! Where a picture lands on the canvas that a model takes, after all crops, resizes and flips.
//!
//! A picture's mask, target and boxes go through the same [`Placement`], so that random changes treat
//! them alike. Answers go back through it, to the picture's own pixels.
//!
//! Sizes and points are `[height, width]`. A pixel reaches from its number to the next.

use fastrand::Rng;

use super::preprocess::Preprocess;

/// The least share of each side that a random crop keeps.
const MIN_CROP_SHARE: f64 = 0.7;

/// Random changes to the pictures that a model trains on.
#[derive(Clone, Copy, Default)]
pub struct Augment {
    /// Mirrors half of them.
    pub flip: bool,
    /// Takes a random part of each.
    pub crop: bool,
}

/// How one picture is put on its canvas.
#[derive(Clone, Copy)]
pub struct Placement {
    /// Whether it is mirrored, before all else.
    pub(super) is_mirrored: bool,
    /// Whether it is the middle that is kept, and not a random part.
    pub(super) is_centred: bool,
    /// The rows, and then the columns.
    pub(super) axes: [AxisPlacement; 2],
}

/// What happens along one axis, in order.
#[derive(Clone, Copy)]
pub(super) struct AxisPlacement {
    pub original: usize,
    /// The pixels that a first crop drops at the start, and those that it keeps.
    pub first_margin: usize,
    pub first_kept: usize,
    /// The part of those that is resized.
    pub part: Stretch,
    /// What it is resized to. It lies in the middle of the canvas.
    pub filled: usize,
    pub canvas: usize,
}

/// A stretch of one axis of a picture, in pixels and fractions of them.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub start: f64,
    pub len: f64,
}

impl AxisPlacement {
    /// Whether all that the first crop leaves is kept, at its size.
    pub fn keeps_pixels(self) -> bool {
        self.filled == self.first_kept && self.part.len >= (self.first_kept as f64).next_down()
    }

    /// An odd margin has its larger half at the end.
    fn border(self) -> f64 {
        ((self.canvas - self.filled) / 2) as f64
    }

    fn start(self) -> f64 {
        self.first_margin as f64 + self.part.start
    }

    fn scale(self) -> f64 {
        self.filled as f64 / self.part.len
    }
}

impl Placement {
    /// The size of the picture.
    pub fn original(&self) -> [usize; 2] {
        self.axes.map(|axis| axis.original)
    }

    /// The size of the canvas.
    pub fn canvas(&self) -> [usize; 2] {
        self.axes.map(|axis| axis.canvas)
    }

    /// Where the picture starts and ends along `axis` of the canvas. The rest is filled with a colour.
    pub fn covered(&self, axis: usize) -> [f64; 2] {
        let placed = self.axes[axis];
        [placed.border(), placed.border() + placed.filled as f64]
    }

    /// Where a `position` along `axis` of the picture is on the canvas.
    pub fn to_canvas(&self, axis: usize, position: f64) -> f64 {
        let placed = self.axes[axis];
        (self.mirrored(axis, position) - placed.start()) * placed.scale() + placed.border()
    }

    /// The inverse of [`Self::to_canvas`].
    pub fn to_picture(&self, axis: usize, position: f64) -> f64 {
        let placed = self.axes[axis];
        self.mirrored(axis, (position - placed.border()) / placed.scale() + placed.start())
    }

    fn mirrored(&self, axis: usize, position: f64) -> f64 {
        if self.is_mirrored && axis == 1 {
            self.axes[1].original as f64 - position
        } else {
            position
        }
    }

    /// The same view of a picture of the `original` size that shows the same scene, on another `canvas`.
    pub(super) fn rescaled(&self, original: [usize; 2], canvas: [usize; 2]) -> Self {
        let axes = [0, 1].map(|axis| {
            let placed = self.axes[axis];
            let factor = original[axis] as f64 / placed.original as f64;
            let start = placed.start() * factor;
            AxisPlacement {
                original: original[axis],
                first_margin: 0,
                first_kept: original[axis],
                part: Stretch::within(start, placed.part.len * factor, original[axis]),
                filled: (placed.filled * canvas[axis] / placed.canvas).max(1),
                canvas: canvas[axis],
            }
        });
        Self { is_mirrored: self.is_mirrored, is_centred: false, axes }
    }
}

impl Stretch {
    /// The resizer refuses a part that rounding has pushed past the edge.
    fn within(start: f64, len: f64, whole: usize) -> Self {
        Self { start, len: len.min((whole as f64 - start).next_down()) }
    }
}

impl Preprocess {
    /// Where a picture of the `original` size lands. Stored runs rely on the order of the draws.
    pub(super) fn place(&self, original: [usize; 2], augment: Augment, rng: &mut Rng) -> Placement {
        let is_mirrored = augment.flip && rng.bool();
        // One share for both axes keeps the proportions.
        let share =
            if augment.crop { MIN_CROP_SHARE + (1.0 - MIN_CROP_SHARE) * rng.f64() } else { 1.0 };

        let first_kept = self.after_first_crop(original);
        let resized = self.resized(first_kept);
        let canvas = self.output_size(original);
        let axes = [0, 1].map(|axis| {
            let kept = canvas[axis].min(resized[axis]);
            let whole = first_kept[axis] as f64;
            let scale = whole / resized[axis] as f64;
            let len = whole.min(kept as f64 * scale * share);
            let start = if augment.crop {
                (whole - len) * rng.f64()
            } else {
                self.leading_margin(resized[axis] - kept) as f64 * scale
            };
            AxisPlacement {
                original: original[axis],
                first_margin: (original[axis] - first_kept[axis]) / 2,
                first_kept: first_kept[axis],
                part: Stretch::within(start, len, first_kept[axis]),
                filled: if self.fill.is_some() { kept } else { canvas[axis] },
                canvas: canvas[axis],
            }
        });
        Placement { is_mirrored, is_centred: !augment.crop, axes }
    }

    /// How many of the pixels that a centred crop drops from an axis come before it.
    pub(super) fn leading_margin(&self, dropped: usize) -> usize {
        if self.rounds_margin {
            (dropped as f64 / 2.0).round_ties_even() as usize
        } else {
            dropped / 2
        }
    }
}
