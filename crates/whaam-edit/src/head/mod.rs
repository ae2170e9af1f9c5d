//! Replaces a model's outputs with a pooled embedding, or with a new linear layer on that.

pub(crate) mod classifier;

use std::collections::HashSet;
use std::str::FromStr;

use whaam_ir::{DType, Dim, Error, Result, Tensor, TensorType, bail, ensure, error};

use crate::lora::fresh_matrix;
use whaam_onnx::proto::{NodeProto, text};
use whaam_onnx::{Attribute, Document, dtype_code, needed_nodes};

use crate::Editor;

/// How a sequence becomes one vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pool {
    /// The mean of the positions that the mask keeps, or of all pixels.
    #[default]
    Mean,
    /// The first position.
    First,
    /// The last position that the mask keeps.
    Last,
}

impl FromStr for Pool {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "mean" => Ok(Self::Mean),
            "first" => Ok(Self::First),
            "last" => Ok(Self::Last),
            _ => bail!(Options, "there is no pooling '{name}'; expected mean, first or last"),
        }
    }
}

/// What to put on a tensor of features.
pub struct Head<'a> {
    /// Its name.
    pub features: &'a str,
    /// Its type.
    pub ty: &'a TensorType,
    /// The width of the new layer, if there is one.
    pub classes: Option<usize>,
    /// How it is pooled.
    pub pool: Pool,
    /// The tensor of `[batch, sequence]` that is 0 for padding.
    pub mask: Option<&'a str>,
}

impl Editor {
    /// An op whose axes became an input in the opset `since`.
    fn over(&mut self, (op_type, since): (&str, i64), x: &str, axes: &[i64]) -> Result<String> {
        let mut attributes = Vec::from_iter(
            op_type.starts_with("Reduce").then_some(("keepdims", Attribute::Int(0))),
        );
        if self.document.opset().is_some_and(|opset| opset < since) {
            attributes.push(("axes", Attribute::Ints(axes.into())));
            return Ok(self.op(op_type, &[x], attributes));
        }
        let axes = self.constant(Tensor::new(axes, &[axes.len()])?);
        Ok(self.op(op_type, &[x, &axes], attributes))
    }

    fn cast(&mut self, x: &str, dtype: DType) -> String {
        self.op("Cast", &[x], vec![("to", Attribute::Int(dtype_code(dtype).unwrap_or(0).into()))])
    }

    /// `[batch, sequence]`: how much each position counts. Each row adds up to 1.
    fn shares(&mut self, mask: &str, pool: Pool) -> Result<String> {
        let mask = self.cast(mask, DType::F32);
        let count = self.over(("ReduceSum", 13), &mask, &[1])?;
        let count = self.over(("Unsqueeze", 13), &count, &[1])?;
        if pool == Pool::Mean {
            let one = self.constant(Tensor::new(&[1.0_f32], &[])?);
            let count = self.op("Max", &[&count, &one], Vec::new());
            return Ok(self.op("Div", &[&mask, &count], Vec::new()));
        }
        ensure!(
            self.document.opset() >= Some(11),
            Unsupported,
            "pooling the last of a mask needs opset 11"
        );
        let axis = self.constant(Tensor::new(&[1_i64], &[])?);
        let seen = self.op("CumSum", &[&mask, &axis], Vec::new());
        let has_seen_all = self.op("Equal", &[&seen, &count], Vec::new());
        let has_seen_all = self.cast(&has_seen_all, DType::F32);
        Ok(self.op("Mul", &[&has_seen_all, &mask], Vec::new()))
    }

