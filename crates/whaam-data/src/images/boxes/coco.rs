//! Reads COCO's JSON, which lists the pictures, the classes, and the boxes in pixels.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde_json::Value;
use whaam_ir::{Result, bail, ensure, error};

use super::{Annotations, LabelledPicture, Object, flat_boxes_warning};
use crate::destination::folder_of;
use crate::images::{IMAGES_FOLDER, decode, size_of_image};
use crate::{python_json, unreadable};

/// The keys that tell such a file from a table.
#[derive(Deserialize)]
struct Outline {
    #[serde(rename = "images")]
    _images: Vec<AnyObject>,
    #[serde(rename = "annotations")]
    _annotations: Vec<AnyObject>,
}

#[derive(Deserialize)]
struct AnyObject {}

#[derive(Deserialize)]
struct Contents {
    images: Vec<Image>,
    annotations: Vec<Annotation>,
    categories: Vec<Category>,
}

#[derive(Deserialize)]
struct Image {
    id: Id,
    file_name: String,
    width: Option<f64>,
    height: Option<f64>,
}

#[derive(Deserialize)]
struct Annotation {
    id: Option<Id>,
    image_id: Id,
    category_id: Id,
    /// The left, the top, the width and the height.
    bbox: [Coordinate; 4],
    /// 0 or 1, as a number or a text, or a truth value.
    #[serde(default)]
    iscrowd: Value,
}

#[derive(Deserialize)]
struct Category {
    id: Id,
    name: String,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[serde(try_from = "Value")]
enum Id {
    Number(i128),
    Text(String),
}

impl TryFrom<Value> for Id {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let whole_number = match &value {
            Value::String(text) => return Ok(Self::Text(text.clone())),
            Value::Number(number) => number.as_i128().or_else(|| as_whole(number.as_f64()?)),
            Value::Null => return Err("an id is null or NaN".into()),
            _ => None,
        };
        let refusal = || format!("expected a whole number or a text as an id, but found {value}");
        whole_number.map(Self::Number).ok_or_else(refusal)
    }
}

/// The integer that a float stands for. pandas writes 1 as 1.0 if its column has ever had a gap.
fn as_whole(number: f64) -> Option<i128> {
    let is_exact = number.abs() < 2_f64.powi(f64::MANTISSA_DIGITS as i32);
    (is_exact && number.fract() == 0.0).then_some(number as i128)
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => write!(f, "'{text}'"),
        }
    }
}

/// One number of a box. It need not be finite here, so that the error can name the annotation.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
struct Coordinate(f64);

impl TryFrom<Value> for Coordinate {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        // NaN arrives as null, and an infinity as a text.
        let number = match &value {
            Value::Null => Some(f64::NAN),
            Value::String(text) => text.parse().ok(),
            other => other.as_f64(),
        };
        number.map(Self).ok_or_else(|| format!("expected a number in a box, but found {value}"))
    }
}

fn open(path: &Path) -> Result<impl Read> {
    let file = File::open(path).map_err(unreadable)?;
    Ok(python_json::standard(DecodeReaderBytesBuilder::new().strip_bom(true).build(file)))
}

pub(super) fn is_coco(path: &Path) -> bool {
    // A pipe could not be read a second time, as a table.
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    is_json
        && path.is_file()
        && open(path).is_ok_and(|file| serde_json::from_reader::<_, Outline>(file).is_ok())
}

