//! The memory behind tensors and arenas.
//!
//! It differs from a `Vec<u8>` in two ways. It starts on a cache line, so it can be viewed as any
//! element type. And a request that is too large gives an error, where a `Vec` would end the process.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::{Error, Result, error};

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// From this size on, memory comes straight from the system: it is zeroed only when first
/// touched, can sit in huge pages, and goes back as soon as it is dropped.
const MMAP_THRESHOLD: usize = 1 << 20;
const HAS_MMAP: bool = cfg!(not(target_family = "wasm"));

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
        if len < MMAP_THRESHOLD || !HAS_MMAP {
            let line_count = len.div_ceil(size_of::<CacheLine>());
            let mut lines = Vec::new();
            lines.try_reserve_exact(line_count).map_err(|_| out_of_memory(len))?;
            lines.resize(line_count, CacheLine([0; 64]));
            return Ok(Self { memory: Memory::Heap(lines), len });
        }
        let map = MmapMut::map_anon(len).map_err(|_| out_of_memory(len))?;
        // Only a hint: a system without huge pages refuses it and works all the same.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { memory: Memory::Mapped(map), len })
    }
}

fn out_of_memory(len: usize) -> Error {
    let gibibytes = len as f64 / f64::from(1 << 30);
    error!(Memory, "cannot allocate {gibibytes:.1} GiB of memory")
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