    /// The pooled features and their width.
    fn pooled(
        &mut self,
        &Head { features, ty, pool, mask, .. }: &Head<'_>,
    ) -> Result<(String, Dim)> {
        let pooled = match (ty.rank(), pool, mask) {
            (2, ..) => features.into(),
            (3, Pool::Mean, None) => self.over(("ReduceMean", 18), features, &[1])?,
            (3, Pool::First, _) | (3, Pool::Last, None) => {
                let index = self.constant(Tensor::new(&[-i64::from(pool == Pool::Last)], &[])?);
                self.op("Gather", &[features, &index], vec![("axis", Attribute::Int(1))])
            }
            (3, _, Some(mask)) => {
                let shares = self.shares(mask, pool)?;
                let shares = self.over(("Unsqueeze", 13), &shares, &[2])?;
                let shares = self.cast(&shares, ty.dtype);
                let terms = self.op("Mul", &[features, &shares], Vec::new());
                self.over(("ReduceSum", 13), &terms, &[1])?
            }
            (rank @ 4.., Pool::Mean, _) => {
                self.over(("ReduceMean", 18), features, &Vec::from_iter(2..rank as i64))?
            }
            _ => bail!(
                Options,
                "'{features}' is {ty}; expected [batch, width], [batch, sequence, width], or for the mean [batch, channels, height, width]"
            ),
        };
        Ok((pooled, ty.shape[if ty.rank() == 3 { 2 } else { 1 }]))
    }
}

/// Removes the outputs, and all that `wanted` do not need. The inputs stay.
fn pruned(document: &Document, wanted: &[&str]) -> Result<Document> {
    let nodes = needed_nodes(&document.graph().node, wanted)?;
    let read =
        nodes.iter().flat_map(|node| node.reads().chain(node.output.iter().map(String::as_str)));
    let inputs = document.input_protos().map(|input| text(&input.name));
    let kept: HashSet<_> = read.chain(inputs).chain(wanted.iter().copied()).collect();
    let (mut result, is_kept) =
        (document.clone(), |name: &Option<String>| kept.contains(text(name)));
    let stored = document.graph().initializer.iter().cloned().zip(document.weights.iter().cloned());
    let initializers;
    (initializers, result.weights) = stored.filter(|own| is_kept(&own.0.name)).unzip();
    let graph = result.graph_mut();
    (graph.node, graph.initializer, graph.output) =
        (nodes.into_iter().cloned().collect(), initializers, Vec::new());
    [&mut graph.input, &mut graph.value_info]
        .into_iter()
        .for_each(|infos| infos.retain(|info| is_kept(&info.name)));
    Ok(result)
}

/// The model with one output, `logits` or else `embedding`, and the names of its new weights.
pub fn with_head(document: &Document, head: &Head<'_>) -> Result<(Document, Vec<String>)> {
    let Head { features, ty, classes, .. } = *head;
    ensure!(ty.dtype.is_float(), Options, "a head needs floats, and '{features}' is {ty}");
    ensure!(
        document.opset().is_none_or(|opset| opset >= 7),
        Unsupported,
        "a head needs opset 7 or later"
    );
    let wanted: Vec<_> = [features].into_iter().chain(head.mask).collect();
    let mut editor = Editor::new(pruned(document, &wanted)?);
    let (mut pooled, mut width) = editor.pooled(head)?;
    let output = if classes.is_some() { "logits" } else { "embedding" };
    ensure!(
        document.inputs().iter().all(|input| input.name != output),
        Options,
        "the model has an input '{output}'"
    );
    let other = editor.unique(output);
    editor.document.graph_mut().rename(|name| {
        if name == output {
            name.clone_from(&other)
        }
    });
    pooled = if pooled == output { other } else { pooled };
    let (mut op, mut weights) = (("Identity", Vec::new()), Vec::new());
    if let Some(classes) = classes {
        let inputs = width
            .size()
            .ok_or_else(|| error!(Options, "'{features}' is {ty}, whose width is not fixed"))?;
        ensure!(classes > 0, Options, "a head needs at least one class");
        let matrix = fresh_matrix([classes, inputs], &mut fastrand::Rng::with_seed(0))?
            .view()
            .cast(ty.dtype)?;
        weights = vec![
            editor.store_new("head.weight", matrix),
            editor.store_new("head.bias", Tensor::zeros(ty.dtype, &[classes])?),
        ];
        (op, width) = (("Gemm", vec![("transB", Attribute::Int(1))]), classes.into());
    }
    editor.push(NodeProto::of(("", op.0), &[&[pooled], &weights[..]].concat(), &[output], op.1));
    editor.output(output, &ty.with_shape([ty.shape[0], width]));
    Ok((editor.document, weights))
}
