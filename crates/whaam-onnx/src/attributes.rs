//! Reads the attributes of a node, and makes those of new ones.

use whaam_ir::{DType, Result, Tensor, bail, ensure, error};

use crate::node::{Node, required};
use crate::proto::{AttributeProto, GraphProto, TensorProto, TypeProto, text};
use crate::tensor;

/// ONNX's codes for the types of attributes, with their names.
type AttributeType = (i32, &'static str);
const FLOAT: AttributeType = (1, "a float");
const INT: AttributeType = (2, "an integer");
const STRING: AttributeType = (3, "a string");
const TENSOR: AttributeType = (4, "a tensor");
const GRAPH: AttributeType = (5, "a graph");
const FLOATS: AttributeType = (6, "a list of floats");
const INTS: AttributeType = (7, "a list of integers");
const STRINGS: AttributeType = (8, "a list of strings");

const SPARSE_TENSOR: AttributeType = (11, "a sparse tensor");
const TYPE: AttributeType = (13, "a type");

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

fn typed(name: &str, (code, _): AttributeType) -> AttributeProto {
    AttributeProto { name: Some(name.into()), r#type: Some(code), ..Default::default() }
}

impl Attribute {
    pub(crate) fn named(self, name: &str) -> AttributeProto {
        match self {
            Self::Int(value) => AttributeProto { i: Some(value), ..typed(name, INT) },
            Self::Ints(ints) => AttributeProto { ints, ..typed(name, INTS) },
            Self::Float(value) => AttributeProto { f: Some(value), ..typed(name, FLOAT) },
            Self::Floats(floats) => AttributeProto { floats, ..typed(name, FLOATS) },
            Self::Text(text) => AttributeProto { s: Some(text.into()), ..typed(name, STRING) },
            Self::Texts(texts) => AttributeProto {
                strings: texts.into_iter().map(Into::into).collect(),
                ..typed(name, STRINGS)
            },
            Self::Tensor(tensor) => {
                AttributeProto { t: Some(TensorProto::of(&tensor)).into(), ..typed(name, TENSOR) }
            }
        }
    }

    /// The inverse of [`named`](Self::named).
    pub(crate) fn of(proto: &AttributeProto) -> Result<Self> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into();
        Ok(match proto.r#type.unwrap_or_default() {
            code if code == INT.0 => Self::Int(proto.i.unwrap_or_default()),
            code if code == INTS.0 => Self::Ints(proto.ints.clone()),
            code if code == FLOAT.0 => Self::Float(proto.f.unwrap_or_default()),
            code if code == FLOATS.0 => Self::Floats(proto.floats.clone()),
            code if code == STRING.0 => Self::Text(text(proto.s.as_deref().unwrap_or_default())),
            code if code == STRINGS.0 => {
                Self::Texts(proto.strings.iter().map(|bytes| text(bytes)).collect())
            }
            code if code == TENSOR.0 => Self::Tensor(proto.t.decode()?),
            _ => bail!(
                Unsupported,
                "only numbers, text and tensors are supported as attributes of a custom op"
            ),
        })
    }
}

impl GraphProto {
    pub(crate) fn named(self, name: &str) -> AttributeProto {
        AttributeProto { g: Some(self).into(), ..typed(name, GRAPH) }
    }
}

impl<'n> Node<'n, '_> {
    /// The attributes by name. One that refers to an attribute of the function around stands for that.
    pub fn attributes(&self) -> impl Iterator<Item = (&'n str, &'n AttributeProto)> + use<'n> {
        let frame = self.scope.frame;
        self.proto.attribute.iter().filter_map(|own| match text(&own.ref_attr_name) {
            "" => Some((text(&own.name), own)),
            outer => Some((text(&own.name), *frame.attributes.get(outer)?)),
        })
    }

    /// Accepts attributes that cannot change the result.
    pub fn ignore(&self, names: &[&'static str]) {
        self.asked.borrow_mut().extend(names);
    }

    fn attribute(
        &self,
        name: &'static str,
        (code, expected): AttributeType,
    ) -> Result<Option<&'n AttributeProto>> {
        self.asked.borrow_mut().push(name);
        let found = self.attributes().find(|own| own.0 == name).map(|own| own.1);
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

    pub fn sparse_tensor(&self, name: &'static str) -> Result<Option<Tensor>> {
        self.attribute(name, SPARSE_TENSOR)?
            .map(|attribute| attribute.sparse_tensor.decode())
            .transpose()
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

    pub fn required_int(&self, name: &'static str) -> Result<i64> {
        required(self.optional_int(name)?, name)
    }

    /// An integer attribute that counts something, so that it is at least 1.
    pub fn count(&self, name: &'static str, default: Option<i64>) -> Result<i64> {
        let count = required(self.optional_int(name)?.or(default), name)?;
        ensure!(
            (1..=i64::from(i32::MAX)).contains(&count),
            Model,
            "{name} must be from 1 to {}, found {count}",
            i32::MAX
        );
        Ok(count)
    }

    /// An attribute that is the code of an element type, where 0 means none.
    pub fn dtype(&self, name: &'static str) -> Result<Option<DType>> {
        self.optional_int(name)?.filter(|&code| code != 0).map(tensor::dtype).transpose()
    }

    /// The vector in whichever of these lists of integers, floats and strings is set.
    pub fn vector(&self, [ints, floats, strings]: [&'static str; 3]) -> Result<Option<Tensor>> {
        let texts = Some(self.strings(strings)?).filter(|texts| !texts.is_empty());
        let forms = [
            self.ints(ints)?
                .filter(|values| !values.is_empty())
                .map(|values| Tensor::new(&values, &[values.len()])),
            self.floats(floats)?
                .filter(|values| !values.is_empty())
                .map(|values| Tensor::new(values, &[values.len()])),
            texts.map(|texts| Tensor::from_texts(&[texts.len()], texts)),
        ];
        forms.into_iter().flatten().next().transpose()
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
        // Names with two underscores are annotations, which PopART and others put on any node.
        for (name, _) in self.attributes().filter(|own| !own.0.starts_with("__")) {
            ensure!(
                self.asked.borrow().contains(&name),
                Unsupported,
                "attribute '{name}' is not supported"
            );
        }
        Ok(())
    }
}
