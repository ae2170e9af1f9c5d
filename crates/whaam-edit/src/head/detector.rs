//! Reads the head of a YOLOv8 or YOLO11 export, and gives it other classes.
//!
//! At each of several levels of detail, one convolution gives four distributions for each cell, over
//! the distances to a box's sides, and another gives the classes' logits. The rest of the graph has
//! nothing to learn. It takes the mean of each distribution with a fixed kernel, makes boxes of the
//! means, and applies a sigmoid to the logits.

use std::collections::{HashSet, VecDeque};

use whaam_ir::{Result, Tensor};
use whaam_onnx::proto::{NodeProto, text};
use whaam_onnx::{Attribute, Document};

use super::channels::{finish, set_declared_length};
use super::nodes::Nodes;
use crate::Editor;

/// More levels than any export has.
const MOST_LEVELS: usize = 8;

/// The head of a detector.
pub struct Detector {
    /// Its levels, in the order of the output's anchors.
    pub levels: Vec<DetectorLevel>,
    /// The initializers that only turn distributions into boxes.
    pub decoding_constants: Vec<String>,
    /// The tensors in which the levels' distributions, and their logits, are joined.
    joined: DetectorLevel,
    /// Whether distributions and logits travel together until a Split, as in older exports.
    is_interleaved: bool,
}

/// The names of the two convolutions' results at one level.
pub struct DetectorLevel {
    /// `[batch, 4 * bins, height, width]`.
    pub distances: String,
    /// `[batch, classes, height, width]`.
    pub logits: String,
}

impl Detector {
    /// The head before the only output of `document`, if it is of this kind.
    pub fn of(document: &Document) -> Option<Self> {
        let [output] = document.graph().output_names()[..] else { return None };
        let nodes = Nodes::new(document);
        let concat = nodes.made_by(nodes.behind(output, "Cast"), "Concat")?;
        let [boxes, scores] = &concat.input[..] else { return None };
        let logits = nodes.made_by(scores, "Sigmoid")?.operand(0);
        let Decoding { distances, constants } = Decoding::before(&nodes, boxes)?;

        let of_distances = convolutions(&nodes, distances)?;
        let of_logits = convolutions(&nodes, logits)?;
        let is_interleaved = of_distances == of_logits;
        let level = |distances: &str, logits: &str| DetectorLevel {
            distances: distances.into(),
            logits: logits.into(),
        };
        let levels = if is_interleaved && of_logits.len().is_multiple_of(2) {
            of_logits.chunks_exact(2).map(|pair| level(pair[0], pair[1])).collect()
        } else if !is_interleaved && of_distances.len() == of_logits.len() {
            of_distances
                .iter()
                .zip(&of_logits)
                .map(|(first, second)| level(first, second))
                .collect()
        } else {
            return None;
        };
        let joined = level(distances, logits);
        Some(Self { levels, decoding_constants: constants, joined, is_interleaved })
    }

    /// `document` with a class for each of `sources`, which are the old classes that they start from.
    pub fn with_classes(
        &self,
        document: &Document,
        sources: &[Option<usize>],
    ) -> Result<super::WithHead> {
        let mut editor = Editor::new(document.clone());
        let mut new_weights = Vec::new();
        for level in &self.levels {
            new_weights.extend(editor.replace_channels(&level.logits, sources)?);
        }
        // The nodes that joined the levels spell out the old number of channels.
        let logits: Vec<_> = self.levels.iter().map(|level| level.logits.as_str()).collect();
        editor.join_levels(&logits, &self.joined.logits)?;
        if self.is_interleaved {
            let distances: Vec<_> = self.levels.iter().map(|level| &level.distances[..]).collect();
            editor.join_levels(&distances, &self.joined.distances)?;
        }
        let mut document = finish(&editor.document)?;
        set_declared_length(&mut document.graph_mut().output[0], 1, 4 + sources.len());
        Ok(super::WithHead { document, new_weights })
    }
}

/// The part of the graph that makes boxes.
struct Decoding<'g> {
    /// What it starts from: `[batch, 4 * bins, anchors]`.
    distances: &'g str,
    constants: Vec<String>,
}

impl<'g> Decoding<'g> {
    fn before(nodes: &Nodes<'g>, boxes: &'g str) -> Option<Self> {
        let stored: HashSet<_> = nodes.document.graph().stored_names().collect();
        let mut distances = None;
        let mut constants = Vec::new();
        let mut pending = VecDeque::from([boxes]);
        let mut seen = HashSet::new();
        while let Some(name) = pending.pop_front() {
            if stored.contains(name) {
                constants.push(name.into());
            }
            let Some(node) = nodes.producer(name) else { continue };
            let inputs = match text(&node.op_type) {
                // A model for any size of picture makes its anchors from the levels' shapes.
                "Shape" => continue,
                "Conv" => {
                    let probabilities = nodes.behind(node.operand(0), "Transpose");
                    let softmax = nodes.made_by(probabilities, "Softmax")?;
                    let by_side = nodes.behind(softmax.operand(0), "Transpose");
                    distances = Some(nodes.made_by(by_side, "Reshape")?.operand(0));
                    &node.input[1..]
                }
                _ => &node.input[..],
            };
            pending.extend(inputs.iter().map(String::as_str).filter(|&input| seen.insert(input)));
        }
        Some(Self { distances: distances?, constants })
    }
}

/// The results of the convolutions that are flattened and joined to make `name`, in order.
fn convolutions<'g>(nodes: &Nodes<'g>, name: &'g str) -> Option<Vec<&'g str>> {
    let mut results = Vec::new();
    let mut pending = vec![name];
    while let Some(name) = pending.pop() {
        let node = nodes.producer(name)?;
        match text(&node.op_type) {
            "Conv" if results.len() < 2 * MOST_LEVELS => results.push(name),
            "Concat" => pending.extend(node.input.iter().rev().map(String::as_str)),
            "Reshape" | "Split" | "Slice" | "Identity" => pending.push(node.operand(0)),
            _ => return None,
        }
    }
    Some(results)
}

impl Editor {
    /// Joins the pixels of `levels` into one axis, and gives that to the nodes that read `replaced`.
    fn join_levels(&mut self, levels: &[&str], replaced: &str) -> Result<()> {
        let shape = self.constant(Tensor::new(&[0_i64, 0, -1], &[3])?);
        let mut flat = Vec::new();
        for level in levels {
            flat.push(self.op("Reshape", &[level, &shape], Vec::new()));
        }
        let flat = crate::editor::borrowed(&flat);
        let joined = self.op("Concat", &flat, vec![("axis", Attribute::Int(2))]);
        self.document.graph_mut().visit_nodes(|node: &mut NodeProto| {
            for input in node.input.iter_mut().filter(|input| *input == replaced) {
                input.clone_from(&joined);
            }
        });
        Ok(())
    }
}