pub(super) fn read(path: &Path) -> Result<Annotations> {
    let Contents { images, annotations, mut categories } = serde_json::from_reader(open(path)?)
        .map_err(|why| error!(Data, "it is not as COCO's JSON should be: {why}"))?;
    categories.sort_by(|first, second| first.id.cmp(&second.id));
    let classes = positions(categories.iter().map(|category| &category.id), "categories")?;
    let rows = positions(images.iter().map(|image| &image.id), "images")?;

    // Tools on Windows write backslashes.
    let paths: Vec<PathBuf> =
        images.iter().map(|image| image.file_name.replace('\\', "/").into()).collect();
    let Some(first) = paths.first() else { bail!(Data, "it lists no pictures") };
    let folder = pictures_folder(path, first)?;
    let paths: Vec<_> = paths.iter().map(|name| folder.join(name)).collect();
    let mut pictures = Vec::new();
    for (image, path) in images.iter().zip(&paths) {
        let size = image.size(path)?;
        pictures.push(LabelledPicture { objects: Vec::new(), stated_size: Some(size) });
    }

    let mut flat_boxes = Vec::new();
    for (position, annotation) in annotations.iter().enumerate() {
        let Annotation { id, image_id, category_id, bbox, iscrowd } = annotation;
        let called = || match id {
            Some(id) => format!("the annotation with the id {id}"),
            None => format!("annotation {}", position + 1),
        };
        let Some(&row) = rows.get(image_id) else {
            bail!(Data, "{} is for the image {image_id}, which is not listed", called());
        };
        let Some(&class) = classes.get(category_id) else {
            bail!(Data, "{} has the category {category_id}, which is not listed", called());
        };

        let picture = &mut pictures[row];
        let [height, width] = picture.stated_size.unwrap_or_default().map(|side| side as f64);
        let bbox = bbox.map(|coordinate| coordinate.0);
        let [left, top, box_width, box_height] = bbox;
        let corners =
            [left / width, top / height, (left + box_width) / width, (top + box_height) / height];
        match Object::new(class, corners) {
            Ok(Some(object)) => {
                let is_crowd = *iscrowd == 1.0 || *iscrowd == "1" || *iscrowd == true;
                picture.objects.push(Object { is_crowd, ..object });
            }
            Ok(None) => flat_boxes.push(called()),
            Err(why) => bail!(
                Data,
                "the box {bbox:?} of {} {why}; '{}' is {width} x {height} pixels",
                called(),
                paths[row].display()
            ),
        }
    }

    let names = categories.iter().map(|category| category.name.clone()).collect();
    let mut annotations = Annotations::new(&paths, pictures, names)?;
    annotations.notes.push(format!("Reading the pictures from '{}'", folder.display()));
    annotations.warnings.extend(flat_boxes_warning(&flat_boxes));
    Ok(annotations)
}

impl Image {
    /// The size that it states, or else that of its file, which is at `path`.
    fn size(&self, path: &Path) -> Result<[usize; 2]> {
        if let Some(height) = self.height
            && let Some(width) = self.width
        {
            return Ok([height as usize, width as usize]);
        }
        let image = std::fs::read(path).map_err(unreadable).and_then(|file| decode::decode(&file));
        Ok(size_of_image(&image.map_err(|error| error.within(path.display()))?))
    }
}

/// The position of each of the `ids` in the list called `list`.
fn positions<'a>(ids: impl Iterator<Item = &'a Id>, list: &str) -> Result<HashMap<&'a Id, usize>> {
    let mut positions = HashMap::new();
    for (position, id) in ids.enumerate() {
        ensure!(
            positions.insert(id, position).is_none(),
            Data,
            "two of its {list} have the id {id}"
        );
    }
    Ok(positions)
}

/// The folder that holds the `first` picture of the file at `path`, among the usual ones. COCO itself
/// has `annotations/instances_val2017.json` for the folder `val2017`.
fn pictures_folder(path: &Path, first: &Path) -> Result<PathBuf> {
    let beside = folder_of(path);
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let split = stem.rsplit('_').next().unwrap_or_default();

    // Folders for the split come first, since two splits may number their pictures alike.
    let inner = [
        Path::new(IMAGES_FOLDER).join(split),
        PathBuf::from(split),
        PathBuf::from(IMAGES_FOLDER),
        PathBuf::new(),
    ];
    let mut candidates = Vec::new();
    for root in [beside.to_path_buf(), beside.join("..")] {
        candidates
            .extend(inner.iter().map(|folder| root.join(folder).components().collect::<PathBuf>()));
    }
    let found = candidates.into_iter().find(|folder| folder.join(first).is_file());
    found.ok_or_else(|| {
        error!(
            Data,
            "cannot find its first picture, '{}', beside it or one folder up, nor there in \
             '{IMAGES_FOLDER}', '{split}' or '{IMAGES_FOLDER}/{split}'",
            first.display()
        )
    })
}
