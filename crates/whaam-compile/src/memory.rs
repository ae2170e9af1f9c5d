//! Packs buffers with known lifetimes into one arena.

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

/// Places the buffers in the order in which they come to life.
pub fn pack(buffers: &[Lifetime]) -> Arena {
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
