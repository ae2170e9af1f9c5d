//! One ONNX node, as the function that lowers it sees it.

use std::cell::RefCell;

use whaam_ir::{Builder, Dim, Result, Tensor, Val, bail, ensure, error};

use crate::import::Scope;
use crate::known::Known;
use crate::proto::{AttributeProto, GraphProto, NodeProto, text};

/// ONNX's codes for the types of attributes, with their names.
pub(crate) type AttributeType = (i32, &'static str);
const FLOAT: AttributeType = (1, "a float");
pub(crate) const INT: AttributeType = (2, "an integer");
pub(crate) const STRING: AttributeType = (3, "a string");
const TENSOR: AttributeType = (4, "a tensor");
const GRAPH: AttributeType = (5, "a graph");
pub(crate) const FLOATS: AttributeType = (6, "a list of floats");
pub(crate) const INTS: AttributeType = (7, "a list of integers");
pub(crate) const STRINGS: AttributeType = (8, "a list of strings");

pub(crate) struct Node<'n, 'b> {
    pub b: &'b Builder,
    pub scope: &'n Scope<'n, 'b>,
    pub proto: &'n NodeProto,
    pub opset: i64,
    pub inputs: Vec<Option<Val<'b>>>,
    /// The attributes that lowering has asked for. Any other is refused afterwards.
    asked: RefCell<Vec<&'static str>>,
}

impl<'n, 'b> Node<'n, 'b> {
    pub fn new(
        scope: &'n Scope<'n, 'b>,
        proto: &'n NodeProto,
        inputs: Vec<Option<Val<'b>>>,
    ) -> Self {
        Self { b: scope.b, scope, proto, opset: scope.opset, inputs, asked: RefCell::default() }
    }

    pub fn op_type(&self) -> &'n str {
        text(&self.proto.op_type)
    }

    pub fn optional(&self, position: usize) -> Option<Val<'b>> {
        self.inputs.get(position).copied().flatten()
    }

    pub fn input(&self, position: usize) -> Result<Val<'b>> {
        self.optional(position).ok_or_else(|| error!(Model, "input {position} is missing"))
    }

    /// All inputs, of which there must be at least one.
    pub fn all_inputs(&self) -> Result<Vec<Val<'b>>> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    /// An input with at least `rank` axes.
    pub fn input_of_rank(&self, position: usize, rank: usize) -> Result<Val<'b>> {
        let x = self.input(position)?;
        ensure!(
            x.rank() >= rank,
            Model,
            "input {position} needs at least {rank} axes, found {}",
            x.ty()
        );
        Ok(x)
    }

    pub fn known(&self, value: Val<'b>) -> Option<Known> {
        self.scope.knowledge.borrow_mut().get(value)
    }

    /// The elements of an integer input that decides a shape.
    pub fn dims(&self, position: usize) -> Result<Vec<Dim>> {
        let x = self.input(position)?;
        let name = &self.proto.input[position];
        ensure!(x.dtype().is_integer(), Model, "expected integers in '{name}', found {}", x.ty());
        let dims = self.known(x).and_then(|known| known.dims());
        dims.ok_or_else(|| {
            error!(
                Unsupported,
                "shapes that are computed from data, as from '{name}', are not supported"
            )
        })
    }

    /// The one element of an integer input that decides a shape.
    pub fn dim(&self, position: usize) -> Result<Dim> {
        match self.dims(position)?[..] {
            [only] => Ok(only),
            ref dims => {
                bail!(Model, "expected one number in input {position}, found {}", dims.len())
            }
        }
    }

    /// Integers from the input at `position` since opset `since`, and before that from `attribute`.
    pub fn dims_or_attribute(
        &self,
        position: usize,
        since: i64,
        attribute: &'static str,
    ) -> Result<Option<Vec<Dim>>> {
        match self.opset >= since {
            true => self.optional(position).map(|_| self.dims(position)).transpose(),
            false => {
                Ok(self.ints(attribute)?.map(|ints| ints.into_iter().map(Dim::from).collect()))
            }
        }
    }

    /// Like [`dims_or_attribute`](Self::dims_or_attribute), for integers that must be constants.
    pub fn ints_or_attribute(
        &self,
        position: usize,
        since: i64,
        attribute: &'static str,
    ) -> Result<Option<Vec<i64>>> {
        let constant = |dim: Dim| {
            dim.known().ok_or_else(|| error!(Unsupported, "'{attribute}' must be constant"))
        };
        let dims = self.dims_or_attribute(position, since, attribute)?;
        dims.map(|dims| dims.into_iter().map(constant).collect()).transpose()
    }

    /// The value of an input that is one constant number.
    pub fn number(&self, value: Val<'b>) -> Option<f64> {
        match self.known(value)? {
            Known::Constant(tensor) if tensor.count() == 1 => Some(tensor.floats()[0]),
            _ => None,
        }
    }

    fn attribute(
        &self,
        name: &'static str,
        (code, expected): AttributeType,
    ) -> Result<Option<&'n AttributeProto>> {
        self.asked.borrow_mut().push(name);
        let found = self.proto.attribute.iter().find(|attribute| text(&attribute.name) == name);
        let fits = found.is_none_or(|attribute| attribute.r#type.is_none_or(|own| own == code));
        ensure!(fits, Model, "attribute '{name}' must be {expected}");
        Ok(found)
    }

    pub fn optional_int(&self, name: &'static str) -> Result<Option<i64>> {
        Ok(self.attribute(name, INT)?.map(|attribute| attribute.i.unwrap_or_default()))
    }

    pub fn int(&self, name: &'static str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &'static str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    pub fn optional_float(&self, name: &'static str) -> Result<Option<f32>> {
        Ok(self.attribute(name, FLOAT)?.map(|attribute| attribute.f.unwrap_or_default()))
    }

    pub fn float(&self, name: &'static str, default: f32) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default).into())
    }

    pub fn ints(&self, name: &'static str) -> Result<Option<Vec<i64>>> {
        Ok(self.attribute(name, INTS)?.map(|attribute| attribute.ints.clone()))
    }

    pub fn floats(&self, name: &'static str) -> Result<Option<&'n [f32]>> {
        Ok(self.attribute(name, FLOATS)?.map(|attribute| &attribute.floats[..]))
    }

    pub fn strings(&self, name: &'static str) -> Result<Vec<String>> {
        let strings =
            self.attribute(name, STRINGS)?.into_iter().flat_map(|attribute| &attribute.strings);
        Ok(strings.map(|bytes| String::from_utf8_lossy(bytes).into()).collect())
    }

    pub fn string(&self, name: &'static str) -> Result<Option<String>> {
        let bytes = self.attribute(name, STRING)?.and_then(|attribute| attribute.s.as_deref());
        Ok(bytes.map(|bytes| String::from_utf8_lossy(bytes).into()))
    }

    /// A string attribute that must be one of `supported`, of which the first is the default.
    pub fn choice(&self, name: &'static str, supported: &[&'static str]) -> Result<&'static str> {
        let Some(found) = self.string(name)? else { return Ok(supported[0]) };
        let chosen = supported.iter().find(|option| option.eq_ignore_ascii_case(&found));
        chosen.copied().ok_or_else(|| {
            error!(Unsupported, "{name} '{found}' is not supported; expected one of {supported:?}")
        })
    }

    pub fn tensor(&self, name: &'static str) -> Result<Option<Tensor>> {
        self.attribute(name, TENSOR)?.map(|attribute| attribute.t.decode()).transpose()
    }

    pub fn graph(&self, name: &'static str) -> Result<&'n GraphProto> {
        required(self.attribute(name, GRAPH)?.and_then(|attribute| attribute.g.as_option()), name)
    }

    /// Accepts an integer attribute only at its default.
    pub fn expect_default(&self, name: &'static str, default: i64) -> Result<()> {
        let found = self.int(name, default)?;
        ensure!(
            found == default,
            Unsupported,
            "{name} = {found} is not supported; expected {default}"
        );
        Ok(())
    }

    /// Fails if the node has an attribute that lowering never looked at.
    pub fn refuse_other_attributes(&self) -> Result<()> {
        for name in self.proto.attribute.iter().map(|attribute| text(&attribute.name)) {
            ensure!(
                self.asked.borrow().contains(&name),
                Unsupported,
                "attribute '{name}' is not supported"
            );
        }
        Ok(())
    }
}

pub(crate) fn required<T>(found: Option<T>, name: &str) -> Result<T> {
    found.ok_or_else(|| error!(Model, "'{name}' is missing"))
}

/// The position of `axis`, which counts from the end if it is negative.
pub(crate) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let position = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok();
    position
        .filter(|&position| position < rank)
        .ok_or_else(|| error!(Model, "axis {axis} is out of range for rank {rank}"))
}

/// The positions of `axes`, in the given order.
pub(crate) fn axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for &named in axes {
        let position = axis(named, rank)?;
        ensure!(!positions.contains(&position), Model, "axis {named} is listed twice");
        positions.push(position);
    }
    Ok(positions)
}
