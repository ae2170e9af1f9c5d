//! Lists a folder of pictures as a table. It has a subfolder for each class, such as `cats/` and
//! `dogs/`, or one for the pictures and one for their partners, such as `images/` and `masks/`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use image::ImageFormat;
use walkdir::{DirEntry, WalkDir};
use whaam_ir::{Result, bail, ensure};

use crate::table::TableBuilder;
use crate::{Table, composed, unreadable};

/// The column that holds the pictures, in a table that also has their masks or targets.
pub const IMAGE_COLUMN: &str = "image";
/// The folder that holds the pictures, beside one with their masks, targets or boxes.
pub const IMAGES_FOLDER: &str = "images";

/// What the folders of a whole data set are called, each of which has folders of classes.
const SPLITS: [&str; 8] =
    ["train", "training", "val", "valid", "validation", "dev", "test", "testing"];
/// The files that say how pictures are preprocessed. They may lie beside the classes' folders.
const SETTINGS_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "config.json"];

/// A table with the columns `file`, each picture's path from `root`, and `label`, the subfolder of
/// `root` that it is in.
pub fn list(root: &Path) -> Result<Table> {
    let mut table = TableBuilder::new("image");
    let mut image_count = 0;
    let mut other_count = 0;
    let mut first_other = None;
    let mut holds_splits = true;
    // Sorted, so that a seed gives the same batches on every file system.
    let walk = WalkDir::new(root).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(is_visible) {
        let entry = entry.map_err(|why| unreadable(why.into()))?;
        if entry.file_type().is_dir() {
            continue;
        }
        let path = entry.path().strip_prefix(root).unwrap_or(entry.path());
        if !is_named_like_an_image(path) {
            if !SETTINGS_FILES.iter().any(|name| path == Path::new(name)) {
                other_count += 1;
                first_other.get_or_insert_with(|| path.display().to_string());
            }
            continue;
        }

        let file = as_text(path)?;
        // A picture in `root` itself has no label, which is an error only where one is needed.
        let (label, _) = file.split_once(std::path::is_separator).unwrap_or_default();
        holds_splits &= SPLITS.iter().any(|split| label.eq_ignore_ascii_case(split));
        table.push(&format_args!("'{file}'"), &[file, label])?;
        image_count += 1;
    }

    if image_count == 0
        && let Some(first) = &first_other
    {
        bail!(
            Data,
            "the folder has no images, only files such as '{first}'; expected a folder of images \
             for each class, or one table's file"
        );
    }
    ensure!(
        image_count > 0,
        Data,
        "the folder has no images; expected a folder of them for each class"
    );
    if let Some(first) = first_other {
        table.notes.push(match other_count {
            1 => format!("'{first}' is not an image, and was left out"),
            _ => {
                format!("{other_count} files are not images, and were left out, such as '{first}'")
            }
        });
    }
    if holds_splits {
        let note =
            "its folders are named like splits, but each counts as a class; give one of them";
        table.notes.push(note.into());
    }
    table.finish_with_header(vec!["file".into(), "label".into()])
}

/// The paths from `root` of all pictures below it, in order.
pub(super) fn pictures_in(root: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    let walk = WalkDir::new(root).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(is_visible) {
        let entry = entry.map_err(|why| unreadable(why.into()).within(root.display()))?;
        if !entry.file_type().is_dir() && is_named_like_an_image(entry.path()) {
            paths.push(entry.path().strip_prefix(root).unwrap_or(entry.path()).into());
        }
    }
    Ok(paths)
}

/// A table with the one column `image`, which holds these `paths`.
pub fn table_of(paths: &[PathBuf]) -> Result<Table> {
    let mut table = TableBuilder::new("image");
    for path in paths {
        let file = as_text(path)?;
        table.push(&format_args!("'{file}'"), &[file])?;
    }
    table.finish_with_header(vec![IMAGE_COLUMN.into()])
}

/// A table with the columns `image` and `partner`, of the pictures in the folder `images` of `root`
/// and those of the same names in the folder `partners`. Their extensions may differ.
pub fn list_pairs(root: &Path, partners: &str, partner: &str) -> Result<Table> {
    let mut unpaired = by_stem(root, partners)?;
    let pictures = by_stem(root, IMAGES_FOLDER)?;
    ensure!(!pictures.is_empty(), Data, "the folder '{IMAGES_FOLDER}' has no images");

    let mut table = TableBuilder::new("image");
    let mut lonely = Vec::new();
    for (stem, path) in &pictures {
        let file = as_text(path)?;
        match unpaired.remove(stem) {
            Some(other) => table.push(&format_args!("'{file}'"), &[file, as_text(&other)?])?,
            None => lonely.push(path.clone()),
        }
    }
    ensure!(
        lonely.is_empty(),
        Data,
        "the folder '{partners}' has no {partner} of the same name for {}",
        some_of(&lonely)
    );
    ensure!(
        unpaired.is_empty(),
        Data,
        "the folder '{IMAGES_FOLDER}' has no image of the same name for {}",
        some_of(&Vec::from_iter(unpaired.into_values()))
    );
    table.finish_with_header(vec![IMAGE_COLUMN.into(), partner.into()])
}

/// A table with the one column `image`, of the pictures in the folder `images` of `root`.
pub fn list_images_folder(root: &Path) -> Result<Table> {
    let paths = pictures_in(&root.join(IMAGES_FOLDER))?;
    ensure!(!paths.is_empty(), Data, "the folder '{IMAGES_FOLDER}' has no images");
    table_of(&Vec::from_iter(paths.iter().map(|path| Path::new(IMAGES_FOLDER).join(path))))
}

/// The paths from `root` of the pictures in its `folder`, by their names there without an extension.
fn by_stem(root: &Path, folder: &str) -> Result<BTreeMap<String, PathBuf>> {
    let mut paths = BTreeMap::new();
    for name in pictures_in(&root.join(folder))? {
        let path = Path::new(folder).join(&name);
        let stem = composed(&name.with_extension("").to_string_lossy());
        if let Some(twin) = paths.insert(stem, path.clone()) {
            bail!(
                Data,
                "'{}' and '{}' differ only in their extensions, so they cannot be paired by name",
                twin.display(),
                path.display()
            );
        }
    }
    Ok(paths)
}

/// The first few of `paths`, and how many more there are.
pub(super) fn some_of(paths: &[PathBuf]) -> String {
    const SHOWN: usize = 3;
    let shown: Vec<_> =
        paths.iter().take(SHOWN).map(|path| format!("'{}'", path.display())).collect();
    match paths.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

fn as_text(path: &Path) -> Result<&str> {
    let Some(text) = path.to_str() else { bail!(Data, "the name {path:?} is not Unicode") };
    Ok(text)
}

/// Leaves out hidden files, and the folder that macOS adds to zip archives.
fn is_visible(entry: &DirEntry) -> bool {
    let is_root = entry.depth() == 0;
    let name = entry.file_name().to_string_lossy();
    is_root || !(name.starts_with('.') || name == "__MACOSX")
}

/// Whether `path` has the extension of a picture's file.
pub fn is_named_like_an_image(path: &Path) -> bool {
    // Some of these cannot be decoded, such as phones' HEIC photos. They must fail later, and not be
    // left out.
    const OTHER_EXTENSIONS: [&str; 6] = ["heic", "heif", "jp2", "jpe", "jxl", "mpo"];
    let extension = path.extension().unwrap_or_default();
    OTHER_EXTENSIONS.iter().any(|other| extension.eq_ignore_ascii_case(other))
        || ImageFormat::from_path(path).is_ok()
}
