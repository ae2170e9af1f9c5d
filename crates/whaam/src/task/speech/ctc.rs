//! Speech recognition with a model that gives a character or a blank for each frame, as wav2vec2 does.

use serde::{Deserialize, Serialize};
use whaam_data::audio::{Alphabet, Clips};
use whaam_data::{Sequences, Table};
use whaam_ir::{Bindings, DType, IGNORED_LABEL, Program, Tensor, bail, ensure, error};
use whaam_train::LossKind;

use crate::data::clips::{ClipColumn, SAMPLE_MASK};
use crate::data::examples::Examples;
use crate::data::labels::LABELS;
use crate::model::metadata::{Key, to_json};
use crate::model::trainable_count;
use crate::task::language_model::is_hidden_state;
use crate::task::writing::{EXPECTED, Writer};
use crate::task::{Prepared, Request, SMALL_MODEL};
use crate::tensor::as_feed;
use crate::{Data, Feed, Loss, Model, Result, TensorInfo, Tensors};

/// The loss's input for the number of frames that are no padding.
const FRAME_COUNTS: &str = "frame_counts";
/// Transformers' name for the convolutions that turn samples into frames.
const CONVOLUTIONS: &str = "feature_extractor.conv_layers.";
/// No model has a longer stride than this many samples.
const LONGEST_STRIDE: i64 = 1 << 16;

/// All that makes labels of a transcript. Exports hold it as JSON, so the names of its fields are part
/// of a stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct CtcFormat {
    alphabet: Alphabet,
    framing: Framing,
}

/// A clip of `n` samples gives `(n + offset) / stride` frames, as any chain of convolutions does.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Framing {
    stride: i64,
    offset: i64,
}

/// Whether `model` gives logits for each frame.
pub(super) fn scores_frames(model: &Model) -> bool {
    let is_for_frames = |output: &TensorInfo| {
        output.shape.as_ref().is_some_and(|shape| shape.len() == 3)
            && !is_hidden_state(&output.name)
    };
    model.outputs().iter().any(is_for_frames)
}

pub(super) fn prepare(request: &Request<'_>) -> Result<Prepared> {
    let mut model = request.model.clone();
    ensure!(
        scores_frames(&model),
        Options,
        "speech needs an encoder-decoder, or a model with logits for each frame; export it for automatic-speech-recognition"
    );
    let output = model.default_output()?.name;
    let alphabet = read_alphabet(&model, Some(request.source.data()))?;
    let program = model.import(std::slice::from_ref(&output))?;
    let classes = program.graph.ty(program.entries[0].outputs[0]).shape[2];
    ensure!(
        classes.size().is_none_or(|count| (alphabet.last_class() as usize) < count),
        Data,
        "the vocabulary has the token {}, but the model has only {classes} classes",
        alphabet.last_class()
    );

    // As in Transformers, a model that is not told of the padding learns to give blanks for it.
    let lengths = model.document.has_input(SAMPLE_MASK).then(|| FRAME_COUNTS.into());
    let loss = Loss::new(&output, LossKind::Ctc { blank: alphabet.blank as usize, lengths });
    model.record(Key::Alphabet, &CtcFormat { alphabet, framing: Framing::of(&program)? });

    let mut options = request.options.clone();
    let parameters = model.stored_parameters();
    let is_choice_open =
        options.train.is_empty() && options.freeze.is_empty() && options.lora.is_none();
    if request.trains
        && is_choice_open
        && trainable_count(&parameters) >= SMALL_MODEL
        && parameters.iter().any(|parameter| parameter.name.contains(CONVOLUTIONS))
    {
        options.freeze.push(format!("*{CONVOLUTIONS}*"));
        let note = "The convolutions that read the samples stay frozen, as is usual; --train '*' trains them too";
        request.job.listener.note(note);
    }
    Ok(Prepared { model, output, loss, options })
}

/// The vocabulary that the user names, or the one that `model` was trained with, or its folder's.
fn read_alphabet(model: &Model, data: Option<&Data>) -> Result<Alphabet> {
    if let Some(path) = data.and_then(|data| data.tokenizer.as_ref()) {
        return Alphabet::open(path);
    }
    if let Some(CtcFormat { alphabet, .. }) = model.recorded(Key::Alphabet)? {
        return Ok(alphabet);
    }
    let root = model.folder.as_ref().map(|folder| &folder.root);
    let preprocess = data.and_then(|data| data.preprocess.as_ref());
    match root.into_iter().chain(preprocess).find(|folder| Alphabet::is_in(folder)) {
        Some(folder) => Alphabet::open(folder),
        None => bail!(
            Options,
            "the model's characters are in its vocab.json; give the model as its folder, or name that file with --tokenizer"
        ),
    }
}

impl Framing {
    /// Reads it off the formula for the length of the output.
    fn of(program: &Program) -> Result<Self> {
        let length = program.graph.ty(program.entries[0].outputs[0]).shape[1];
        let frames = |samples: i64| Bindings::assuming(samples).eval(length).ok()?.known();
        // The fewest samples beyond `start` that give one more frame.
        let next_step = |start: i64| {
            let before = frames(start)?;
            (start..start + LONGEST_STRIDE).find(|&samples| frames(samples) != Some(before))
        };
        let framing = || {
            let first = next_step(LONGEST_STRIDE)?;
            let stride = next_step(first)? - first;
            Some(Self { stride, offset: frames(first)? * stride - first })
        };
        framing().ok_or_else(|| {
            error!(
                Unsupported,
                "the model gives {length} frames for any clip; export it with an open length"
            )
        })
    }

