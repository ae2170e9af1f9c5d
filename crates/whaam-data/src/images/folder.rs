//! Lists a folder of pictures that has one subfolder for each class, such as `cats/` and `dogs/`.

use std::path::Path;

use image::ImageFormat;
use walkdir::{DirEntry, WalkDir};
use whaam_ir::{Result, bail, ensure};

use crate::table::TableBuilder;
use crate::{Table, unreadable};

/// A table with the columns `file`, each picture's path from `root`, and `label`, the subfolder of
/// `root` that it is in.
pub fn list(root: &Path) -> Result<Table> {
    let mut table = TableBuilder::new("image");
    let mut image_count = 0;
    let mut other_count = 0;
    // Sorted, so that a seed gives the same batches on every file system.
    let walk = WalkDir::new(root).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(is_visible) {
        let entry = entry.map_err(|why| unreadable(why.into()))?;
        if entry.file_type().is_dir() {
            continue;
        }
        let path = entry.path().strip_prefix(root).unwrap_or(entry.path());
        if !is_named_like_an_image(path) {
            other_count += 1;
            continue;
        }

        let Some(file) = path.to_str() else { bail!(Data, "the name {path:?} is not Unicode") };
        let (label, _) = file.split_once(std::path::is_separator).unwrap_or_default();
        table.push(&format_args!("'{file}'"), &[file, label])?;
        image_count += 1;
    }

    ensure!(
        image_count > 0,
        Data,
        "the folder has no images; expected a folder of them for each class"
    );
    if other_count > 0 {
        table.notes.push(format!("{other_count} files that are no images were left out"));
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
    // Phones' HEIC photos cannot be decoded. They must fail later, and not be left out silently.
    let is_heic = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("heic"));
    is_heic || ImageFormat::from_path(path).is_ok()
}
