//! Packs buffers with known lifetimes into one arena.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Offsets are multiples of this.
pub const ALIGNMENT: usize = 64;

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
    fn padded(&self) -> usize {
        self.bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT)
    }
}

/// Where each buffer lies.
#[derive(Debug, Default)]
pub struct Arena {
    /// The offset of each buffer.
    pub offsets: Vec<usize>,
    /// The size of the arena, which saturates.
    pub bytes: usize,
}

/// The free ranges below the top of a growing arena.
#[derive(Default)]
struct Gaps {
    by_offset: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
    top: usize,
}

impl Gaps {
    fn remove(&mut self, offset: usize, size: usize) {
        self.by_offset.remove(&offset);
        self.by_size.remove(&(size, offset));
    }

    /// Takes the smallest gap that fits.
    fn take(&mut self, bytes: usize) -> usize {
        let Some(&(size, offset)) = self.by_size.range((bytes, 0)..).next() else {
            let offset = self.top;
            self.top = offset.saturating_add(bytes);
            return offset;
        };
        self.remove(offset, size);
        self.release(offset + bytes, size - bytes);
        offset
    }

    fn release(&mut self, mut offset: usize, mut size: usize) {
        if size == 0 || self.top == usize::MAX {
            return;
        }
        if let Some(&next) = self.by_offset.get(&(offset + size)) {
            self.remove(offset + size, next);
            size += next;
        }
        if let Some((&start, &previous)) = self.by_offset.range(..offset).next_back()
            && start + previous == offset
        {
            self.remove(start, previous);
            (offset, size) = (start, size + previous);
        }
        if offset + size == self.top {
            self.top = offset;
        } else {
            self.by_offset.insert(offset, size);
            self.by_size.insert((size, offset));
        }
    }
}

/// Placing by size takes quadratic time, so it is not tried on more buffers than this.
const MOST_PLACED_BY_SIZE: usize = 4096;

/// The total size of the buffers that are live during each of `kernels`.
pub fn live_bytes(buffers: &[Lifetime], kernels: usize) -> Vec<usize> {
    let mut changes = vec![0_i128; kernels + 2];
    for buffer in buffers {
        changes[buffer.first] += buffer.padded() as i128;
        changes[buffer.last + 1] -= buffer.padded() as i128;
    }
    let totals = changes[..kernels].iter().scan(0, |total, change| {
        *total += change;
        Some(*total)
    });
    totals.map(|total| total.try_into().unwrap_or(usize::MAX)).collect()
}

/// Gives each buffer an offset. Packing in order of time reuses memory that is still in cache, so
/// it is kept unless it wastes more than a hundredth of the peak.
pub fn pack(buffers: &[Lifetime]) -> Arena {
    let arena = pack_in_time(buffers);
    let kernels = buffers.iter().map(|buffer| buffer.last + 1).max().unwrap_or(0);
    let peak = live_bytes(buffers, kernels).into_iter().max().unwrap_or(0);
    if arena.bytes - peak <= peak / 100 || buffers.len() > MOST_PLACED_BY_SIZE {
        return arena;
    }
    std::cmp::min_by_key(arena, pack_by_size(buffers), |arena| arena.bytes)
}

/// Places the largest first, each at the lowest offset that is free for all its life.
fn pack_by_size(buffers: &[Lifetime]) -> Arena {
    let mut order: Vec<usize> = (0..buffers.len()).filter(|&id| buffers[id].bytes > 0).collect();
    order.sort_by_key(|&id| Reverse((buffers[id].bytes, buffers[id].last - buffers[id].first)));
    let mut arena = Arena { offsets: vec![0; buffers.len()], bytes: 0 };
    let mut placed: Vec<(usize, Lifetime)> = Vec::new();
    for id in order {
        let (buffer, mut offset) = (buffers[id], 0_usize);
        for (start, other) in placed
            .iter()
            .filter(|(_, other)| other.first <= buffer.last && buffer.first <= other.last)
        {
            if offset.saturating_add(buffer.padded()) <= *start {
                break;
            }
            offset = offset.max(start.saturating_add(other.padded()));
        }
        placed.insert(placed.partition_point(|other| other.0 < offset), (offset, buffer));
        (arena.offsets[id], arena.bytes) =
            (offset, arena.bytes.max(offset.saturating_add(buffer.padded())));
    }
    arena
}

/// Places the buffers in the order in which they come to life.
fn pack_in_time(buffers: &[Lifetime]) -> Arena {
    let events = buffers.iter().enumerate();
    let mut events: Vec<_> = events
        .flat_map(|(id, buffer)| [(buffer.first, false, id), (buffer.last, true, id)])
        .collect();
    events.sort_unstable();
    let (mut gaps, mut arena) =
        (Gaps::default(), Arena { offsets: vec![0; buffers.len()], bytes: 0 });
    for (_, dies, id) in events {
        match (dies, buffers[id].padded()) {
            (_, 0) => {}
            (true, bytes) => gaps.release(arena.offsets[id], bytes),
            (false, bytes) => arena.offsets[id] = gaps.take(bytes),
        }
        arena.bytes = arena.bytes.max(gaps.top);
    }
    arena
}
