//! The memory behind tensors and arenas.
//!
//! It differs from a `Vec<u8>` in two ways. It starts on a cache line, so it can be viewed as any
//! element type. And a request that is too large gives an error, where a `Vec` would end the process.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::{Result, error};

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// From this size on, memory comes straight from the system: it is zeroed only when first
/// touched, can sit in huge pages, and goes back as soon as it is dropped.
const MMAP_THRESHOLD: usize = 1 << 20;

enum Memory {
    /// Whole cache lines, so up to 63 bytes more than were asked for.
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
        if len < MMAP_THRESHOLD {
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
