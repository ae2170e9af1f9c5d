//! Data sets for detection, in which each picture has boxes around the objects that it shows.

mod coco;
mod yolo;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use whaam_ir::{DType, Result, Tensor, bail, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Files, Images, Placement, size_in_words, table_of};
use crate::{BatchOptions, Column};

/// The numbers for each box in a batch: its left, top, right and bottom on the canvas, its class, and
/// 1 if it is a crowd. The rows that pad a picture's boxes have the class -1.
pub const BOX_WIDTH: usize = 6;

/// The share of a side by which a box may stick out of its picture. Tools round, and people slip.
const TOLERANCE: f64 = 0.02;
/// A box of which a crop leaves a smaller share is dropped.
const LEAST_VISIBLE_SHARE: f64 = 0.2;
/// The loss takes memory for each pair of a box and an anchor.
const MOST_BOXES: usize = 4096;

/// Which pictures of a file that lists several sets are meant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Split {
    /// Those to train on.
    Training,
    /// Those to judge on.
    Validation,
}

/// Pictures with their boxes, which are all in memory.
pub struct Annotations {
    /// The pictures.
    pub files: Files,
    /// The name of each class.
    pub names: Vec<String>,
    /// What was decided in reading them.
    pub notes: Vec<String>,
    /// What may be wrong with them.
    pub warnings: Vec<String>,
    pictures: Vec<LabelledPicture>,
}

#[derive(Default)]
struct LabelledPicture {
    objects: Vec<Object>,
    /// The height and the width that the boxes were measured in, if the file says.
    stated_size: Option<[usize; 2]>,
}

#[derive(Clone, Copy, PartialEq)]
struct Object {
    class: u32,
    /// Its left, top, right and bottom, as shares of the picture's sides.
    corners: [f32; 4],
    /// Whether it is many objects, which are neither learnt nor counted as mistakes.
    is_crowd: bool,
}

impl Object {
    /// The box with these `corners`, unless it has no area. The error says what is wrong with it.
    fn new(class: usize, corners: [f64; 4]) -> Result<Option<Self>, &'static str> {
        let [left, top, right, bottom] = corners;
        if corners.iter().any(|corner| !corner.is_finite()) {
            return Err("has a number that is NaN or infinite");
        }
        if right < left || bottom < top {
            return Err("has a negative width or height");
        }
        if corners.iter().any(|corner| !(-TOLERANCE..=1.0 + TOLERANCE).contains(corner)) {
            return Err("reaches outside its picture");
        }
        let corners = corners.map(|corner| corner.clamp(0.0, 1.0) as f32);
        let has_area = corners[0] < corners[2] && corners[1] < corners[3];
        Ok(has_area.then_some(Self { class: class as u32, corners, is_crowd: false }))
    }

    /// Its corners on the canvas, if enough of it is there.
    fn placed(self, placement: &Placement) -> Option<[f32; 4]> {
        let mut corners = [0.0; 4];
        let mut visible_share = 1.0;
        // Corners have x first, and placements the rows.
        for (side, axis) in [(0, 1), (1, 0)] {
            let len = placement.original()[axis] as f64;
            let [first, second] = [side, side + 2]
                .map(|side| placement.to_canvas(axis, f64::from(self.corners[side]) * len));
            let [start, end] = placement.covered(axis);
            let low = first.min(second).clamp(start, end);
            let high = first.max(second).clamp(start, end);
            visible_share *= (high - low) / (second - first).abs();
            corners[side] = low as f32;
            corners[side + 2] = high as f32;
        }
        (visible_share >= LEAST_VISIBLE_SHARE).then_some(corners)
    }
}

impl Annotations {
    /// Reads YOLO's `data.yaml` or COCO's JSON, if the file at `path` is one of them.
    pub fn open(path: &Path, split: Split) -> Result<Option<Self>> {
        if yolo::is_yaml(path) {
            yolo::read(path, split).map(Some)
        } else if coco::is_coco(path) {
            coco::read(path).map(Some)
        } else {
            Ok(None)
        }
    }

    /// Whether the file at `path` lists pictures to validate on, beside those to train on.
    pub fn has_validation(path: &Path) -> bool {
        yolo::is_yaml(path) && yolo::has_validation(path)
    }

