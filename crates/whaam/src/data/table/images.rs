//! Feeds a model from a column of images or of their paths, which are decoded as each batch is taken.

use std::path::Path;
use std::sync::Arc;

use whaam_data::images::{Augment, Files, Images, Pixels, Preprocess};
use whaam_ir::{Op, Port, bail, ensure};

use crate::data::table::Encoder;
use crate::model::metadata::{Key, to_json};
use crate::{DType, Data, Model, Result};

impl Encoder<'_> {
    /// Adds every input to the examples, and returns the columns that it read.
    pub(super) fn encode_images(&mut self) -> Result<Vec<usize>> {
        let source = self.source;
        let preprocess = self.preprocess()?;
        let augment = Augment { flip: source.data.flip, crop: source.data.crop };
        let columns = self.picture_columns()?;
        ensure!(
            columns.len() == 1 || columns.len() == self.ports.len(),
            Data,
            "expected one column of images or of their paths, found {:?}. Name the column to use",
            source.names(&columns)
        );

        // A single column feeds every input, as when a student and its teacher see the same image.
        for (port, &column) in self.ports.iter().zip(columns.iter().cycle()) {
            check_holds_pixels(port, &preprocess)?;
            let pixels = pixel_layout(port, self.model, &mut self.examples.notes)?;
            let files =
                Files { table: Arc::clone(&source.table), column, folder: source.folder.into() };
            let images = Images::new(files, preprocess.clone(), augment, pixels)?;
            for warning in images.warnings()? {
                if !self.examples.warnings.contains(&warning) {
                    self.examples.warnings.push(warning);
                }
            }
            self.examples.add_input(port, Arc::new(images), None)?;
        }
        self.examples.add_metadata(Key::Preprocess, to_json(&preprocess));
        Ok(columns)
    }

    /// Whether the columns that feed the model are pictures, though no option says so. They are if they
    /// hold files, or hold words for a model that says how it takes pictures.
    pub(super) fn finds_pictures(&self) -> Result<bool> {
        let table = &self.source.table;
        if self.ports.iter().any(|port| port.ty.rank() != 4) {
            return Ok(false);
        }
        let port_names: Vec<_> = self.ports.iter().map(|port| port.name.as_str()).collect();
        let columns = match &self.chosen_columns {
            Some(chosen) => chosen.clone(),
            None if port_names.iter().all(|name| table.has(name)) => {
                self.source.positions(&port_names)?
            }
            None => self.candidate_columns.clone(),
        };
        let takes_pictures = self.model.has_recorded(Key::Preprocess)
            || self.ultralytics_size().is_some()
            || folder_with_preprocess(self.model).is_some();
        for column in columns {
            if table.holds_files(column) || (takes_pictures && !table.is_numeric(column)?) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The chosen columns, or those that hold pictures themselves, or else those that could be paths.
    fn picture_columns(&self) -> Result<Vec<usize>> {
        let mut columns = self.candidate_columns.clone();
        columns.retain(|&column| self.source.table.holds_files(column));
        if self.chosen_columns.is_some() || columns.is_empty() {
            return self.non_numeric_columns();
        }
        Ok(self.in_order_of_inputs(columns))
    }

    /// The preprocessing that is stated, or else that of Ultralytics for one of its classifiers.
    fn preprocess(&mut self) -> Result<Preprocess> {
        let warnings = &mut self.examples.warnings;
        if let Some(stated) = stated_preprocess(self.source.data, self.model, warnings)? {
            return Ok(stated);
        }
        match self.ultralytics_size() {
            Some(size) => Preprocess::of_ultralytics_classifier(size),
            None => bail!(
                Options,
                "images need preprocessing; name the model's preprocessor_config.json, or timm's \
                 config.json, with --preprocess"
            ),
        }
    }

    /// The size in the metadata of Ultralytics' classifiers. Its other models take other steps.
    fn ultralytics_size(&self) -> Option<&str> {
        let document = &self.model.document;
        if document.metadata("task") == Some("classify") {
            document.metadata("imgsz")
        } else {
            None
        }
    }
}

/// The preprocessing that the user names, or that the model was trained with, or that its folder has.
pub(crate) fn stated_preprocess(
    data: &Data,
    model: &Model,
    warnings: &mut Vec<String>,
) -> Result<Option<Preprocess>> {
    if let Some(path) = &data.preprocess {
        return Preprocess::open(path, warnings).map(Some);
    }
    if let Some(recorded) = model.recorded(Key::Preprocess)? {
        return Ok(Some(recorded));
    }
    folder_with_preprocess(model).map(|folder| Preprocess::open(folder, warnings)).transpose()
}

/// The folder that `model` was loaded as, if that says how its inputs are preprocessed.
fn folder_with_preprocess(model: &Model) -> Option<&Path> {
    let root = &model.folder.as_ref()?.root;
    root.join("preprocessor_config.json").is_file().then_some(root)
}

pub(crate) fn check_holds_pixels(port: &Port, preprocess: &Preprocess) -> Result<()> {
    let Port { name, ty, .. } = port;
    ensure!(
        ty.dtype.is_float() || (ty.dtype == DType::U8 && preprocess.keeps_bytes()),
        Data,
        "input '{name}' is {ty}, which cannot hold rescaled or normalised pixels"
    );
    Ok(())
}

/// How many channels an input has, and whether they come before or after the pixels.
pub(crate) fn pixel_layout(port: &Port, model: &Model, notes: &mut Vec<String>) -> Result<Pixels> {
    let Port { name, ty, .. } = port;
    let lengths: Vec<_> = ty.shape.iter().map(|dim| dim.size()).collect();
    match lengths[..] {
        [_, Some(channels @ (1 | 3)), _, _] => {
            return Ok(Pixels { channels, channels_last: false });
        }
        [_, _, _, Some(channels @ (1 | 3))] => return Ok(Pixels { channels, channels_last: true }),
        _ => {}
    }

    // Optimum leaves the number of channels open.
    let (pixels, reason) = match (convolved_pixels(model, name), &lengths[..]) {
        (Some(pixels @ Pixels { channels: 1 | 3, .. }), [_, _, _, _]) => {
            (pixels, "as its first convolution does")
        }
        (None, [_, None, _, _]) => (
            Pixels { channels: 3, channels_last: false },
            "as is usual; export it with a fixed number to choose otherwise",
        ),
        (found, _) => {
            let taken = found.map(|pixels| format!(", with {} channels", pixels.channels));
            bail!(
                Data,
                "images cannot feed the input '{name}' of {ty}{}; expected four axes with 1 or 3 channels",
                taken.unwrap_or_default()
            )
        }
    };
    let colours = if pixels.channels == 1 { "grey" } else { "colour" };
    let place = if pixels.channels_last { "last" } else { "first" };
    notes.push(format!(
        "Input '{name}' leaves its channels open, and takes {colours} with the channels {place}, {reason}"
    ));
    Ok(pixels)
}

/// What the first convolution takes whose channels are an open axis of the input called `name`.
fn convolved_pixels(model: &Model, name: &str) -> Option<Pixels> {
    // Outputs that cannot be imported need not be part of the job.
    let program = model.import(&model.output_names()).ok()?;
    let port = program.feeds.iter().find(|port| port.name == name)?;
    let &[_, first, _, last] = &port.ty.shape[..] else { return None };
    let graph = &program.graph;
    for node in graph.nodes() {
        let Op::Conv { groups, .. } = node.op else { continue };
        let axis = graph.ty(node.inputs[0]).shape[1];
        if axis.is_symbol() && (axis == first || axis == last) {
            let channels = graph.ty(node.inputs[1]).shape[1].size()? * groups;
            return Some(Pixels { channels, channels_last: axis != first });
        }
    }
    None
}
