//! Gives the kernels in f32 the few rows of a 16-bit image that are under a window.
//!
//! As the window moves down, each new row takes the place of one that it has left behind. So a task
//! widens each row only once.

use arrayvec::ArrayVec;

use super::span::Source;
use crate::conv::stencil::{Link, SourceRows};
use crate::{Floats, Isa};

/// The highest window.
pub(super) const MAX_ROWS: usize = 8;

pub(super) struct WidenedRows<'a> {
    /// One slot for each row of the window.
    slots: &'a mut [f32],
    row_len: usize,
    channels: usize,
    /// The offset in the images of the row that each slot holds.
    held: [Option<usize>; MAX_ROWS],
    links: ArrayVec<Link, MAX_ROWS>,
}

impl<'a> WidenedRows<'a> {
    pub fn new(slots: &'a mut [f32], row_len: usize, channels: usize) -> Self {
        Self { slots, row_len, channels, held: [None; MAX_ROWS], links: ArrayVec::new() }
    }

    /// Widens those of `rows` that are not held yet. They must be neighbours in `images`.
    pub fn widen(&mut self, isa: Isa, images: Floats<'_>, rows: SourceRows<'_>) -> Source<'_> {
        let row_len = self.row_len;
        let slot_count = self.slots.len() / row_len;
        self.links.clear();
        for link in rows.links {
            let start = rows.image_start + link.offset;
            let slot = start / row_len % slot_count;
            if self.held[slot] != Some(start) {
                self.held[slot] = Some(start);
                images.copy_to(isa, start, &mut self.slots[slot * row_len..][..row_len]);
            }
            self.links.push(Link { offset: slot * row_len, tap: link.tap });
        }
        Source { image: self.slots, rows: &self.links, channels: self.channels }
    }
}