    fn frames(self, sample_count: usize) -> usize {
        let frames = (sample_count as i64).saturating_add(self.offset).checked_div(self.stride);
        usize::try_from(frames.unwrap_or(0)).unwrap_or(0)
    }
}

impl CtcFormat {
    /// What [`prepare`] has recorded.
    pub fn recorded(model: &Model) -> Result<Self> {
        model.recorded(Key::Alphabet)?.ok_or_else(|| error!(Internal, "the model has no alphabet"))
    }

    /// Adds the labels for the texts in `column` to `examples`, whose inputs are `clips`.
    pub fn add_transcripts(
        &self,
        examples: &mut Examples,
        audio: &ClipColumn<'_>,
        clips: &Clips,
        column: usize,
    ) -> Result<()> {
        let table: &Table = audio.table;
        let mut labels = Sequences::default();
        let mut frame_counts = Vec::new();
        let mut recased = 0;
        let mut stripped = 0;
        table.scan(|place, cells| {
            let bad_cell = |why: String| table.bad_cell(place, column, why);
            let spelling = self.alphabet.spell(table.cell(place, cells, column)?).map_err(|character| {
                let cure = if character.is_alphabetic() { "" } else { "; spell out what is said" };
                bad_cell(format!("the model's vocabulary has no {character:?}{cure}"))
            })?;
            recased += usize::from(spelling.is_recased);
            stripped += usize::from(spelling.lacks_punctuation);

            // Two equal characters in a row need a blank between them.
            let classes = spelling.classes;
            let needed = classes.len() + classes.windows(2).filter(|pair| pair[0] == pair[1]).count();
            let samples = clips.sample_count(frame_counts.len());
            let frames = self.framing.frames(samples);
            if needed.max(1) > frames {
                return Err(bad_cell(format!(
                    "the text is too long for its clip: it needs {needed} frames, and {:.2} s give {frames}",
                    audio.seconds(samples)
                )));
            }
            frame_counts.push(frames as i32);
            labels.push(&Vec::from_iter(classes.into_iter().map(|class| class as i32)))
        })?;

        let count = table.count();
        if recased > 0 {
            let note = format!(
                "{recased} of {count} texts are put in the letter case of the model's vocabulary"
            );
            examples.notes.push(note);
        }
        if stripped > 0 {
            let note = format!(
                "{stripped} of {count} texts lose punctuation that the model's vocabulary lacks"
            );
            examples.notes.push(note);
        }
        let as_learnt = |_: usize, text: &str| {
            Some(self.alphabet.text(&self.alphabet.spell(text).ok()?.classes))
        };
        examples.add_target(EXPECTED, table.texts(&[column], &as_learnt)?);
        examples.add_target(LABELS, labels.finish(IGNORED_LABEL as i32)?);
        examples
            .add_target(FRAME_COUNTS, std::sync::Arc::new(Tensor::new(&frame_counts, &[count])?));
        examples.add_metadata(Key::Labels, to_json(&[table.name(column)]));
        Ok(())
    }
}

/// Takes the likeliest class of each frame, and merges repeats.
pub(super) struct CtcWriter<R> {
    alphabet: Alphabet,
    output: String,
    run: R,
}

impl<R: Fn(&Feed<'_>) -> Result<Tensors>> CtcWriter<R> {
    /// `run` computes the outputs of `model`.
    pub fn new(model: &Model, data: Option<&Data>, run: R) -> Result<Self> {
        Ok(Self {
            alphabet: read_alphabet(model, data)?,
            output: model.default_output()?.name,
            run,
        })
    }
}

impl<R: Fn(&Feed<'_>) -> Result<Tensors>> Writer for CtcWriter<R> {
    /// Each clip runs alone, since padding changes what most of these models hear.
    fn write(&self, examples: &Examples, rows: &[usize]) -> Result<Vec<String>> {
        let mut texts = Vec::new();
        for &row in rows {
            let inputs = examples.batch(&[row], examples.least_padding())?;
            let outputs = (self.run)(&as_feed(&inputs))?;
            let logits = outputs[&self.output].0.view().cast(DType::F32)?;
            let &[_, _, width @ (1..)] = logits.shape() else {
                bail!(Model, "'{}' is {}, not logits for each frame", self.output, logits.ty());
            };
            let mut classes: Vec<_> = logits.as_slice()?.chunks(width).map(likeliest).collect();
            classes.dedup();
            texts.push(self.alphabet.text(&classes));
        }
        Ok(texts)
    }
}

/// The first class with the largest of `logits`.
fn likeliest(logits: &[f32]) -> u32 {
    let best = (0..).zip(logits).min_by(|(_, left), (_, right)| right.total_cmp(left));
    best.map_or(0, |(class, _)| class)
}
