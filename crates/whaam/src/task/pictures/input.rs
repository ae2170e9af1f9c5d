//! How a model takes pictures, and what shapes its tensors then have.

use std::sync::Arc;

use whaam_data::images::{Augment, Files, Images, Pixels, Preprocess};
use whaam_ir::{Bindings, Port, Program, TensorType, bail, ensure};

use crate::data::examples::Examples;
use crate::data::source::ModelInputs;
use crate::data::table::images::{check_holds_pixels, pixel_layout, stated_preprocess};
use crate::model::metadata::{Key, to_json};
use crate::session::default_inputs::DefaultInputs;
use crate::{Data, Model, Options, Result};

/// A side at which a model for any size is examined. Each usual stride divides it.
const SAMPLE_SIDE: usize = 768;

/// The input of a model that takes the pictures.
pub(super) struct PictureInput {
    pub port: Port,
    pub pixels: Pixels,
    /// What was decided about it, and why.
    notes: Vec<String>,
}

impl PictureInput {
    pub fn of(inputs: &ModelInputs<'_>) -> Result<Self> {
        let ports = inputs.fed_by(|_| false);
        let [port] = ports[..] else {
            let names: Vec<_> = ports.iter().map(|port| &port.name).collect();
            bail!(
                Options,
                "pictures feed one input, but the model has {names:?}; give the others values with --set"
            );
        };
        let mut notes = Vec::new();
        let pixels = pixel_layout(port, inputs.model, &mut notes)?;
        Ok(Self { port: port.clone(), pixels, notes })
    }

    /// For a `program` of `model` that a job with these `options` will run.
    pub fn in_program(model: &Model, program: &Program, options: &Options) -> Result<Self> {
        let defaults = DefaultInputs::new(&program.feeds, &options.fixed)?;
        Self::of(&ModelInputs { model, ports: &program.feeds, defaults: &defaults })
    }

    /// The height and the width, if the model fixes both.
    pub fn fixed_size(&self) -> Option<[usize; 2]> {
        let [height, width] =
            self.pixels.spatial_axes().map(|axis| self.port.ty.shape[axis].size());
        Some([height?, width?])
    }

    /// A size that the model takes.
    pub fn sample_size(&self) -> [usize; 2] {
        self.pixels
            .spatial_axes()
            .map(|axis| self.port.ty.shape[axis].size().unwrap_or(SAMPLE_SIDE))
    }

    /// The shape that a tensor of the type `ty` has for pictures of this `size`.
    pub fn shape_of(&self, ty: &TensorType, size: [usize; 2]) -> Result<Vec<usize>> {
        let mut bindings = Bindings::assuming(1);
        for (&dim, len) in self.port.ty.shape.iter().zip(self.pixels.shape(1, size)) {
            if dim.is_symbol() {
                bindings.bind(dim, len as i64);
            }
        }
        let mut shape = Vec::new();
        for &dim in &ty.shape {
            shape.push(bindings.eval(dim)?.size().unwrap_or(0));
        }
        Ok(shape)
    }

    /// The preprocessing that the user or the model's files state, or else the plainest.
    pub fn preprocess(
        &self,
        data: &Data,
        model: &Model,
        said: &mut Examples,
    ) -> Result<Preprocess> {
        if let Some(stated) = stated_preprocess(data, model, &mut said.warnings)? {
            return Ok(stated);
        }
        let takes_floats = self.port.ty.dtype.is_float();
        let resize = match self.fixed_size() {
            Some([height, width]) => format!("are resized to {width} x {height} pixels"),
            None => "keep their size".into(),
        };
        let range = if takes_floats { "0 to 1" } else { "0 to 255" };
        said.notes.push(format!(
            "Pictures {resize}, with values from {range}, unless --preprocess says otherwise"
        ));
        Ok(Preprocess::plain(self.fixed_size(), takes_floats))
    }

    /// Makes the pictures in `files` the input of `examples`, augmented as `data` says.
    pub fn feed(
        self,
        examples: &mut Examples,
        files: Files,
        preprocess: Preprocess,
        data: &Data,
    ) -> Result<Arc<Images>> {
        check_holds_pixels(&self.port, &preprocess)?;
        examples.add_metadata(Key::Preprocess, to_json(&preprocess));
        examples.table = Some(Arc::clone(&files.table));
        ensure!(files.count() > 0, Data, "the table is empty");

        let augment = Augment { flip: data.flip, crop: data.crop };
        let images = Arc::new(Images::new(files, preprocess, augment, self.pixels)?);
        examples.notes.extend(self.notes);
        examples.warnings.extend(images.warnings()?);
        examples.add_input(&self.port, images.clone(), None)?;
        Ok(images)
    }
}

/// How a batch of pictures of this `shape` is laid out, if it can be one.
pub(super) fn layout_of(shape: &[usize]) -> Option<Pixels> {
    match *shape {
        [_, channels @ (1 | 3), _, _] => Some(Pixels { channels, channels_last: false }),
        [_, _, _, channels @ (1 | 3)] => Some(Pixels { channels, channels_last: true }),
        _ => None,
    }
}

/// The height and the width in the `shape` of a batch of pictures.
pub(super) fn size_in(shape: &[usize]) -> [usize; 2] {
    layout_of(shape).map_or([1, 1], |pixels| pixels.spatial_axes().map(|axis| shape[axis]))
}
