//! What the task needs to know of a detector's head: its grids, and its classes.

use std::collections::{HashMap, HashSet};

use whaam_data::composed;
use whaam_data::images::boxes::Annotations;
use whaam_edit::Detector;
use whaam_ir::{bail, ensure, error};
use whaam_train::DetectionLoss;

use crate::data::literal;
use crate::model::classes::ULTRALYTICS_NAMES;
use crate::model::metadata::{Key, to_json};
use crate::task::job::event::Listener;
use crate::task::pictures::input::PictureInput;
use crate::task::pictures::with_new_layers;
use crate::{Dimension, Error, Loss, Model, Options, Result};

/// A head of the kind that YOLOv8 and YOLO11 have.
pub(super) struct DetectorHead {
    detector: Detector,
    /// It is `[batch, 4 + classes, anchors]`: each box's centre and sides in pixels, and the scores.
    pub output: String,
    strides: Vec<usize>,
    bins: usize,
    class_count: usize,
}

impl DetectorHead {
    pub fn of(model: &Model, options: &Options) -> Result<Self> {
        let detector = Detector::of(&model.document).ok_or_else(|| another_kind(model))?;
        let output = model.output_names().remove(0);
        let names: Vec<_> = tensors(&detector, &output).into_iter().map(String::from).collect();
        let program = model.import(&names)?;
        let input = PictureInput::in_program(model, &program, options)?;
        let size = input.sample_size();
        let mut shapes = Vec::new();
        for &value in &program.entries[0].outputs {
            shapes.push(input.shape_of(program.graph.ty(value), size)?);
        }

        let &[_, rows, anchors] = &shapes[0][..] else { return Err(another_kind(model)) };
        let distance_count = shapes[1].get(1).copied().unwrap_or(0);
        let class_count = rows.saturating_sub(4);
        let mut strides = Vec::new();
        let mut cells = 0;
        for [distances, logits] in shapes[1..].as_chunks::<2>().0 {
            let &[batch, _, height @ (1..), width] = &distances[..] else {
                return Err(another_kind(model));
            };
            let stride = size[0] / height;
            let is_regular = [height * stride, width * stride] == size
                && distances[1] == distance_count
                && *logits == [batch, class_count, height, width];
            if !is_regular {
                return Err(another_kind(model));
            }
            strides.push(stride);
            cells += height * width;
        }
        if cells != anchors || class_count == 0 || !distance_count.is_multiple_of(4) {
            return Err(another_kind(model));
        }
        Ok(Self { detector, output, strides, bins: distance_count / 4, class_count })
    }

    pub fn loss(&self) -> Loss {
        let formula = DetectionLoss { strides: self.strides.clone(), bins: self.bins };
        Loss::formula(&tensors(&self.detector, &self.output), formula)
    }

    /// `model` with the classes called `names`. Those that it has already keep their weights.
    pub fn for_classes(
        &self,
        model: &Model,
        names: &[String],
        listener: &Listener,
    ) -> Result<Model> {
        let old_names = class_names(model)?;
        let mut edited = model.clone();
        if old_names != names || names.len() != self.class_count {
            let positions = positions(&old_names);
            let source_of = |name: &String| positions.get(&composed(name)).copied();
            let sources: Vec<_> = names.iter().map(source_of).collect();
            edited = with_new_layers(model, self.detector.with_classes(&model.document, &sources)?);
            listener.note(format_args!(
                "The head gets the data's {} classes in place of its {}; {} of them keep their weights",
                names.len(),
                self.class_count,
                sources.iter().flatten().count()
            ));
        }

        edited.record(Key::Classes, &names);
        // Ultralytics reads this as a Python dict, and a JSON string is a Python string too.
        let entries =
            names.iter().enumerate().map(|(class, name)| format!("{class}: {}", to_json(name)));
        let dict = format!("{{{}}}", Vec::from_iter(entries).join(", "));
        edited.document.set_metadata(ULTRALYTICS_NAMES, Some(dict));
        Ok(edited)
    }
}

