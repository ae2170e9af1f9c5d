//! The tensor in which a model scores each pixel's classes, and the mask that follows from it.

use whaam_data::images::draw::mask_png;
use whaam_data::images::{IGNORED_VALUE, MaskClasses, MaskCoding};
use whaam_edit::Ending;
use whaam_ir::{DType, Tensor, bail, ensure};

use crate::task::Output;
use crate::task::job::event::Listener;
use crate::task::pictures::answers::{PictureOutput, Reader, Reading};
use crate::task::pictures::input::PictureInput;
use crate::tensor::NamedTensor;
use crate::{Model, Options, Result};

/// An output with a score for each pixel and each class.
pub(super) struct PixelScores {
    pub name: String,
    pub input: PictureInput,
    /// 1 or 3, unless it has three axes.
    pub class_axis: Option<usize>,
    /// A single score for each pixel stands for two classes.
    pub class_count: usize,
    pub ending: Ending,
    /// Its height and width for the input's sample size.
    size: [usize; 2],
}

impl PixelScores {
    pub fn of(model: &Model, name: &str, options: &Options) -> Result<Self> {
        let program = model.import(&[name.into()])?;
        let input = PictureInput::in_program(model, &program, options)?;
        let Output { ty, ending, channels, .. } = Output::read(model, name, &program, 0);
        ensure!(
            ty.dtype.is_float(),
            Options,
            "'{name}' is {ty}, but segmentation needs scores; --output can name the tensor before it"
        );

        let shape = input.shape_of(&ty, input.sample_size())?;
        let like_input = if input.pixels.channels_last { 3 } else { 1 };
        let class_axis = match (ty.rank(), channels) {
            (3, _) => None,
            (4, Some(channels)) if channels.axis != 2 => Some(channels.axis),
            (4, _) => Some(like_input),
            _ => bail!(Options, "'{name}' is {ty}; expected a score for each pixel and each class"),
        };
        let Grid { size, channels, .. } = Grid::of(&shape, class_axis);

        // Strides round either way. A border that unpadded convolutions cut off would shift the mask.
        let covers = |axis: usize| {
            let sides = [size[axis], input.sample_size()[axis]];
            let small = sides[0].min(sides[1]);
            let large = sides[0].max(sides[1]);
            let stride = (large as f64 / small.max(1) as f64).round() as usize;
            small > 0 && (large / stride..=large.div_ceil(stride)).contains(&small)
        };
        ensure!(
            covers(0) && covers(1),
            Unsupported,
            "'{name}' has {size:?} pixels for an input of {:?}, which is no whole fraction, so it may \
             not cover the whole picture",
            input.sample_size()
        );
        Ok(Self {
            name: name.into(),
            input,
            class_axis,
            class_count: channels.max(2),
            ending,
            size,
        })
    }

    /// Whether it has another size than the input.
    pub fn is_resized(&self) -> bool {
        self.size != self.input.sample_size()
    }

    pub fn announce(&self, listener: &Listener) {
        let name = &self.name;
        if self.is_resized() {
            listener.note(format_args!(
                "'{name}' is interpolated to the size of the input, for the loss"
            ));
        }
        if self.ending == Ending::Sigmoid && self.class_count > 2 {
            listener.warn([format!(
                "'{name}' has a sigmoid for each class, but masks give each pixel one class, so only \
                 the order of its values is trained"
            )]);
        }
    }

    /// What makes a mask of an output, at its picture's own size.
    pub fn into_reader(self, classes: MaskClasses) -> Box<Reader> {
        let Self { class_axis, ending, .. } = self;
        let threshold = if ending.gives_probabilities() { 0.5 } else { 0.0 };
        Box::new(move |output| {
            let size = output.placement.original();
            let values = Grid::of(output.shape, class_axis).mask(output, threshold, classes);
            let is_black_and_white = classes.coding == MaskCoding::BlackAndWhite;
            let png = output.wants_file.then(|| mask_png(&values, size, is_black_and_white));

            let is_narrow = classes.value_of(classes.count - 1) <= u8::MAX.into();
            let dtype = if is_narrow { DType::U8 } else { DType::U16 };
            let mask =
                Tensor::from_integers(dtype, &size, values.iter().map(|&value| value.into()))?;
            Ok(Reading { values: vec![NamedTensor::new("mask", mask)], png: png.transpose()? })
        })
    }
}

/// Where the scores of one example are.
struct Grid {
    size: [usize; 2],
    channels: usize,
    channel_stride: usize,
    cell_stride: usize,
}

/// The two cells of a grid around a pixel, along one axis.
#[derive(Clone, Copy)]
struct Between {
    cells: [usize; 2],
    /// The share of the second.
    share: f32,
}

impl Grid {
    fn of(shape: &[usize], class_axis: Option<usize>) -> Self {
        if class_axis == Some(1) {
            let size = [shape[2], shape[3]];
            return Self {
                size,
                channels: shape[1],
                channel_stride: size[0] * size[1],
                cell_stride: 1,
            };
        }
        let channels = shape.get(3).copied().unwrap_or(1);
        Self { size: [shape[1], shape[2]], channels, channel_stride: 1, cell_stride: channels }
    }

    /// The value for each pixel of the picture. Those that the model did not see get the ignored one.
    fn mask(&self, output: &PictureOutput<'_>, threshold: f32, classes: MaskClasses) -> Vec<u16> {
        let [rows, columns] = [0, 1].map(|axis| self.around_pixels(output, axis));
        let unseen = if classes.coding == MaskCoding::BlackAndWhite { 0 } else { IGNORED_VALUE };
        let mut values = Vec::with_capacity(rows.len() * columns.len());
        for &row in &rows {
            for &column in &columns {
                values.push(match row.zip(column) {
                    Some((row, column)) => {
                        classes.value_of(self.likeliest(output.values, [row, column], threshold))
                    }
                    None => unseen,
                });
            }
        }
        values
    }

    /// For each pixel along `axis` of the picture, its cells, unless it was cropped away.
    fn around_pixels(&self, output: &PictureOutput<'_>, axis: usize) -> Vec<Option<Between>> {
        let placement = &output.placement;
        let [start, end] = placement.covered(axis);
        let last = self.size[axis] - 1;
        let scale = self.size[axis] as f64 / placement.canvas()[axis] as f64;
        let mut around = Vec::new();
        for pixel in 0..placement.original()[axis] {
            let on_canvas = placement.to_canvas(axis, pixel as f64 + 0.5);
            let centre = (on_canvas * scale - 0.5).clamp(0.0, last as f64);
            let before = centre as usize;
            let between =
                Between { cells: [before, last.min(before + 1)], share: centre.fract() as f32 };
            around.push((start..=end).contains(&on_canvas).then_some(between));
        }
        around
    }

    /// The class with the highest interpolated score, of which the first wins a tie.
    fn likeliest(&self, scores: &[f32], [row, column]: [Between; 2], threshold: f32) -> usize {
        let mix = |[low, high]: [f32; 2], share: f32| low + (high - low) * share;
        let score = |class: usize| {
            let in_rows = row.cells.map(|y| {
                let cells = column.cells.map(|x| (y * self.size[1] + x) * self.cell_stride);
                mix(cells.map(|cell| scores[class * self.channel_stride + cell]), column.share)
            });
            mix(in_rows, row.share)
        };
        let mut best_score = score(0);
        if self.channels == 1 {
            return usize::from(best_score > threshold);
        }
        let mut best = 0;
        for class in 1..self.channels {
            let score = score(class);
            if score > best_score {
                best = class;
                best_score = score;
            }
        }
        best
    }
}
