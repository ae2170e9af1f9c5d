//! Reads a data set in YOLO's layout.
//!
//! `data.yaml` names the classes, and the folders or lists of pictures. The boxes of `images/a.jpg` are
//! in `labels/a.txt`, a line each: the class's number, and the centre, the width and the height as
//! shares of the picture's sides.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use whaam_ir::{Result, bail, ensure, error};
use yaml_rust2::parser::Parser;
use yaml_rust2::{Event, Yaml, YamlLoader};

use super::{Annotations, LabelledPicture, Object, Split, flat_boxes_warning};
use crate::destination::folder_of;
use crate::images::IMAGES_FOLDER;
use crate::images::folder::{pictures_in, some_of};
use crate::unreadable;

const LABELS_FOLDER: &str = "labels";
/// Each alias may double what the file stands for.
const MOST_ALIASES: usize = 8;
const MOST_CLASSES: i64 = 1 << 16;

pub(super) fn is_yaml(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml")
}

pub(super) fn has_validation(path: &Path) -> bool {
    parse(path).is_ok_and(|settings| !entries(&settings, Split::Validation).is_empty())
}

pub(super) fn read(path: &Path, split: Split) -> Result<Annotations> {
    let settings = parse(path)?;
    // They would be read as the corners of an outline.
    ensure!(
        settings["kpt_shape"].is_badvalue(),
        Data,
        "its labels have keypoints; keep only the first five numbers of each line, and remove 'kpt_shape'"
    );
    let names = class_names(&settings)?;
    let key = if split == Split::Training { "train" } else { "val" };
    let entries = entries(&settings, split);
    ensure!(!entries.is_empty(), Data, "it has no key '{key}' that says where the pictures are");

    let folder = folder_of(path);
    let mut paths = Vec::new();
    let mut orphans = Vec::new();
    let mut places = Vec::new();
    for entry in &entries {
        let place = locate(folder, scalar(&settings["path"]).as_deref(), entry)?;
        if place.is_dir() {
            let found: Vec<_> = pictures_in(&place)?.iter().map(|name| place.join(name)).collect();
            orphans.extend(labels_without_pictures(&place, &found));
            paths.extend(found);
        } else {
            paths.extend(listed_in(&place)?);
        }
        places.push(place);
    }

    let mut pictures = Vec::new();
    let mut unlabelled = Vec::new();
    let mut flat_boxes = Vec::new();
    for path in &paths {
        let labels = labels_path(path);
        if labels.exists() {
            let objects = read_objects(&labels, names.len(), &mut flat_boxes)?;
            pictures.push(LabelledPicture { objects, stated_size: None });
        } else {
            unlabelled.push(path.clone());
            pictures.push(LabelledPicture::default());
        }
    }
    if let Some(first) = unlabelled.first()
        && unlabelled.len() == paths.len()
    {
        bail!(Data, "no picture has a file of labels; expected '{}'", labels_path(first).display());
    }

    let mut annotations = Annotations::new(&paths, pictures, names)?;
    annotations.notes.push(format!("Reading the pictures of '{key}', from {}", some_of(&places)));
    if !unlabelled.is_empty() {
        let some = some_of(&unlabelled);
        let warning =
            format!("there is no file of labels for {some}, so no objects are expected there");
        annotations.warnings.push(warning);
    }
    if !orphans.is_empty() {
        annotations.warnings.push(format!("there is no picture for {}", some_of(&orphans)));
    }
    annotations.warnings.extend(flat_boxes_warning(&flat_boxes));
    Ok(annotations)
}

/// The text of a file, which is UTF-8 unless a byte-order mark says otherwise.
fn read_text(path: &Path) -> Result<String> {
    let file = std::fs::File::open(path).map_err(unreadable)?;
    let mut text = String::new();
    let mut decoder = DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    decoder.read_to_string(&mut text).map_err(unreadable)?;
    Ok(text)
}

