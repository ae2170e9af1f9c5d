//! Reads the attributes of a node, and makes those of new ones.
//!
//! A node remembers which attributes its lowering has asked for, and any other is refused
//! afterwards. So an attribute that whaam does not implement is an error, never a wrong result.

use std::fmt;

use whaam_ir::{DType, Result, Tensor, bail, ensure};

use crate::file::tensor;
use crate::import::node::{Node, required};
use crate::proto::{AttributeProto, GraphProto, TensorProto, TypeProto, text};

/// One of ONNX's types of attributes.
#[derive(Clone, Copy)]
struct AttributeType {
    /// Its number in `AttributeProto.type`.
    code: i32,
    /// What errors call it.
    description: &'static str,
}

const FLOAT: AttributeType = AttributeType { code: 1, description: "a float" };
const INT: AttributeType = AttributeType { code: 2, description: "an integer" };
const STRING: AttributeType = AttributeType { code: 3, description: "a string" };
const TENSOR: AttributeType = AttributeType { code: 4, description: "a tensor" };
const GRAPH: AttributeType = AttributeType { code: 5, description: "a graph" };
const FLOATS: AttributeType = AttributeType { code: 6, description: "a list of floats" };
const INTS: AttributeType = AttributeType { code: 7, description: "a list of integers" };
const STRINGS: AttributeType = AttributeType { code: 8, description: "a list of strings" };
const SPARSE_TENSOR: AttributeType = AttributeType { code: 11, description: "a sparse tensor" };
const TYPE: AttributeType = AttributeType { code: 13, description: "a type" };

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the variants are ONNX's types of attributes")]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    Text(String),
    Texts(Vec<String>),
    Tensor(Tensor),
}

/// An attribute that has no value yet.
fn blank(name: &str, ty: AttributeType) -> AttributeProto {
    AttributeProto { name: Some(name.into()), r#type: Some(ty.code), ..Default::default() }
}

/// ONNX stores strings as bytes, which need not be valid UTF-8.
fn decode_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn decode_texts(attribute: &AttributeProto) -> Vec<String> {
    attribute.strings.iter().map(|bytes| decode_text(bytes)).collect()
}

/// The name of an attribute that holds a list, with the type of its elements.
#[derive(Clone, Copy)]
pub enum List {
    Ints(&'static str),
    Floats(&'static str),
    Strings(&'static str),
}

impl fmt::Debug for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Ints(name) | Self::Floats(name) | Self::Strings(name)) = self;
        f.write_str(name)
    }
}

impl Attribute {
    /// This value as an attribute called `name`.
    pub fn named(self, name: &str) -> AttributeProto {
        match self {
            Self::Int(value) => AttributeProto { i: Some(value), ..blank(name, INT) },
            Self::Ints(ints) => AttributeProto { ints, ..blank(name, INTS) },
            Self::Float(value) => AttributeProto { f: Some(value), ..blank(name, FLOAT) },
            Self::Floats(floats) => AttributeProto { floats, ..blank(name, FLOATS) },
            Self::Text(text) => AttributeProto { s: Some(text.into()), ..blank(name, STRING) },
            Self::Texts(texts) => AttributeProto {
                strings: texts.into_iter().map(Into::into).collect(),
                ..blank(name, STRINGS)
            },
            Self::Tensor(tensor) => {
                AttributeProto { t: Some(TensorProto::of(&tensor)).into(), ..blank(name, TENSOR) }
            }
        }
    }

    /// The inverse of [`named`](Self::named).
    pub(crate) fn of(proto: &AttributeProto) -> Result<Self> {
        Ok(match proto.r#type.unwrap_or_default() {
            code if code == INT.code => Self::Int(proto.i.unwrap_or_default()),
            code if code == INTS.code => Self::Ints(proto.ints.clone()),
            code if code == FLOAT.code => Self::Float(proto.f.unwrap_or_default()),
            code if code == FLOATS.code => Self::Floats(proto.floats.clone()),
            code if code == STRING.code => {
                Self::Text(decode_text(proto.s.as_deref().unwrap_or_default()))
            }
            code if code == STRINGS.code => Self::Texts(decode_texts(proto)),
            code if code == TENSOR.code => Self::Tensor(proto.t.decode()?),
            _ => bail!(
                Unsupported,
                "only numbers, text and tensors are supported as attributes of a custom op"
            ),
        })
    }
}

