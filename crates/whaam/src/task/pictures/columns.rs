//! Finds the pictures in a data set, and the masks or the targets that are their partners.

use std::path::Path;
use std::sync::Arc;

use whaam_data::images::{self, Files, IMAGE_COLUMN, IMAGES_FOLDER, Images};
use whaam_ir::{bail, ensure};

use super::input::PictureInput;
use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source};
use crate::data::table::LABEL_COLUMN;
use crate::model::metadata::{Key, to_json};
use crate::{Dimension, Model, Result};

/// What a task calls the partners of its pictures.
#[derive(Clone, Copy)]
pub(super) struct Partner {
    pub column: &'static str,
    pub folder: &'static str,
}

/// Pictures with their partners.
pub(super) struct Pairs {
    pub pictures: Files,
    pub partners: Files,
}

/// Pictures that feed a model, with their partners.
pub(super) struct FedPairs {
    pub images: Arc<Images>,
    pub partners: Files,
}

impl Partner {
    /// Whether `source` has such partners, and `model` gives more than a row for each picture.
    pub fn is_in(self, source: &Source<'_>, model: &Model) -> bool {
        let has_partners = match source.data().path() {
            Some(root) if root.is_dir() => self.has_folders(root),
            _ => {
                let is_labelled = source.has(LABEL_COLUMN) && source.data().labels.is_empty();
                let partners = self.in_table(source, model);
                !is_labelled && partners.is_ok_and(|partners| partners.look_like_pictures())
            }
        };
        has_partners && may_give_pictures(model)
    }

    fn has_folders(self, root: &Path) -> bool {
        root.join(IMAGES_FOLDER).is_dir() && root.join(self.folder).is_dir()
    }

    /// The column that the user names, or that the model was trained on, or the usual one.
    fn in_table(self, source: &Source<'_>, model: &Model) -> Result<Files> {
        let name = match &source.data().labels[..] {
            [] => {
                recorded_column(source, model, Key::Labels)?.unwrap_or_else(|| self.column.into())
            }
            [name] => name.clone(),
            names => bail!(Options, "expected one column of {}, found {names:?}", self.folder),
        };
        column(source, &name)
    }

    /// Makes the pictures of `source` the input of `examples`, and finds their partners.
    pub fn feed(
        self,
        source: &Source<'_>,
        inputs: &ModelInputs<'_>,
        examples: &mut Examples,
    ) -> Result<FedPairs> {
        let data = source.data();
        let Pairs { pictures, partners } = self.pairs(source, inputs.model)?;
        // Later jobs on the export look for the same columns. A folder's are whaam's invention.
        if !data.path().is_some_and(Path::is_dir) {
            for (key, files) in [(Key::Columns, &pictures), (Key::Labels, &partners)] {
                examples.add_metadata(key, to_json(&[files.table.name(files.column)]));
            }
        }
        let input = PictureInput::of(inputs)?;
        let preprocess = input.preprocess(data, inputs.model, examples)?;
        Ok(FedPairs { images: input.feed(examples, pictures, preprocess, data)?, partners })
    }

    pub fn pairs(self, source: &Source<'_>, model: &Model) -> Result<Pairs> {
        if let Some(root) = source.data().path().filter(|path| path.is_dir()) {
            ensure!(
                self.has_folders(root),
                Data,
                "expected the folders '{IMAGES_FOLDER}' and '{}' in it",
                self.folder
            );
            let table = Arc::new(images::list_pairs(root, self.folder, self.column)?);
            let pictures = Files { table, column: 0, folder: root.into() };
            return Ok(Pairs { partners: Files { column: 1, ..pictures.clone() }, pictures });
        }
        let partners = self.in_table(source, model)?;
        let pictures = pictures_beside(source, model, Some(partners.column))?;
        Ok(Pairs { pictures, partners })
    }
}

/// Whether some output may have two axes beside the batch's that are longer than 1.
fn may_give_pictures(model: &Model) -> bool {
    let is_wide = |shape: Vec<Dimension>| {
        shape.iter().skip(1).filter(|&len| *len != Dimension::Fixed(1)).count() >= 2
    };
    model.outputs().into_iter().any(|output| output.shape.is_none_or(is_wide))
}

/// The pictures that a model is to answer.
pub(super) fn pictures(source: &Source<'_>, model: &Model) -> Result<Files> {
    if let Some(root) = source.data().path()
        && root.join(IMAGES_FOLDER).is_dir()
        && source.annotations().is_none()
    {
        let table = images::list_images_folder(root)?.into();
        return Ok(Files { table, column: 0, folder: root.into() });
    }
    if source.lists_pictures()
        && let Some(table) = source.table()
    {
        return Ok(Files { table: Arc::clone(table), column: 0, folder: source.folder().into() });
    }
    pictures_beside(source, model, None)
}

/// The column that the user names, or that the model was trained on, or the usual one, or the only
/// one with pictures apart from their `partners`.
fn pictures_beside(source: &Source<'_>, model: &Model, partners: Option<usize>) -> Result<Files> {
    match source.data().columns.as_deref() {
        Some([name]) => return column(source, name),
        Some(names) => bail!(Options, "expected one column of pictures, found {names:?}"),
        None => {}
    }
    if let Some(name) = recorded_column(source, model, Key::Columns)? {
        return column(source, &name);
    }
    let mut candidates = picture_columns(source);
    candidates.retain(|files| Some(files.column) != partners);
    match candidates.pop() {
        Some(only) if candidates.is_empty() && !source.has(IMAGE_COLUMN) => Ok(only),
        _ => column(source, IMAGE_COLUMN),
    }
}

/// Each column of `source` that seems to hold or to name pictures.
pub(super) fn picture_columns(source: &Source<'_>) -> Vec<Files> {
    let Some(table) = source.table() else { return Vec::new() };
    let files = |column| Files { table: Arc::clone(table), column, folder: source.folder().into() };
    table.named_columns().into_iter().map(files).filter(Files::look_like_pictures).collect()
}

/// The one column that `model` records under `key`, if `source` has it.
fn recorded_column(source: &Source<'_>, model: &Model, key: Key) -> Result<Option<String>> {
    let names: Vec<String> = model.recorded(key)?.unwrap_or_default();
    Ok(match &names[..] {
        [name] if source.has(name) => Some(name.clone()),
        _ => None,
    })
}

fn column(source: &Source<'_>, name: &str) -> Result<Files> {
    let Some(table) = source.table() else {
        bail!(Data, "it holds arrays, but this task reads pictures: a table of them, or folders");
    };
    Ok(Files {
        table: Arc::clone(table),
        column: table.column(name)?,
        folder: source.folder().into(),
    })
}
