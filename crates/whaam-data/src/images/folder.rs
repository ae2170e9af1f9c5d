//! Lists a folder of pictures that has one subfolder for each class, such as `cats/` and `dogs/`.

use std::path::Path;

use image::ImageFormat;
use walkdir::{DirEntry, WalkDir};
use whaam_ir::{Result, bail, ensure};

use crate::table::TableBuilder;
use crate::{Table, unreadable};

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

        let Some(file) = path.to_str() else { bail!(Data, "the name {path:?} is not Unicode") };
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

/// Leaves out hidden files, and the folder that macOS adds to zip archives.
fn is_visible(entry: &DirEntry) -> bool {
    let is_root = entry.depth() == 0;
    let name = entry.file_name().to_string_lossy();
    is_root || !(name.starts_with('.') || name == "__MACOSX")
}

fn is_named_like_an_image(path: &Path) -> bool {
    // Some of these cannot be decoded, such as phones' HEIC photos. They must fail later, and not be
    // left out.
    const OTHER_EXTENSIONS: [&str; 6] = ["heic", "heif", "jp2", "jpe", "jxl", "mpo"];
    let extension = path.extension().unwrap_or_default();
    OTHER_EXTENSIONS.iter().any(|other| extension.eq_ignore_ascii_case(other))
        || ImageFormat::from_path(path).is_ok()
}
