//! The objects of cuDNN's graph API. Each is created empty, given attributes, and then *finalised*,
//! after which its attributes can only be read.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::*;
use cudarc::cudnn::sys::{
    cudnnBackendHeurMode_t, cudnnConvolutionMode_t, cudnnDataType_t, cudnnNanPropagation_t,
    cudnnPointwiseMode_t, cudnnStatus_t,
};
use whaam_ir::{Result, bail};

use crate::device::functions::cudnn::{
    self as sys, cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t,
    cudnnBackendDescriptor_t, cudnnBackendDescriptorType_t, cudnnHandle_t,
};

/// Turns a status of cuDNN into a result.
pub(super) fn check(status: c_int) -> Result<()> {
    if status == cudnnStatus_t::CUDNN_STATUS_SUCCESS as c_int {
        return Ok(());
    }
    if status == cudnnStatus_t::CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED as c_int {
        bail!(Memory, "the GPU has too little memory left for cuDNN; use a smaller batch");
    }
    // The last byte stays 0, and so ends a message that is too long.
    let mut message = [0_u8; 512];
    // SAFETY: the call writes no more bytes than it is told.
    unsafe { sys::cudnnGetLastErrorString(message.as_mut_ptr().cast(), message.len() - 1) };
    let message = CStr::from_bytes_until_nul(&message).unwrap_or_default().to_string_lossy();
    bail!(Unsupported, "cuDNN failed with status {status}: {message}")
}

/// A type whose values are laid out as cuDNN expects those of [`Self::TYPE`].
pub(super) trait Value {
    const TYPE: cudnnBackendAttributeType_t;
}

macro_rules! values {
    ($($ty:ty => $name:ident,)*) => {
        $(impl Value for $ty {
            const TYPE: cudnnBackendAttributeType_t = $name;
        })*
    };
}

/// An address on the device.
#[repr(transparent)]
pub(super) struct DevicePointer(pub u64);

values! {
    bool => CUDNN_TYPE_BOOLEAN,
    i64 => CUDNN_TYPE_INT64,
    f32 => CUDNN_TYPE_FLOAT,
    DevicePointer => CUDNN_TYPE_VOID_PTR,
    cudnnHandle_t => CUDNN_TYPE_HANDLE,
    cudnnBackendDescriptor_t => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
    cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    cudnnNanPropagation_t => CUDNN_TYPE_NAN_PROPOGATION,
    cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE,
}

/// One object, which is destroyed when dropped.
pub(super) struct Descriptor {
    raw: cudnnBackendDescriptor_t,
    /// Those that it refers to. cuDNN does not promise to copy them.
    parts: Vec<Descriptor>,
}

impl Descriptor {
    pub fn new(kind: cudnnBackendDescriptorType_t) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the call writes one handle.
        check(unsafe { sys::cudnnBackendCreateDescriptor(kind, &raw mut raw) })?;
        Ok(Self { raw, parts: Vec::new() })
    }

    pub fn raw(&self) -> cudnnBackendDescriptor_t {
        self.raw
    }

    /// Sets an attribute. Descriptors among the `values` must outlive this one.
    pub fn with<T: Value>(self, name: Name, values: &[T]) -> Result<Self> {
        let count = values.len() as i64;
        // SAFETY: the call copies `count` values of the type that it is told.
        check(unsafe {
            sys::cudnnBackendSetAttribute(self.raw, name, T::TYPE, count, values.as_ptr().cast())
        })?;
        Ok(self)
    }

    /// Sets an attribute to another descriptor, which then lives as long as this one.
    pub fn with_part(self, name: Name, part: Self) -> Result<Self> {
        Ok(self.with(name, &[part.raw])?.keeping([part]))
    }

    /// Keeps `parts` alive for as long as it lives.
    pub fn keeping(mut self, parts: impl IntoIterator<Item = Self>) -> Self {
        self.parts.extend(parts);
        self
    }

    pub fn finalized(self) -> Result<Self> {
        // SAFETY: the descriptor and its parts are alive.
        check(unsafe { sys::cudnnBackendFinalize(self.raw) })?;
        Ok(self)
    }

    /// Fills the start of `values` from an attribute, and returns the count that cuDNN gives.
    ///
    /// # Safety
    /// `T` must be laid out as cuDNN's `ty`, and allow any value that cuDNN may write.
    unsafe fn read<T>(
        &self,
        name: Name,
        ty: cudnnBackendAttributeType_t,
        values: &mut [T],
    ) -> Result<usize> {
        let capacity = values.len() as i64;
        let start = if values.is_empty() { null_mut() } else { values.as_mut_ptr().cast() };
        let mut count = 0;
        // SAFETY: the call writes one count, and at most `capacity` values.
        check(unsafe {
            sys::cudnnBackendGetAttribute(self.raw, name, ty, capacity, &raw mut count, start)
        })?;
        Ok(count as usize)
    }

    pub fn integer(&self, name: Name) -> Result<i64> {
        let mut value = [0_i64];
        // SAFETY: the types agree.
        unsafe { self.read(name, CUDNN_TYPE_INT64, &mut value)? };
        Ok(value[0])
    }

    /// An engine's notes of the type `ty`. They are numbers, since later releases add more.
    pub fn notes(&self, name: Name, ty: cudnnBackendAttributeType_t) -> Result<Vec<u32>> {
        assert!(matches!(ty, CUDNN_TYPE_NUMERICAL_NOTE | CUDNN_TYPE_BEHAVIOR_NOTE));
        // SAFETY: both types are enums of C, which have 32 bits.
        unsafe {
            let mut notes = vec![0_u32; self.read::<u32>(name, ty, &mut [])?];
            if !notes.is_empty() {
                self.read(name, ty, &mut notes)?;
            }
            Ok(notes)
        }
    }

    /// How many descriptors an attribute has.
    pub fn count(&self, name: Name) -> Result<usize> {
        // SAFETY: nothing is written to an empty slice.
        unsafe {
            self.read::<cudnnBackendDescriptor_t>(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut [])
        }
    }

    /// Copies of the first `count` descriptors of an attribute, which must be of this `kind`.
    pub fn descriptors(
        &self,
        name: Name,
        kind: cudnnBackendDescriptorType_t,
        count: usize,
    ) -> Result<Vec<Self>> {
        let mut descriptors = Vec::new();
        for _ in 0..count {
            descriptors.push(Self::new(kind)?);
        }
        let mut handles: Vec<_> = descriptors.iter().map(Self::raw).collect();
        // SAFETY: the types agree, and cuDNN fills in the descriptors that it is given.
        let found = unsafe { self.read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut handles)? };
        descriptors.truncate(found);
        Ok(descriptors)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and its parts are dropped after it.
        unsafe { sys::cudnnBackendDestroyDescriptor(self.raw) };
    }
}
