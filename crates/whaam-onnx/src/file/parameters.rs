//! The parameter table: the model's logical parameters, and where the file stores each.

use whaam_ir::{Result, Tensor, TensorType, error};

use crate::Document;
use crate::proto::text;

/// Where the main graph stores numbers.
#[derive(Clone, Debug)]
pub enum Place {
    /// The position among the initializers.
    Initializer(usize),
    /// The label of a node, and the name of its list of floats.
    Attribute(String, &'static str),
}

/// One place where a parameter is stored.
#[derive(Clone, Debug)]
pub struct Site {
    /// Where it is.
    pub place: Place,
    /// Whether the file has the parameter, a matrix, transposed.
    pub transposed: bool,
}

impl Site {
    /// Converts between the parameter and what is stored, in either direction.
    fn convert(&self, tensor: &Tensor) -> Result<Tensor> {
        if self.transposed { whaam_reference::permute(tensor, &[1, 0]) } else { Ok(tensor.clone()) }
    }
}

/// A float tensor that the model stores, or a variable of any type.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// Its name in the file.
    pub name: String,
    /// Its dotted name in the source model, where the file shows it.
    pub origin: Option<String>,
    /// Its type.
    pub ty: TensorType,
    /// Whether it trains.
    pub trainable: bool,
    /// Whether the model overwrites it when it runs.
    pub is_variable: bool,
    /// Why it does or does not train.
    pub reason: &'static str,
    /// The first site is read, and all are written.
    pub sites: Vec<Site>,
}

impl Parameter {
    /// Whether training gives it new values.
    pub fn changes(&self) -> bool {
        self.trainable || self.is_variable
    }
}

/// Import reads weights through this table and export writes them through it.
#[derive(Clone, Debug)]
pub struct ParameterTable {
    /// The parameters, in the file's order.
    pub parameters: Vec<Parameter>,
}

impl Document {
    /// The value of `parameter`.
    pub fn read(&self, parameter: &Parameter) -> Result<Tensor> {
        let site = &parameter.sites[0];
        let stored = match &site.place {
            Place::Initializer(position) => self.weights[*position].clone(),
            Place::Attribute(label, name) => {
                let found = self
                    .graph()
                    .node
                    .iter()
                    .find(|node| node.label() == label)
                    .and_then(|node| node.find(name));
                found.map(|own| Tensor::new(&own.floats, &[own.floats.len()])).transpose()?
            }
        };
        site.convert(&stored.ok_or_else(|| error!(Internal, "'{}' was released", parameter.name))?)
    }

    /// Stores `value`, in the parameter's own type, wherever the file has `parameter`.
    pub fn write(&mut self, parameter: &Parameter, value: &Tensor) -> Result<()> {
        let dtype = parameter.ty.dtype;
        let value =
            if value.dtype() == dtype { value.clone() } else { value.view().cast(dtype)? };
        for site in &parameter.sites {
            match &site.place {
                Place::Initializer(position) => {
                    self.weights[*position] = Some(site.convert(&value)?)
                }
                Place::Attribute(label, name) => {
                    let nodes =
                        self.graph_mut().node.iter_mut().filter(|node| node.label() == label);
                    for own in nodes
                        .flat_map(|node| &mut node.attribute)
                        .filter(|own| text(&own.name) == *name)
                    {
                        own.floats = value.as_slice()?.into();
                    }
                }
            }
        }
        Ok(())
    }

    /// Lets go of the memory of `parameter`, which must be written again before the model is saved.
    pub fn release(&mut self, parameter: &Parameter) {
        for site in &parameter.sites {
            if let Place::Initializer(position) = site.place {
                self.weights[position] = None;
            }
        }
    }
}
