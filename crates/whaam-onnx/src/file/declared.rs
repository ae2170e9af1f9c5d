//! The types that a file declares for its inputs and outputs, such as `float[batch, 784]`.
//!
//! A declaration may leave out any length, or the whole shape. The importer trusts those of the
//! inputs, and infers every other type itself.

use whaam_ir::{DType, Dim, Result, TensorType, bail, ensure};

use crate::file::tensor::{self, MAX_RANK};
use crate::import::partial_type::PartialType;
use crate::proto::{DimensionProto, TypeProto, ValueInfoProto, text};

/// An input or output as the file declares it.
#[derive(Clone, Debug)]
pub struct Declared {
    /// The name.
    pub name: String,
    /// The element type or the kind of container, unless whaam lacks it.
    pub dtype: Option<DType>,
    /// The axes, unless the rank is left open.
    pub shape: Option<Vec<DeclaredDim>>,
    /// For a container, the type of its items, then of theirs, and so on.
    pub holds: Vec<DType>,
}

/// One axis of a [`Declared`] shape.
#[derive(Clone, Debug)]
pub enum DeclaredDim {
    /// A fixed length.
    Fixed(usize),
    /// Any length, the same wherever the name appears.
    Named(String),
    /// Any length.
    Unnamed,
}

impl DeclaredDim {
    fn of(proto: &DimensionProto) -> Self {
        if let Some(len @ 0..) = proto.dim_value {
            return Self::Fixed(len as usize);
        }
        match text(&proto.dim_param) {
            // Converters write these for axes that have nothing to do with each other.
            "" | "?" | "None" | "-1" => Self::Unnamed,
            name => Self::Named(name.into()),
        }
    }
}

impl Declared {
    pub(crate) fn of(info: &ValueInfoProto) -> Self {
        let ty = info.r#type.partial_type().ok();
        let mut holds = Vec::new();
        let mut item = ty.as_ref().and_then(|ty| ty.item.as_deref());
        while let Some(item_type) = item {
            holds.push(item_type.dtype);
            item = item_type.item.as_deref();
        }
        let shape = info.r#type.tensor_type.shape.as_option();
        Self {
            name: text(&info.name).into(),
            dtype: ty.map(|ty| ty.dtype),
            shape: shape.map(|shape| shape.dim.iter().map(DeclaredDim::of).collect()),
            holds,
        }
    }

    /// The type, if the element type and the rank are declared. Each unnamed axis gets a symbol of
    /// its own.
    pub fn ty(&self) -> Option<TensorType> {
        let dtype = self.dtype?;
        if self.shape.is_none() && !dtype.is_container() {
            return None;
        }
        let mut shape = Vec::new();
        for (axis, declared) in self.shape.iter().flatten().enumerate() {
            shape.push(match declared {
                DeclaredDim::Fixed(len) => Dim::from(*len),
                DeclaredDim::Named(name) => Dim::symbol(name),
                DeclaredDim::Unnamed => unnamed_axis(&self.name, axis),
            });
        }
        Some(TensorType::new(dtype, shape))
    }
}

/// The symbol for a length of `input` that has neither a number nor a name.
pub fn unnamed_axis(input: &str, axis: usize) -> Dim {
    Dim::symbol(&format!("{input}.shape[{axis}]"))
}

impl TypeProto {
    /// The element types and ranks in this declaration. Its lengths are left open, because files
    /// are careless about those inside containers.
    pub(crate) fn partial_type(&self) -> Result<PartialType> {
        if let Some(tensor) = self.tensor_type.as_option() {
            ensure!(tensor.shape.dim.len() <= MAX_RANK, Model, "it has more than {MAX_RANK} axes");
            let dtype = tensor::dtype(tensor.elem_type.unwrap_or_default().into())?;
            let axes = tensor.shape.as_option().map(|shape| vec![None; shape.dim.len()]);
            Ok(PartialType { dtype, axes, item: None })
        } else if let Some(sequence) = self.sequence_type.as_option() {
            Ok(PartialType::holding(DType::Sequence, Some(sequence.elem_type.partial_type()?)))
        } else if let Some(optional) = self.optional_type.as_option() {
            Ok(PartialType::holding(DType::Optional, Some(optional.elem_type.partial_type()?)))
        } else if let Some(map) = self.map_type.as_option() {
            // A map holds all its values in one vector.
            let values = PartialType::tensor(map.value_type.partial_type()?.dtype, [None]);
            Ok(PartialType::holding(DType::Map, Some(values)))
        } else {
            bail!(Unsupported, "only tensors, sequences, optionals and maps are supported")
        }
    }
}

impl ValueInfoProto {
    /// Declares a tensor. A length that is neither a number nor a plain symbol is left open.
    pub fn of(name: &str, ty: &TensorType) -> Self {
        let mut info = Self { name: Some(name.into()), ..Default::default() };
        let tensor = info.r#type.get_or_insert_default().tensor_type.get_or_insert_default();
        tensor.elem_type = tensor::code(ty.dtype);
        let shape = tensor.shape.get_or_insert_default();
        for dim in &ty.shape {
            let mut proto = DimensionProto { dim_value: dim.known(), ..Default::default() };
            if dim.is_symbol() {
                proto.dim_param = Some(dim.to_string());
            }
            shape.dim.push(proto);
        }
        info
    }
}
