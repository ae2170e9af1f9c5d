//! Opens the files that stand for a table of pictures: a single picture, or a data set of boxes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use whaam_data::images::boxes::{Annotations, Split};
use whaam_data::images::{is_named_like_an_image, table_of};

use crate::data::table::TableSource;
use crate::{Data, Result};

impl<'a> TableSource<'a> {
    /// The pictures that `path` stands for, if it is such a file.
    pub fn of_picture_file(data: &'a Data, path: &'a Path) -> Result<Option<Self>> {
        let split = if data.is_for_training { Split::Training } else { Split::Validation };
        if let Some(annotations) = Annotations::open(&annotations_path(path), split)? {
            let source = Self::new(data, Arc::clone(&annotations.files.table), Path::new(""));
            let annotations = Some(annotations.into());
            return Ok(Some(Self { is_image_folder: true, annotations, ..source }));
        }
        if !path.is_dir()
            && is_named_like_an_image(path)
            && let Some(name) = path.file_name()
        {
            let table = table_of(&[name.into()])?.into();
            let source = Self::new(data, table, path.parent().unwrap_or(path));
            return Ok(Some(Self { is_image_folder: true, ..source }));
        }
        Ok(None)
    }
}

impl Data {
    /// The pictures that its own file sets apart for validation, if it does.
    pub(crate) fn listed_validation(&self) -> Option<Self> {
        let has_validation = Annotations::has_validation(&annotations_path(self.path()?));
        has_validation.then(|| self.clone().flip(false).crop(false))
    }
}

/// A folder in YOLO's layout stands for its `data.yaml`.
fn annotations_path(path: &Path) -> PathBuf {
    let file = path.join("data.yaml");
    let has_labels = ["labels", "train/labels"].iter().any(|labels| path.join(labels).is_dir());
    if has_labels && file.is_file() { file } else { path.into() }
}
