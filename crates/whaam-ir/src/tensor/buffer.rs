//! Owned, aligned memory whose allocation may fail.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::{Result, error};

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// From this size on, memory comes straight from the system: it is zeroed only when first
/// touched, can sit in huge pages, and goes back as soon as it is dropped.
const MAPPED_FROM: usize = 1 << 20;

enum Memory {
    Heap(Vec<CacheLine>),
    Mapped(MmapMut),
}

/// Bytes that start on a cache line.
pub struct Buffer {
    memory: Memory,
    len: usize,
}

impl Buffer {
    /// Allocates `len` zero bytes.
    pub fn zeroed(len: usize) -> Result<Self> {
        if len < MAPPED_FROM {
            let lines = vec![CacheLine([0; 64]); len.div_ceil(size_of::<CacheLine>())];
            return Ok(Self { memory: Memory::Heap(lines), len });
        }
        let map = MmapMut::map_anon(len).map_err(|_| {
            let gibibytes = len as f64 / f64::from(1 << 30);
            error!(Memory, "cannot allocate {gibibytes:.1} GiB of memory")
        })?;
        // Only a hint: a system without huge pages refuses it and works all the same.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { memory: Memory::Mapped(map), len })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.memory {
            Memory::Heap(lines) => &bytemuck::cast_slice(lines)[..self.len],
            Memory::Mapped(map) => map,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Heap(lines) => &mut bytemuck::cast_slice_mut(lines)[..self.len],
            Memory::Mapped(map) => map,
        }
    }
}
