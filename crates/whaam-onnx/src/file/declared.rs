//! The types that a file declares for its inputs and outputs.

use whaam_ir::{DType, Dim, Result, TensorType, bail, ensure};

use crate::file::tensor::{self, MAX_RANK, dtype};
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

impl Declared {
    pub(crate) fn of(info: &ValueInfoProto) -> Self {
        let tensor = &info.r#type.tensor_type;
        let dim = |dim: &DimensionProto| match (dim.dim_value, text(&dim.dim_param)) {
            (Some(len @ 0..), _) => DeclaredDim::Fixed(len as usize),
            // Converters write these for axes that have nothing to do with each other.
            (_, "" | "?" | "None" | "-1") => DeclaredDim::Unnamed,
            (_, name) => DeclaredDim::Named(name.into()),
        };
        let form = info.r#type.form().ok();
        let nested = std::iter::successors(form.as_ref(), |form| form.item.as_deref());
        Self {
            name: text(&info.name).into(),
            dtype: form.as_ref().map(|form| form.dtype),
            holds: nested.skip(1).map(|form| form.dtype).collect(),
            shape: tensor.shape.as_option().map(|shape| shape.dim.iter().map(dim).collect()),
        }
    }

    /// The type, if all of it is declared. Each unnamed axis gets a symbol of its own.
    pub fn ty(&self) -> Option<TensorType> {
        let dim = |(axis, dim): (usize, &DeclaredDim)| match dim {
            DeclaredDim::Fixed(len) => Dim::from(*len),
            DeclaredDim::Named(name) => Dim::symbol(name),
            DeclaredDim::Unnamed => unnamed_axis(&self.name, axis),
        };
        let shape = self.shape.as_deref().or(self.dtype?.is_container().then_some(&[]))?;
        Some(TensorType::new(self.dtype?, shape.iter().enumerate().map(dim).collect::<Vec<_>>()))
    }
}

pub(crate) fn unnamed_axis(input: &str, axis: usize) -> Dim {
    Dim::symbol(&format!("{input}.shape[{axis}]"))
}

impl TypeProto {
    /// What a value of this type holds. Files are careless about the lengths in containers, so only
    /// ranks are taken from here.
    pub(crate) fn form(&self) -> Result<PartialType> {
        let vector = |dtype| PartialType { dtype, axes: Some(vec![None]), item: None };
        if let Some(tensor) = self.tensor_type.as_option() {
            ensure!(tensor.shape.dim.len() <= MAX_RANK, Model, "it has more than {MAX_RANK} axes");
            let axes = tensor.shape.as_option().map(|shape| vec![None; shape.dim.len()]);
            return Ok(PartialType {
                dtype: dtype(tensor.elem_type.unwrap_or_default().into())?,
                axes,
                item: None,
            });
        }
        Ok(
            match (
                self.sequence_type.as_option(),
                self.optional_type.as_option(),
                self.map_type.as_option(),
            ) {
                (Some(sequence), ..) => {
                    PartialType::holding(DType::Sequence, Some(sequence.elem_type.form()?))
                }
                (_, Some(optional), _) => {
                    PartialType::holding(DType::Optional, Some(optional.elem_type.form()?))
                }
                (.., Some(map)) => {
                    PartialType::holding(DType::Map, Some(vector(map.value_type.form()?.dtype)))
                }
                _ => {
                    bail!(Unsupported, "only tensors, sequences, optionals and maps are supported")
                }
            },
        )
    }
}

impl ValueInfoProto {
    /// Declares a tensor whose lengths are left open, but for numbers and plain symbols.
    pub fn of(name: &str, ty: &TensorType) -> Self {
        let mut info = Self { name: Some(name.into()), ..Default::default() };
        let tensor = info.r#type.get_or_insert_default().tensor_type.get_or_insert_default();
        tensor.elem_type = tensor::code(ty.dtype);
        let dim = |dim: &Dim| DimensionProto {
            dim_value: dim.known(),
            dim_param: dim.is_symbol().then(|| dim.to_string()),
            ..Default::default()
        };
        tensor.shape.get_or_insert_default().dim = ty.shape.iter().map(dim).collect();
        info
    }
}