fn parse(path: &Path) -> Result<Yaml> {
    let text = read_text(path)?;
    let malformed = |why| error!(Data, "it is not YAML: {why}");
    let mut parser = Parser::new_from_str(&text);
    let mut aliases = 0;
    loop {
        match parser.next_token().map_err(malformed)?.0 {
            Event::StreamEnd => break,
            Event::Alias(_) => aliases += 1,
            _ => {}
        }
    }
    ensure!(aliases <= MOST_ALIASES, Data, "it has {aliases} aliases; the limit is {MOST_ALIASES}");
    let documents = YamlLoader::load_from_str(&text).map_err(malformed)?;
    let settings = documents.into_iter().next().filter(Yaml::is_hash);
    settings.ok_or_else(|| error!(Data, "expected YOLO's keys 'train', 'val' and 'names'"))
}

/// A value as it was written, if it is a single one.
fn scalar(value: &Yaml) -> Option<String> {
    match value {
        Yaml::String(text) | Yaml::Real(text) => Some(text.clone()),
        Yaml::Integer(number) => Some(number.to_string()),
        Yaml::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    }
}

/// The folders and the lists of pictures that make up `split`.
fn entries(settings: &Yaml, split: Split) -> Vec<String> {
    let value = match split {
        Split::Training => &settings["train"],
        Split::Validation if settings["val"].is_badvalue() => &settings["validation"],
        Split::Validation => &settings["val"],
    };
    match value {
        Yaml::Array(values) => values.iter().filter_map(scalar).collect(),
        single => scalar(single).into_iter().filter(|entry| !entry.is_empty()).collect(),
    }
}

fn class_names(settings: &Yaml) -> Result<Vec<String>> {
    let count = settings["nc"].as_i64();
    let values: Vec<&Yaml> = match &settings["names"] {
        Yaml::Array(values) => values.iter().collect(),
        Yaml::Hash(by_number) => {
            let mut values = Vec::new();
            for number in 0..by_number.len() {
                let keys = [Yaml::Integer(number as i64), Yaml::String(number.to_string())];
                let Some(value) = keys.iter().find_map(|key| by_number.get(key)) else {
                    bail!(
                        Data,
                        "its 'names' have no class {number}; their numbers must start at 0, without gaps"
                    );
                };
                values.push(value);
            }
            values
        }
        _ => match count {
            Some(count @ 1..=MOST_CLASSES) => {
                return Ok((0..count).map(|number| format!("class_{number}")).collect());
            }
            _ => bail!(Data, "it has no list of 'names' for the classes"),
        },
    };
    if let Some(count) = count {
        let found = values.len();
        ensure!(count == found as i64, Data, "its 'nc' is {count}, but it has {found} 'names'");
    }
    let named = values.into_iter().enumerate().map(|(number, value)| {
        scalar(value).ok_or_else(|| error!(Data, "class {number} of its 'names' has no name"))
    });
    named.collect()
}

/// Where `entry` is. It starts from `root`, the key `path`, which Ultralytics takes from the current
/// folder or from its own folder of data sets. That is usually the one that holds the file's `folder`.
fn locate(folder: &Path, root: Option<&str>, entry: &str) -> Result<PathBuf> {
    let with_slashes = |path: &str| PathBuf::from(path.replace('\\', "/"));
    let roots = match root.map(with_slashes) {
        Some(root) => vec![folder.join(&root), root.clone(), folder.join("..").join(&root)],
        None => vec![folder.to_path_buf()],
    };
    let entry = with_slashes(entry);
    let mut candidates: Vec<_> = roots.iter().map(|root| root.join(&entry)).collect();
    // Roboflow writes `../train/images` for a folder beside the file.
    if let Ok(inside) = entry.strip_prefix("..") {
        candidates.extend(roots.iter().map(|root| root.join(inside)));
    }
    match candidates.iter().find(|candidate| candidate.exists()) {
        // Collecting the components drops each `.` among them.
        Some(found) => Ok(found.components().collect()),
        None => bail!(Data, "cannot find its pictures: there is no '{}'", candidates[0].display()),
    }
}

