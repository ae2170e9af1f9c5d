//! Packs buffers with known lifetimes into one block of memory, the arena.
//!
//! Buffers that are never live during the same kernel may share bytes. The smallest packing is
//! NP-hard to find, so there are two heuristics: one replays the run through a best-fit allocator,
//! and the other places the largest buffers first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Offsets are multiples of this, which is a cache line and the widest vector.
pub const ALIGNMENT: usize = 64;

/// Placing by size takes quadratic time, so it is not tried on more buffers than this.
const MOST_PLACED_BY_SIZE: usize = 4096;

/// A buffer that must not share memory with any other that is live during one of its kernels.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    /// Its size.
    pub bytes: usize,
    /// The first kernel that touches it.
    pub first: usize,
    /// The last kernel that touches it.
    pub last: usize,
}

impl Lifetime {
    /// Keeps the buffer alive at least until `kernel`.
    pub(super) fn extend_to(&mut self, kernel: usize) {
        self.last = self.last.max(kernel);
    }

    fn padded_bytes(&self) -> usize {
        self.bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

/// Where each buffer lies.
#[derive(Debug, Default)]
pub struct Arena {
    /// The offset of each buffer.
    pub offsets: Vec<usize>,
    /// The size of the arena. It saturates, so that an absurd plan fails when it is allocated.
    pub bytes: usize,
}

/// Gives each buffer an offset.
pub fn pack(buffers: &[Lifetime]) -> Arena {
    // Packing in order of time hands out memory that was just freed and is still in the cache. So
    // it is kept unless it wastes more than a hundredth of the peak, which no packing can beat.
    let in_time = pack_in_time(buffers);
    let kernel_count = buffers.iter().map(|buffer| buffer.last + 1).max().unwrap_or(0);
    let peak = live_bytes(buffers, kernel_count).into_iter().max().unwrap_or(0);
    if in_time.bytes - peak <= peak / 100 || buffers.len() > MOST_PLACED_BY_SIZE {
        return in_time;
    }

    let by_size = pack_by_size(buffers);
    if by_size.bytes < in_time.bytes { by_size } else { in_time }
}

/// The total size of the buffers that are live during each kernel.
pub fn live_bytes(buffers: &[Lifetime], kernel_count: usize) -> Vec<usize> {
    // A buffer that was allocated after the last kernel has `kernel_count` as its `last`.
    let mut changes = vec![0_i128; kernel_count + 2];
    for buffer in buffers {
        changes[buffer.first] += buffer.padded_bytes() as i128;
        changes[buffer.last + 1] -= buffer.padded_bytes() as i128;
    }

    let mut live = 0;
    let mut totals = Vec::with_capacity(kernel_count);
    for change in &changes[..kernel_count] {
        live += change;
        totals.push(usize::try_from(live).unwrap_or(usize::MAX));
    }
    totals
}

/// A buffer with its offset.
struct Placed {
    offset: usize,
    buffer: Lifetime,
}

/// Places the largest first, each at the lowest offset that is free for all its life.
fn pack_by_size(buffers: &[Lifetime]) -> Arena {
    let mut order: Vec<usize> = (0..buffers.len()).filter(|&id| buffers[id].bytes > 0).collect();
    order.sort_by_key(|&id| {
        let Lifetime { bytes, first, last } = buffers[id];
        Reverse((bytes, last - first))
    });

    let mut arena = Arena { offsets: vec![0; buffers.len()], bytes: 0 };
    let mut placed: Vec<Placed> = Vec::new();
    for id in order {
        let buffer = buffers[id];
        let offset = lowest_free_offset(&placed, &buffer);
        let position = placed.partition_point(|other| other.offset < offset);
        placed.insert(position, Placed { offset, buffer });

        arena.offsets[id] = offset;
        arena.bytes = arena.bytes.max(offset.saturating_add(buffer.padded_bytes()));
    }
    arena
}

/// The first gap for `buffer` between those of `placed`, sorted by offset, that are live with it.
fn lowest_free_offset(placed: &[Placed], buffer: &Lifetime) -> usize {
    let mut offset = 0_usize;
    for other in placed.iter().filter(|other| other.buffer.overlaps(buffer)) {
        if offset.saturating_add(buffer.padded_bytes()) <= other.offset {
            break;
        }
        offset = offset.max(other.offset.saturating_add(other.buffer.padded_bytes()));
    }
    offset
}

/// At one kernel, all allocations come before all releases: its outputs may not reuse the memory
/// of inputs that it is still reading.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    Allocate,
    Release,
}

/// Events sort by their fields, in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    kernel: usize,
    action: Action,
    buffer: usize,
}

/// Places the buffers in the order in which they come to life.
fn pack_in_time(buffers: &[Lifetime]) -> Arena {
    let mut events = Vec::new();
    for (buffer, lifetime) in buffers.iter().enumerate() {
        if lifetime.bytes > 0 {
            events.push(Event { kernel: lifetime.first, action: Action::Allocate, buffer });
            events.push(Event { kernel: lifetime.last, action: Action::Release, buffer });
        }
    }
    events.sort_unstable();

    let mut allocator = BestFitAllocator::default();
    let mut arena = Arena { offsets: vec![0; buffers.len()], bytes: 0 };
    for Event { action, buffer, .. } in events {
        let bytes = buffers[buffer].padded_bytes();
        match action {
            Action::Allocate => arena.offsets[buffer] = allocator.allocate(bytes),
            Action::Release => allocator.release(Gap { bytes, offset: arena.offsets[buffer] }),
        }
        arena.bytes = arena.bytes.max(allocator.top);
    }
    arena
}

/// A free range of the arena. Gaps sort by size, and then by offset.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Gap {
    bytes: usize,
    offset: usize,
}

impl Gap {
    fn end(self) -> usize {
        self.offset + self.bytes
    }
}

/// Hands out offsets in an arena that grows as needed.
#[derive(Default)]
struct BestFitAllocator {
    /// The gaps below `top`, to find the neighbours of a range. No two touch.
    by_offset: BTreeMap<usize, Gap>,
    /// The same gaps, to find the smallest that fits.
    by_size: BTreeSet<Gap>,
    /// Everything from here on is free.
    top: usize,
}

impl BestFitAllocator {
    /// Takes the start of the smallest gap that fits, or else grows the arena.
    fn allocate(&mut self, bytes: usize) -> usize {
        let Some(&gap) = self.by_size.range(Gap { bytes, offset: 0 }..).next() else {
            let offset = self.top;
            self.top = offset.saturating_add(bytes);
            return offset;
        };
        self.remove(gap);
        self.release(Gap { bytes: gap.bytes - bytes, offset: gap.offset + bytes });
        gap.offset
    }

    /// Frees a range, and joins it with the gaps that it touches.
    fn release(&mut self, mut gap: Gap) {
        // Once the top has saturated, offsets mean nothing and their sums could overflow.
        if gap.bytes == 0 || self.top == usize::MAX {
            return;
        }

        if let Some(&above) = self.by_offset.get(&gap.end()) {
            self.remove(above);
            gap.bytes += above.bytes;
        }
        if let Some((_, &below)) = self.by_offset.range(..gap.offset).next_back()
            && below.end() == gap.offset
        {
            self.remove(below);
            gap = Gap { bytes: below.bytes + gap.bytes, offset: below.offset };
        }

        if gap.end() == self.top {
            self.top = gap.offset;
        } else {
            self.by_offset.insert(gap.offset, gap);
            self.by_size.insert(gap);
        }
    }

    fn remove(&mut self, gap: Gap) {
        self.by_offset.remove(&gap.offset);
        self.by_size.remove(&gap);
    }
}
