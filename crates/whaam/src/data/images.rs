//! Feeds a model from a column of paths to images.

use std::path::Path;
use std::sync::Arc;

use whaam_data::images::{Augment, Images, Pixels, Preprocess};
use whaam_ir::{Port, bail, ensure, error};

use super::Data;
use super::table::Reading;
use crate::model::metadata::{Key, json};
use crate::{Model, Result};

fn pixels(Port { name, ty, .. }: &Port) -> Result<Pixels> {
    Ok(match ty.shape.iter().map(|dim| dim.size()).collect::<Vec<_>>()[..] {
        [_, Some(channels @ (1 | 3)), _, _] => Pixels { channels, channels_last: false },
        [_, _, _, Some(channels @ (1 | 3))] => Pixels { channels, channels_last: true },
        [_, None, _, _] => Pixels { channels: 3, channels_last: false },
        _ => bail!(
            Data,
            "images cannot feed the input '{name}' of {ty}; expected four axes with 1 or 3 channels"
        ),
    })
}

impl Reading<'_> {
    /// Returns the columns that it reads. Their paths start from `folder`.
    pub(super) fn images(
        &mut self,
        data: &Data,
        model: &Model,
        folder: &Path,
    ) -> Result<Vec<usize>> {
        let preprocess = data.preprocess.as_deref().map_or_else(
            || model.recorded(Key::Preprocess),
            |path| Preprocess::open(path).map(Some),
        )?;
        let preprocess = preprocess.ok_or_else(|| {
            error!(Options, "images need preprocess: the model's preprocessor_config.json, or timm's config.json")
        })?;
        let (columns, augment) =
            (self.wordy_columns()?, Augment { flip: data.flip, crop: data.crop });
        let names: Vec<_> = columns.iter().map(|&column| self.table.name(column)).collect();
        ensure!(
            [1, self.ports.len()].contains(&columns.len()),
            Data,
            "expected one column of paths to images, found {names:?}. Name the column to use"
        );
        for (port, &column) in self.ports.iter().zip(columns.iter().cycle()) {
            let fits = port.ty.dtype.is_float()
                || (port.ty.dtype == crate::DType::U8 && preprocess.keeps_bytes());
            ensure!(
                fits,
                Data,
                "input '{}' is {}, which cannot hold rescaled or normalised pixels",
                port.name,
                port.ty
            );
            let images = Images::new(
                Arc::clone(&self.table),
                column,
                folder,
                preprocess.clone(),
                augment,
                pixels(port)?,
            )?;
            self.examples.add(port, Arc::new(images), None)?;
        }
        self.examples.recipe.push((Key::Preprocess, json(&preprocess).into()));
        Ok(columns)
    }
}
