//! Feeds a model from a column of paths to images, which are decoded as each batch is taken.

use std::sync::Arc;

use whaam_data::images::{Augment, Images, Pixels, Preprocess};
use whaam_ir::{Port, bail, ensure, error};

use crate::data::table::Encoder;
use crate::model::metadata::{Key, to_json};
use crate::{DType, Result};

impl Encoder<'_> {
    /// Adds every input to the examples, and returns the columns that it read.
    pub(super) fn encode_images(&mut self) -> Result<Vec<usize>> {
        let source = self.source;
        let preprocess = self.preprocess()?;
        let augment = Augment { flip: source.data.flip, crop: source.data.crop };
        let columns = self.non_numeric_columns()?;
        ensure!(
            columns.len() == 1 || columns.len() == self.ports.len(),
            Data,
            "expected one column of paths to images, found {:?}. Name the column to use",
            source.names(&columns)
        );

        // A single column feeds every input, as when a student and its teacher see the same image.
        for (port, &column) in self.ports.iter().zip(columns.iter().cycle()) {
            let dtype = port.ty.dtype;
            ensure!(
                dtype.is_float() || (dtype == DType::U8 && preprocess.keeps_bytes()),
                Data,
                "input '{}' is {}, which cannot hold rescaled or normalised pixels",
                port.name,
                port.ty
            );
            let images = Images::new(
                Arc::clone(&source.table),
                column,
                source.folder,
                preprocess.clone(),
                augment,
                pixel_layout(port)?,
            )?;
            self.examples.add_input(port, Arc::new(images), None)?;
        }
        self.examples.add_metadata(Key::Preprocess, to_json(&preprocess));
        Ok(columns)
    }

    /// The preprocessing that the user names, or else the one that the model was trained with.
    fn preprocess(&self) -> Result<Preprocess> {
        if let Some(path) = &self.source.data.preprocess {
            return Preprocess::open(path);
        }
        self.model.recorded(Key::Preprocess)?.ok_or_else(|| {
            error!(Options, "images need preprocess: the model's preprocessor_config.json, or timm's config.json")
        })
    }
}

/// How many channels an input has, and whether they come before or after the pixels.
fn pixel_layout(port: &Port) -> Result<Pixels> {
    let lengths: Vec<_> = port.ty.shape.iter().map(|dim| dim.size()).collect();
    Ok(match lengths[..] {
        [_, Some(channels @ (1 | 3)), _, _] => Pixels { channels, channels_last: false },
        [_, _, _, Some(channels @ (1 | 3))] => Pixels { channels, channels_last: true },
        // Optimum leaves the number of channels open.
        [_, None, _, _] => Pixels { channels: 3, channels_last: false },
        _ => bail!(
            Data,
            "images cannot feed the input '{}' of {}; expected four axes with 1 or 3 channels",
            port.name,
            port.ty
        ),
    })
}
