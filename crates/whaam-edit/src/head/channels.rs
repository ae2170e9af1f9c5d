//! Gives the last convolutions of a model another number of channels, one for each new class.

use whaam_ir::{Result, Tensor, bail, ensure, error};
use whaam_onnx::Document;
use whaam_onnx::proto::{TensorProto, ValueInfoProto, all_nodes, text};

use super::nodes::Nodes;
use super::{WithHead, cut_off_after};
use crate::Editor;

/// `document` with `count` classes for each pixel of `output`, which has them on `axis`. They come as
/// logits, without any softmax or sigmoid that it had.
pub fn with_pixel_classes(
    document: &Document,
    output: &str,
    axis: usize,
    count: usize,
) -> Result<WithHead> {
    const RESIZE_SIZES: usize = 3;

    let nodes = Nodes::new(document);
    let mut editor = Editor::new(document.clone());
    let mut new_weights = Vec::new();
    let mut pending = vec![output];
    while let Some(name) = pending.pop() {
        let Some(node) = nodes.producer(name) else {
            bail!(Unsupported, "'{output}' does not come from a convolution alone");
        };
        let position = editor.position_of(name)?;
        match text(&node.op_type) {
            "Conv" | "ConvTranspose" => {
                new_weights.extend(editor.replace_channels(name, &vec![None; count])?);
                continue;
            }
            // Some decoders add the scores of two resolutions.
            "Add" => pending.push(node.operand(1)),
            "Softmax" | "LogSoftmax" | "Sigmoid" => {
                let activation = &mut editor.document.graph_mut().node[position];
                activation.op_type = Some("Identity".into());
                activation.attribute.clear();
            }
            "Resize" => {
                if let Some(sizes) = nodes.value(node.operand(RESIZE_SIZES))
                    && let [batch, _, height, width] = sizes.integers()[..]
                {
                    let sizes = [batch as i64, count as i64, height as i64, width as i64];
                    let sizes = editor.constant(Tensor::new(&sizes, &[4])?);
                    editor.document.graph_mut().node[position].input[RESIZE_SIZES] = sizes;
                }
            }
            "Identity" | "Cast" | "Transpose" | "Upsample" => {}
            other => {
                bail!(Unsupported, "a {other} stands between the last convolution and '{output}'")
            }
        }
        pending.push(node.operand(0));
    }

    let mut document = finish(&editor.document)?;
    for info in document.graph_mut().output.iter_mut().filter(|info| text(&info.name) == output) {
        set_declared_length(info, axis, count);
    }
    Ok(WithHead { document, new_weights })
}

/// `document` with its nodes in order, and without what its outputs no longer need.
pub(super) fn finish(document: &Document) -> Result<Document> {
    let mut finished = cut_off_after(document, &document.graph().output_names())?;
    let graph = finished.graph_mut();
    graph.output.clone_from(&document.graph().output);
    // These may state the old number of channels.
    graph.value_info.clear();
    Ok(finished)
}

pub(super) fn set_declared_length(info: &mut ValueInfoProto, axis: usize, len: usize) {
    if let Some(ty) = info.r#type.as_option_mut()
        && let Some(tensor) = ty.tensor_type.as_option_mut()
        && let Some(shape) = tensor.shape.as_option_mut()
        && let Some(dim) = shape.dim.get_mut(axis)
    {
        dim.dim_value = Some(len as i64);
        dim.dim_param = None;
    }
}

impl Editor {
    /// Gives the convolution that computes `result` a channel for each of `sources`, and returns the
    /// names of its weights. A channel starts as the old one that it names, or else as the mean of
    /// all, which keeps what the classes have in common.
    pub(super) fn replace_channels(
        &mut self,
        result: &str,
        sources: &[Option<usize>],
    ) -> Result<Vec<String>> {
        let position = self.position_of(result)?;
        let node = self.document.graph().node[position].clone();
        let label = node.label();
        ensure!(node.int("group").unwrap_or(1) == 1, Unsupported, "'{label}' works in groups");

        let mut names = Vec::new();
        for (operand, name) in node.input.iter().enumerate().skip(1) {
            if name.is_empty() {
                continue;
            }
            let Some(old) = Nodes::new(&self.document).value(name) else {
                bail!(Unsupported, "the weights of '{label}' are quantised or computed");
            };
            let axis = usize::from(operand == 1 && node.is("ConvTranspose"));
            let new = with_slices(&old, axis, sources)?;
            let name = self.replace_stored(name, new);
            self.document.graph_mut().node[position].input[operand].clone_from(&name);
            names.push(name);
        }
        Ok(names)
    }

    /// Stores `value` for one reader of `name`, under that name if it has no other reader.
    fn replace_stored(&mut self, name: &str, value: Tensor) -> String {
        let graph = self.document.graph();
        let reads = all_nodes(&graph.node).into_iter().flat_map(|node| &node.input);
        let is_shared = reads.filter(|input| *input == name).count() > 1;
        let is_input = graph.input.iter().any(|input| text(&input.name) == name);
        let stored = graph.initializer.iter().position(|proto| text(&proto.name) == name);
        match stored {
            Some(position) if !is_shared && !is_input => {
                let proto =
                    TensorProto { name: Some(name.into()), ..TensorProto::without_data(&value) };
                self.document.graph_mut().initializer[position] = proto;
                self.document.weights[position] = Some(value);
                name.into()
            }
            _ => self.store_new(name, value),
        }
    }

    fn position_of(&self, result: &str) -> Result<usize> {
        let position = self.document.graph().node.iter().position(|node| node.result() == result);
        position.ok_or_else(|| error!(Unsupported, "'{result}' is not the first result of a node"))
    }
}

/// The slices of `tensor` along `axis` that `sources` name, with their mean for each `None`.
fn with_slices(tensor: &Tensor, axis: usize, sources: &[Option<usize>]) -> Result<Tensor> {
    let mut shape = tensor.shape().to_vec();
    let old_count = shape.get(axis).copied().unwrap_or(0);
    let has_sources = sources.iter().flatten().all(|&source| source < old_count);
    ensure!(
        tensor.count() > 0 && old_count > 0 && has_sources,
        Model,
        "a layer lacks some classes"
    );
    let slice_len: usize = shape[axis + 1..].iter().product();

    let mut values = Vec::new();
    for block in tensor.floats().chunks_exact(old_count * slice_len) {
        let mut mean = vec![0.0; slice_len];
        for (position, value) in block.iter().enumerate() {
            mean[position % slice_len] += value / old_count as f64;
        }
        for source in sources {
            match source {
                Some(source) => values.extend(&block[source * slice_len..][..slice_len]),
                None => values.extend(&mean),
            }
        }
    }
    shape[axis] = sources.len();
    Tensor::from_floats(tensor.dtype(), &shape, values)
}
