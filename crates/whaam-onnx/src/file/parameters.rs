//! The parameter table: a model's logical parameters, and where the file stores each.
//!
//! The two differ. A language model's embedding may be stored twice, once as a table and once
//! transposed for the last layer, and must still train as one parameter. The importer reads weights
//! through the table and an export writes them through it, so the file keeps its own structure.
//! The crate `whaam-edit` makes the table.

use std::sync::Arc;

use whaam_ir::{Result, Tensor, TensorType, bail};

use crate::Document;
use crate::file::quantization::{Quantization, smallest_scale};
use crate::proto::text;

/// A model's parameters.
#[derive(Clone, Debug)]
pub struct ParameterTable {
    /// The parameters, in the file's order.
    pub parameters: Vec<Parameter>,
}

/// A float tensor that the model stores, the float copy of a quantised one, or a variable of any type.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// Its name in the file.
    pub name: String,
    /// Its dotted name in the source model, such as `encoder.0.weight`, where the file shows it.
    pub origin: Option<String>,
    /// Its type.
    pub ty: TensorType,
    /// Whether the optimiser updates it.
    pub trainable: bool,
    /// Whether the model overwrites it when it runs, as it does a running statistic.
    pub is_variable: bool,
    /// Why it does or does not train.
    pub reason: &'static str,
    /// Its copies in the file. The first is read, and all are written.
    pub sites: Vec<Site>,
}

impl Parameter {
    /// Whether training gives it new values.
    pub fn changes(&self) -> bool {
        self.trainable || self.is_variable
    }

    /// How the file stores it, if that is as integers.
    pub fn quantization(&self) -> Option<&Quantization> {
        match &self.sites.first()?.place {
            Place::Quantized { quantization, .. } => Some(quantization),
            _ => None,
        }
    }
}

/// One stored copy of a parameter.
#[derive(Clone, Debug)]
pub struct Site {
    /// Where it is.
    pub place: Place,
    /// Whether the file has the parameter, a matrix, transposed.
    pub transposed: bool,
}

impl Site {
    /// Converts between the parameter and this copy of it, in either direction.
    fn convert(&self, tensor: &Tensor) -> Result<Tensor> {
        if self.transposed { whaam_reference::permute(tensor, &[1, 0]) } else { Ok(tensor.clone()) }
    }
}

/// Where the main graph stores numbers.
#[derive(Clone, Debug)]
pub enum Place {
    /// The position among the initializers.
    Initializer(usize),
    /// An initializer of integers, to which the parameter is rounded.
    Quantized {
        /// The position among the initializers.
        position: usize,
        /// What the integers stand for.
        quantization: Arc<Quantization>,
    },
    /// The position of a quantisation scale that trains. It must stay above zero, so the model and
    /// the file get the parameter's magnitude.
    Scale(usize),
    /// A list of floats in a node, which is where scikit-learn's linear models have their weights.
    Attribute {
        /// The node's label.
        node: String,
        /// The attribute's name.
        name: &'static str,
    },
}

impl Place {
    /// The position among the initializers, if it is one of those.
    pub fn position(&self) -> Option<usize> {
        match *self {
            Self::Initializer(position)
            | Self::Quantized { position, .. }
            | Self::Scale(position) => Some(position),
            Self::Attribute { .. } => None,
        }
    }
}

impl Document {
    /// The value of `parameter`.
    pub fn read(&self, parameter: &Parameter) -> Result<Tensor> {
        let site = &parameter.sites[0];
        let stored = match &site.place {
            Place::Initializer(position) | Place::Scale(position) => {
                self.weights[*position].clone()
            }
            Place::Quantized { position, quantization } => {
                let codes = self.weights[*position].as_ref();
                codes.map(|codes| quantization.float_copy(codes)).transpose()?
            }
            Place::Attribute { node, name } => self.read_attribute(node, name)?,
        };
        match stored {
            Some(stored) => site.convert(&stored),
            None => bail!(Internal, "'{}' was released", parameter.name),
        }
    }

    fn read_attribute(&self, label: &str, name: &str) -> Result<Option<Tensor>> {
        let node = self.graph().node.iter().find(|node| node.label() == label);
        match node.and_then(|node| node.find(name)) {
            Some(attribute) => Tensor::new(&attribute.floats, &[attribute.floats.len()]).map(Some),
            None => Ok(None),
        }
    }

    /// Stores `value`, in the parameter's own type, wherever the file has `parameter`.
    pub fn write(&mut self, parameter: &Parameter, value: &Tensor) -> Result<()> {
        let dtype = parameter.ty.dtype;
        let value =
            if value.dtype() == dtype { value.clone() } else { value.view().cast(dtype)? };
        for site in &parameter.sites {
            match &site.place {
                Place::Initializer(position) => {
                    self.weights[*position] = Some(site.convert(&value)?);
                }
                Place::Quantized { position, quantization } => {
                    self.weights[*position] = Some(quantization.quantize(&value)?);
                }
                Place::Scale(position) => {
                    let scales = value.floats().into_iter();
                    let positive = scales.map(|scale| scale.abs().max(smallest_scale(dtype)));
                    self.weights[*position] =
                        Some(Tensor::from_floats(dtype, value.shape(), positive)?);
                }
                Place::Attribute { node, name } => {
                    self.write_attribute(node, name, value.as_slice()?);
                }
            }
        }
        Ok(())
    }

    fn write_attribute(&mut self, label: &str, name: &str, floats: &[f32]) {
        for node in self.graph_mut().node.iter_mut().filter(|node| node.label() == label) {
            for attribute in &mut node.attribute {
                if text(&attribute.name) == name {
                    attribute.floats = floats.into();
                }
            }
        }
    }

    /// Frees the memory of `parameter`, because a trainer now holds its value. It must be written
    /// again before the model is saved.
    pub fn release(&mut self, parameter: &Parameter) {
        for site in &parameter.sites {
            if let Some(position) = site.place.position() {
                self.weights[position] = None;
            }
        }
    }
}
