//! Lists a folder of clips, which may have one subfolder for each class, such as `yes/` and `no/`.

use std::path::Path;

use walkdir::WalkDir;
use whaam_ir::{Result, error};

use crate::table::TableBuilder;
use crate::{Table, unreadable};

/// What data sets call the column of clips.
pub const AUDIO_COLUMN: &str = "audio";
/// Those that cannot be decoded are listed too, so that they get an error about their format.
const EXTENSIONS: [&str; 11] =
    ["wav", "wave", "flac", "mp3", "ogg", "opus", "m4a", "aac", "wma", "aiff", "webm"];

/// Whether `path` has the extension of a sound file.
pub fn is_named_like_a_clip(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// A table of each clip's path from `root`, unless there are none. If any are in subfolders, the
/// column `label` names those.
pub fn list(root: &Path) -> Result<Option<Table>> {
    let mut paths = Vec::new();
    let walk = WalkDir::new(root).follow_links(true).min_depth(1).sort_by_file_name();
    // This leaves out the hidden twin that macOS adds to each file.
    let is_visible = |name: &[u8]| !name.starts_with(b".") && name != b"__MACOSX";
    for entry in
        walk.into_iter().filter_entry(|entry| is_visible(entry.file_name().as_encoded_bytes()))
    {
        let entry = entry.map_err(|why| unreadable(why.into()))?;
        let path = entry.path().strip_prefix(root).unwrap_or(entry.path());
        if !entry.file_type().is_dir() && is_named_like_a_clip(path) {
            let text =
                path.to_str().ok_or_else(|| error!(Data, "the name {path:?} is not Unicode"));
            paths.push(text?.to_string());
        }
    }
    if paths.is_empty() {
        return Ok(None);
    }

    let has_classes = paths.iter().any(|path| path.contains(std::path::is_separator));
    let width = if has_classes { 2 } else { 1 };
    let mut table = TableBuilder::new("clip");
    for path in &paths {
        let (label, _) = path.split_once(std::path::is_separator).unwrap_or_default();
        table.push(&format_args!("'{path}'"), &[path, label][..width])?;
    }
    let header = [AUDIO_COLUMN, "label"].map(String::from);
    table.finish_with_header(header[..width].into()).map(Some)
}