/// The tensors that the loss reads.
fn tensors<'a>(detector: &'a Detector, output: &'a str) -> Vec<&'a str> {
    let mut names = vec![output];
    for level in &detector.levels {
        names.extend([level.distances.as_str(), level.logits.as_str()]);
    }
    names
}

/// The refusal of a model that is no such detector, with what its file says that it is.
fn another_kind(model: &Model) -> Error {
    let document = &model.document;
    let outputs = model.output_names();
    let description = document.metadata("description").unwrap_or_default();
    let family =
        description.strip_prefix("Ultralytics ").and_then(|rest| rest.split(" model").next());
    let has_op = |op_type| document.op_counts().contains_key(op_type);

    let mut kind = match (family, document.metadata("task")) {
        (Some(family), Some(task)) if task != "detect" => {
            format!("{family}, for the task '{task}'")
        }
        (Some(family), _) => family.to_string(),
        _ if outputs.iter().any(|name| name == "pred_boxes") => "a DETR, or one of its kin".into(),
        _ => format!("a model with the outputs {outputs:?}"),
    };
    if has_op("NonMaxSuppression") {
        kind += ", with its suppression built in";
    } else if has_op("DequantizeLinear") || has_op("ConvInteger") {
        kind += ", quantised";
    }
    model.naming_file(error!(
        Unsupported,
        "detection needs a head like that of Ultralytics' YOLOv8 and YOLO11 detectors, as they are \
         exported without nms or int8, but this is {kind}"
    ))
}

/// The names that whaam or Ultralytics has recorded, or none.
pub(super) fn class_names(model: &Model) -> Result<Vec<String>> {
    if let Some(names) = model.recorded(Key::Classes)? {
        return Ok(names);
    }
    let numbered = model.document.metadata(ULTRALYTICS_NAMES).and_then(literal::numbered_names);
    Ok(numbered.map(|names| names.into_values().collect()).unwrap_or_default())
}

pub(super) fn name_of(names: &[String], class: usize) -> String {
    names.get(class).cloned().unwrap_or_else(|| class.to_string())
}

/// The position of each name that occurs once.
fn positions(names: &[String]) -> HashMap<String, usize> {
    let mut positions = HashMap::new();
    let mut repeated = HashSet::new();
    for (position, name) in names.iter().enumerate() {
        if positions.insert(composed(name), position).is_some() {
            repeated.insert(composed(name));
        }
    }
    positions.retain(|name, _| !repeated.contains(name));
    positions
}

/// The model's number for each class of `annotations`: that of the same name, if it has names.
pub(super) fn class_numbers(
    model: &Model,
    annotations: &Annotations,
    notes: &mut Vec<String>,
) -> Result<Vec<usize>> {
    let names = class_names(model)?;
    let in_order = Vec::from_iter(0..annotations.names.len());
    if names == annotations.names {
        return Ok(in_order);
    }
    if names.iter().enumerate().all(|(class, name)| *name == class.to_string()) {
        let rows = model.outputs().remove(0).shape.and_then(|shape| shape.get(1).cloned());
        ensure!(
            rows == Some(Dimension::Fixed(4 + in_order.len())),
            Data,
            "the model's classes have no names, and are not as many as the data's {}",
            in_order.len()
        );
        notes.push(
            "The model's classes have no names, so they are taken in the data's order".into(),
        );
        return Ok(in_order);
    }

    let positions = positions(&names);
    let mut numbers = Vec::new();
    for (name, is_used) in annotations.names.iter().zip(annotations.used_classes()) {
        match positions.get(&composed(name)) {
            Some(&number) => numbers.push(number),
            None if !is_used => numbers.push(0),
            None => {
                bail!(Data, "some boxes have the class '{name}', which the model does not have")
            }
        }
    }
    Ok(numbers)
}
