//! Tensors that are borrowed from the caller, and those that are handed to it.

use std::ffi::CString;

use whaam::{DType, Result, Tensor, TensorView, Tensors};
use whaam_ir::{ensure, error};

use super::status::c_text;
use super::{Text, slice};

/// A `whaam_tensor`, whose pointers are null or as the header describes them.
#[repr(C)]
pub(crate) struct RawTensor<'a> {
    name: Text<'a>,
    dtype: Text<'a>,
    shape: *const usize,
    rank: usize,
    data: *const u8,
    byte_count: usize,
}

enum Elements<'a> {
    Numbers(TensorView<'a>),
    /// These have another layout in whaam, and so are copied.
    Strings(Tensor),
}

struct Input<'a> {
    name: &'a str,
    elements: Elements<'a>,
}

/// The checked tensors of one call.
pub(crate) struct Inputs<'a>(Vec<Input<'a>>);

impl<'a> RawTensor<'a> {
    fn elements(&self) -> Result<Elements<'a>> {
        let dtype = self.dtype.required("its dtype")?;
        let dtype = DType::from_name(dtype).ok_or_else(|| {
            error!(Input, "there is no dtype '{dtype}'; expected a name such as float32 or int64")
        })?;
        // SAFETY: this is what the type stands for.
        let shape = unsafe { slice(self.shape, self.rank, "its shape")? };
        // SAFETY: as above.
        let bytes = unsafe { slice(self.data, self.byte_count, "its data")? };
        if dtype != DType::String {
            return TensorView::from_bytes(dtype, shape, bytes).map(Elements::Numbers);
        }

        let text = str::from_utf8(bytes).map_err(|why| error!(Input, "it is not UTF-8: {why}"))?;
        ensure!(text.is_empty() || text.ends_with('\0'), Input, "its last string has no zero byte");
        Tensor::from_strings(text.split_terminator('\0'), shape).map(Elements::Strings)
    }
}

impl<'a> Inputs<'a> {
    /// # Safety
    ///
    /// Unless it is null, `tensors` must have `count` elements, which stay unchanged for `'a`.
    pub unsafe fn new(tensors: *const RawTensor<'a>, count: usize) -> Result<Self> {
        let mut inputs = Vec::<Input<'_>>::new();
        // SAFETY: the caller guarantees it.
        for tensor in unsafe { slice(tensors, count, "the array of tensors")? } {
            let name = tensor.name.required("a tensor's name")?;
            let is_new = inputs.iter().all(|input| input.name != name);
            ensure!(is_new, Input, "two tensors are called '{name}'");
            let elements =
                tensor.elements().map_err(|error| error.within(format_args!("tensor '{name}'")))?;
            inputs.push(Input { name, elements });
        }
        Ok(Self(inputs))
    }

    pub fn feed(&self) -> Vec<(&str, TensorView<'_>)> {
        let mut feed = Vec::new();
        for Input { name, elements } in &self.0 {
            match elements {
                Elements::Numbers(view) => feed.push((*name, view.clone())),
                Elements::Strings(tensor) => feed.push((*name, tensor.view())),
            }
        }
        feed
    }

    pub fn copies(&self) -> Result<Tensors> {
        let mut copies = Tensors::new();
        for (name, view) in self.feed() {
            copies.insert(name.into(), view.to_tensor()?);
        }
        Ok(copies)
    }
}

/// What the pointers of one result lead to. All of it is on the heap, and so stays put if this moves.
struct Storage {
    name: CString,
    dtype: CString,
    shape: Vec<usize>,
    /// Its numbers, or the bytes of its strings.
    elements: Tensor,
}

/// A `whaam_tensors`, followed by what it points to.
#[repr(C)]
pub(crate) struct OwnedTensors {
    first: *const RawTensor<'static>,
    count: usize,
    items: Vec<RawTensor<'static>>,
    storage: Vec<Storage>,
}

impl Storage {
    fn new(name: &str, tensor: Tensor) -> Result<Self> {
        let dtype = tensor.dtype();
        ensure!(
            !matches!(dtype, DType::Sequence | DType::Map | DType::Optional),
            Unsupported,
            "'{name}' is a {dtype}, and only tensors can be handed over; the option outputs can name others"
        );
        let shape = tensor.shape().to_vec();
        let mut elements = tensor;
        if dtype == DType::String {
            let mut bytes = Vec::new();
            for text in elements.strings()? {
                ensure!(!text.contains('\0'), Unsupported, "a string of '{name}' has a zero byte");
                bytes.extend(text.bytes().chain([0]));
            }
            elements = Tensor::new(&bytes, &[bytes.len()])?;
        }
        Ok(Self { name: c_text(name), dtype: c_text(dtype.name()), shape, elements })
    }
}

impl OwnedTensors {
    pub fn new(tensors: Tensors) -> Result<Self> {
        let mut storage = Vec::new();
        for (name, tensor) in tensors {
            storage.push(Storage::new(&name, tensor)?);
        }
        let mut items = Vec::new();
        for Storage { name, dtype, shape, elements } in &storage {
            let bytes = elements.as_bytes();
            items.push(RawTensor {
                // SAFETY: the storage never changes, and lives as long as the items do.
                name: unsafe { Text::of(name) },
                // SAFETY: as above.
                dtype: unsafe { Text::of(dtype) },
                shape: shape.as_ptr(),
                rank: shape.len(),
                data: bytes.as_ptr(),
                byte_count: bytes.len(),
            });
        }
        Ok(Self { first: items.as_ptr(), count: items.len(), items, storage })
    }
}

#[unsafe(no_mangle)]
extern "C" fn whaam_tensors_find<'a>(
    tensors: Option<&'a OwnedTensors>,
    name: Text<'_>,
) -> Option<&'a RawTensor<'a>> {
    let OwnedTensors { items, storage, .. } = tensors?;
    let name = name.required("name").ok()?;
    items.get(storage.iter().position(|stored| stored.name.as_bytes() == name.as_bytes())?)
}

#[unsafe(no_mangle)]
extern "C" fn whaam_tensors_free(_tensors: Option<Box<OwnedTensors>>) {}