/// The pictures in a text file that has a path on each line.
fn listed_in(list: &Path) -> Result<Vec<PathBuf>> {
    let text = read_text(list).map_err(|error| error.within(list.display()))?;
    let mut paths = Vec::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let beside_list: PathBuf = folder_of(list).join(line).components().collect();
        let is_beside_list = line.starts_with("./") || beside_list.exists();
        paths.push(if is_beside_list { beside_list } else { line.into() });
    }
    Ok(paths)
}

/// `folder` with its last part `images` replaced by `labels`, if it has one.
fn labels_folder(folder: &Path) -> PathBuf {
    let mut parts: Vec<&OsStr> = folder.iter().collect();
    if let Some(part) = parts.iter_mut().rfind(|part| **part == IMAGES_FOLDER) {
        *part = LABELS_FOLDER.as_ref();
    }
    parts.into_iter().collect()
}

fn labels_path(picture: &Path) -> PathBuf {
    let name = picture.file_name().unwrap_or_default();
    labels_folder(folder_of(picture)).join(name).with_extension("txt")
}

/// The files of labels that belong to the `folder` of these `pictures`, and to none of them.
fn labels_without_pictures(folder: &Path, pictures: &[PathBuf]) -> Vec<PathBuf> {
    let expected: HashSet<_> = pictures.iter().map(|picture| labels_path(picture)).collect();
    let mut orphans = Vec::new();
    for entry in std::fs::read_dir(labels_folder(folder)).into_iter().flatten().flatten() {
        let path = entry.path();
        let name = entry.file_name().to_string_lossy().into_owned();
        // LabelImg keeps the classes' names among the labels.
        let holds_labels =
            name.ends_with(".txt") && !name.starts_with('.') && name != "classes.txt";
        if holds_labels && !expected.contains(&path) {
            orphans.push(path);
        }
    }
    orphans.sort();
    orphans
}

/// The boxes in the file at `path`. The places of those without an area are added to `flat_boxes`.
fn read_objects(
    path: &Path,
    class_count: usize,
    flat_boxes: &mut Vec<String>,
) -> Result<Vec<Object>> {
    let text = read_text(path).map_err(|error| error.within(path.display()))?;
    let mut objects = Vec::new();
    for (position, line) in text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
        let place = || format!("'{}', line {}", path.display(), position + 1);
        match parse_object(line, class_count).map_err(|error| error.within(place()))? {
            // A line that is there twice would count as an object that can never be found.
            Some(object)
                if objects.iter().take(super::MOST_BOXES).any(|known| *known == object) => {}
            Some(object) => objects.push(object),
            None => flat_boxes.push(place()),
        }
    }
    objects.shrink_to_fit();
    Ok(objects)
}

fn parse_object(line: &str, class_count: usize) -> Result<Option<Object>> {
    let mut numbers = Vec::new();
    for word in line.split_whitespace() {
        let number = word.parse().ok().filter(|number: &f64| number.is_finite());
        numbers.push(number.ok_or_else(|| error!(Data, "'{word}' is not a number"))?);
    }
    let corners = match numbers[..] {
        [_, x, y, width, height] => {
            [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0]
        }
        // An outline of three points or more counts as the box around it.
        [_, ref points @ ..] if points.len() >= 6 && points.len().is_multiple_of(2) => {
            let mut corners = [f64::MAX, f64::MAX, f64::MIN, f64::MIN];
            for &[x, y] in points.as_chunks::<2>().0 {
                let [left, top, right, bottom] = corners;
                corners = [left.min(x), top.min(y), right.max(x), bottom.max(y)];
            }
            corners
        }
        _ => bail!(
            Data,
            "expected a class, x, y, a width and a height, found {} numbers",
            numbers.len()
        ),
    };
    let class = numbers[0];
    ensure!(
        class.fract() == 0.0 && (0.0..class_count as f64).contains(&class),
        Data,
        "there is no class {class}; the names are for 0 to {}",
        class_count.saturating_sub(1)
    );
    Object::new(class as usize, corners).map_err(|why| {
        error!(Data, "the box {why}; its centre and its sides must be shares from 0 to 1")
    })
}