impl GraphProto {
    /// This graph as an attribute called `name`.
    pub fn named(self, name: &str) -> AttributeProto {
        AttributeProto { g: Some(self).into(), ..blank(name, GRAPH) }
    }
}

/// Finding attributes, and refusing those that nobody asked for.
impl<'n> Node<'n, '_> {
    /// Each attribute with its name.
    ///
    /// In a function's body, an attribute may refer to one of the call, and then stands for that. It
    /// is left out if the call lacks it.
    pub fn attributes(&self) -> impl Iterator<Item = (&'n str, &'n AttributeProto)> + use<'n> {
        let frame = self.scope.frame;
        self.proto.attribute.iter().filter_map(|attribute| {
            let value = match text(&attribute.ref_attr_name) {
                "" => attribute,
                referred => *frame.attributes.get(referred)?,
            };
            Some((text(&attribute.name), value))
        })
    }

    /// Whether the node has an attribute called `name`. This does not count as asking for it.
    pub fn has_attribute(&self, name: &str) -> bool {
        self.attributes().any(|(other, _)| other == name)
    }

    /// The attribute called `name`, which must have the type `ty` if it is there.
    fn attribute(
        &self,
        name: &'static str,
        ty: AttributeType,
    ) -> Result<Option<&'n AttributeProto>> {
        self.asked.borrow_mut().push(name);
        let mut found = self.attributes().filter(|&(other, _)| other == name);
        let Some((_, attribute)) = found.next() else { return Ok(None) };
        let is_unambiguous = found.all(|(_, other)| other == attribute);
        ensure!(is_unambiguous, Model, "attribute '{name}' is given twice, with different values");
        // The oldest files state no type.
        let fits = attribute.r#type.is_none_or(|code| code == ty.code);
        ensure!(fits, Model, "attribute '{name}' must be {}", ty.description);
        Ok(Some(attribute))
    }

    /// Accepts attributes that cannot change the result.
    pub fn ignore(&self, names: &[&'static str]) {
        self.asked.borrow_mut().extend(names);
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
        for (name, _) in self.attributes() {
            // Names with two underscores are annotations, which some tools put on any node.
            let is_accepted = name.starts_with("__") || self.asked.borrow().contains(&name);
            ensure!(is_accepted, Unsupported, "attribute '{name}' is not supported");
        }
        Ok(())
    }
}