    /// `pictures` has the boxes for each of `paths`.
    fn new(paths: &[PathBuf], pictures: Vec<LabelledPicture>, names: Vec<String>) -> Result<Self> {
        ensure!(!paths.is_empty(), Data, "it lists no pictures");
        ensure!(!names.is_empty(), Data, "it names no classes");
        for (path, picture) in paths.iter().zip(&pictures) {
            let count = picture.objects.len();
            let path = path.display();
            ensure!(
                count <= MOST_BOXES,
                Data,
                "'{path}' has {count} boxes; the limit is {MOST_BOXES}"
            );
        }
        let files = Files { table: table_of(paths)?.into(), column: 0, folder: PathBuf::new() };
        Ok(Self { files, names, notes: Vec::new(), warnings: Vec::new(), pictures })
    }

    /// For each class, whether some box has it.
    pub fn used_classes(&self) -> Vec<bool> {
        let mut is_used = vec![false; self.names.len()];
        for object in self.pictures.iter().flat_map(|picture| &picture.objects) {
            is_used[object.class as usize] = true;
        }
        is_used
    }
}

/// The warning about the boxes without an area, which are at these `places`.
fn flat_boxes_warning(places: &[String]) -> Option<String> {
    let first = places.first()?;
    Some(format!("{} of the boxes, such as {first}, have no area and are left out", places.len()))
}

/// A column with the boxes of each picture, as `[boxes, BOX_WIDTH]`.
pub struct Boxes {
    annotations: Arc<Annotations>,
    images: Arc<Images>,
    /// The model's number for each of the data's classes.
    classes: Vec<usize>,
}

impl Boxes {
    /// Checks that the `images` of `annotations` have the sizes that those state.
    pub fn new(
        annotations: Arc<Annotations>,
        images: Arc<Images>,
        classes: Vec<usize>,
    ) -> Result<Self> {
        for (row, picture) in annotations.pictures.iter().enumerate() {
            let found = images.original(row);
            if let Some(stated) = picture.stated_size
                && stated != found
            {
                bail!(
                    Data,
                    "the boxes of {} are for {} pixels, but it is {} when it is upright",
                    images.files.describe(row)?,
                    size_in_words(stated),
                    size_in_words(found)
                );
            }
        }
        Ok(Self { annotations, images, classes })
    }

    /// Each number of boxes needs a plan of its own, so batches are padded to one of a few.
    fn padded_count(&self, rows: impl Iterator<Item = usize>) -> usize {
        let counts = rows.map(|row| self.annotations.pictures[row].objects.len());
        counts.max().unwrap_or(0).next_power_of_two().max(4)
    }
}

impl Column for Boxes {
    fn dtype(&self) -> DType {
        DType::F32
    }

    fn shape(&self) -> Vec<usize> {
        let count = self.annotations.pictures.len();
        vec![count, self.padded_count(0..count), BOX_WIDTH]
    }

    fn digest(&self) -> u64 {
        let mut digest = 0;
        for picture in &self.annotations.pictures {
            let mut numbers = Vec::new();
            for object in &picture.objects {
                numbers.extend(object.corners);
                numbers.push(self.classes[object.class as usize] as f32);
                numbers.push(object.is_crowd.into());
            }
            digest = xxh3_64_with_seed(bytemuck::cast_slice(&numbers), digest);
        }
        digest
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        const PADDING: [f32; BOX_WIDTH] = [0.0, 0.0, 0.0, 0.0, -1.0, 0.0];
        let count = self.padded_count(rows.iter().copied());
        let mut boxes = vec![PADDING; rows.len() * count];
        for (slots, &row) in boxes.chunks_exact_mut(count).zip(rows) {
            let placement = self.images.placement(row, options.seed);
            for (slot, object) in slots.iter_mut().zip(&self.annotations.pictures[row].objects) {
                if let Some([left, top, right, bottom]) = object.placed(&placement) {
                    let class = self.classes[object.class as usize] as f32;
                    *slot = [left, top, right, bottom, class, object.is_crowd.into()];
                }
            }
        }
        Tensor::new(boxes.as_flattened(), &[rows.len(), count, BOX_WIDTH])
    }
}
