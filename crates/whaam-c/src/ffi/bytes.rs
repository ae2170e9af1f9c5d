//! Bytes that belong to the caller.

use serde::Serialize;
use whaam::Result;
use whaam_ir::error;

/// A `whaam_bytes`, followed by what it points to.
#[repr(C)]
pub(crate) struct OwnedBytes {
    data: *const u8,
    size: usize,
    storage: Vec<u8>,
}

impl OwnedBytes {
    pub fn new(mut storage: Vec<u8>) -> Result<Self> {
        let size = storage.len();
        storage.try_reserve_exact(1).map_err(|_| error!(Memory, "cannot allocate {size} bytes"))?;
        storage.push(0);
        Ok(Self { data: storage.as_ptr(), size, storage })
    }

    pub fn json(value: impl Serialize) -> Result<Self> {
        Self::new(serde_json::to_vec(&value).map_err(|why| error!(Internal, "{why}"))?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn whaam_bytes_free(_bytes: Option<Box<OwnedBytes>>) {}