/// Numbers.
impl<'n> Node<'n, '_> {
    pub fn optional_int(&self, name: &'static str) -> Result<Option<i64>> {
        Ok(self.attribute(name, INT)?.map(|attribute| attribute.i.unwrap_or_default()))
    }

    pub fn int(&self, name: &'static str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub fn required_int(&self, name: &'static str) -> Result<i64> {
        required(self.optional_int(name)?, name)
    }

    /// An integer attribute that is on unless it is 0.
    pub fn flag(&self, name: &'static str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    /// An integer attribute that counts something, so that it is at least 1. Without a default, it
    /// is required.
    pub fn count(&self, name: &'static str, default: Option<i64>) -> Result<i64> {
        const MAX: i64 = i32::MAX as i64;
        let count = required(self.optional_int(name)?.or(default), name)?;
        ensure!((1..=MAX).contains(&count), Model, "{name} must be from 1 to {MAX}, found {count}");
        Ok(count)
    }

    /// An attribute that is the code of an element type, where 0 means none.
    pub fn dtype(&self, name: &'static str) -> Result<Option<DType>> {
        match self.optional_int(name)? {
            None | Some(0) => Ok(None),
            Some(code) => tensor::dtype(code).map(Some),
        }
    }

    pub fn optional_float(&self, name: &'static str) -> Result<Option<f32>> {
        Ok(self.attribute(name, FLOAT)?.map(|attribute| attribute.f.unwrap_or_default()))
    }

    /// The default is an f32 like any attribute, so that stating it gives the same bits.
    pub fn float(&self, name: &'static str, default: f32) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default).into())
    }

    pub fn ints(&self, name: &'static str) -> Result<Option<Vec<i64>>> {
        Ok(self.attribute(name, INTS)?.map(|attribute| attribute.ints.clone()))
    }

    pub fn required_ints(&self, name: &'static str) -> Result<Vec<i64>> {
        required(self.ints(name)?, name)
    }

    pub fn floats(&self, name: &'static str) -> Result<Option<&'n [f32]>> {
        Ok(self.attribute(name, FLOATS)?.map(|attribute| &attribute.floats[..]))
    }
}

/// Strings.
impl Node<'_, '_> {
    pub fn string(&self, name: &'static str) -> Result<Option<String>> {
        let bytes = self.attribute(name, STRING)?.and_then(|attribute| attribute.s.as_deref());
        Ok(bytes.map(decode_text))
    }

    pub fn required_string(&self, name: &'static str) -> Result<String> {
        required(self.string(name)?, name)
    }

    /// A list of strings, which is empty by default.
    pub fn strings(&self, name: &'static str) -> Result<Vec<String>> {
        Ok(self.attribute(name, STRINGS)?.map(decode_texts).unwrap_or_default())
    }

    /// A string attribute that must be one of `supported`, in any case. The first is the default.
    pub fn choice(&self, name: &'static str, supported: &[&'static str]) -> Result<&'static str> {
        Ok(supported[self.chosen_position(name, supported)?])
    }

    /// Like [`choice`](Self::choice), but gives the value that is paired with the string.
    pub fn choose<T: Copy>(&self, name: &'static str, options: &[(&'static str, T)]) -> Result<T> {
        let supported: Vec<_> = options.iter().map(|&(spelling, _)| spelling).collect();
        let (_, value) = options[self.chosen_position(name, &supported)?];
        Ok(value)
    }

    fn chosen_position(&self, name: &'static str, supported: &[&str]) -> Result<usize> {
        let Some(found) = self.string(name)? else { return Ok(0) };
        match supported.iter().position(|option| option.eq_ignore_ascii_case(&found)) {
            Some(position) => Ok(position),
            None => {
                bail!(
                    Unsupported,
                    "{name} '{found}' is not supported; expected one of {supported:?}"
                )
            }
        }
    }
}

/// Tensors, types and graphs.
impl<'n> Node<'n, '_> {
    pub fn tensor(&self, name: &'static str) -> Result<Option<Tensor>> {
        self.attribute(name, TENSOR)?.map(|attribute| attribute.t.decode()).transpose()
    }

    pub fn sparse_tensor(&self, name: &'static str) -> Result<Option<Tensor>> {
        let attribute = self.attribute(name, SPARSE_TENSOR)?;
        attribute.map(|attribute| attribute.sparse_tensor.decode()).transpose()
    }

    /// A vector that an op takes in one of several attributes, by its element type: the one of
    /// these lists that is not empty.
    pub fn vector(&self, lists: &[List]) -> Result<Option<Tensor>> {
        // All are read, since an attribute that was never read counts as unsupported.
        let mut vectors = Vec::new();
        for list in lists {
            vectors.push(self.list(*list)?);
        }
        vectors.retain(|vector| vector.count() > 0);
        ensure!(vectors.len() <= 1, Model, "expected only one of the attributes {lists:?}");
        Ok(vectors.pop())
    }

    /// An absent list gives an empty vector.
    fn list(&self, list: List) -> Result<Tensor> {
        match list {
            List::Ints(name) => {
                let ints = self.ints(name)?.unwrap_or_default();
                Tensor::new(&ints, &[ints.len()])
            }
            List::Floats(name) => {
                let floats = self.floats(name)?.unwrap_or_default();
                Tensor::new(floats, &[floats.len()])
            }
            List::Strings(name) => {
                let texts = self.strings(name)?;
                Tensor::from_texts(&[texts.len()], texts)
            }
        }
    }

    pub fn declared_type(&self, name: &'static str) -> Result<Option<&'n TypeProto>> {
        Ok(self.attribute(name, TYPE)?.map(|attribute| &*attribute.tp))
    }

    pub fn optional_graph(&self, name: &'static str) -> Result<Option<&'n GraphProto>> {
        Ok(self.attribute(name, GRAPH)?.and_then(|attribute| attribute.g.as_option()))
    }

    pub fn graph(&self, name: &'static str) -> Result<&'n GraphProto> {
        required(self.optional_graph(name)?, name)
    }
}
