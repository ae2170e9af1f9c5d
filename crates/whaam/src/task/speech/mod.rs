//! Speech recognition: a model hears a clip, and writes what is said.
//!
//! An encoder-decoder such as Whisper writes token by token, as in `seq2seq`. Any other model, such as
//! wav2vec2, gives a character for each frame, and is trained with CTC.

mod ctc;
mod error_rates;
mod language;

use whaam_data::text::Tokenizer;
use whaam_edit::is_encoder_decoder;
use whaam_ir::{bail, ensure};
use whaam_train::LossKind;

use self::ctc::{CtcFormat, CtcWriter};
use self::error_rates::ErrorRates;
use crate::data::clips::{ClipColumn, features_for, find_clips};
use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::model::metadata::{Key, to_json};
use crate::task::answer::Answerer;
use crate::task::judge::{Judge, Trial};
use crate::task::writing::answers::{AnswerFormat, Expected, is_for_decoder};
use crate::task::writing::generating::Generating;
use crate::task::writing::judge::TextJudge;
use crate::task::writing::{EXPECTED, TextAnswerer, expected_column, raw_table};
use crate::task::{Defaults, FEWEST_EPOCHS, Prepared, Reason, Request, RunSize, SMALL_MODEL, Task};
use crate::trainer::distributed::Ranks;
use crate::{JobOptions, Loss, Model, Result, Session};

/// What data sets call a transcript.
const TRANSCRIPT_COLUMNS: [&str; 4] = ["text", "sentence", "transcription", "transcript"];
/// A clip is far more work than a text, and a spectrogram of 30 s more still.
const WAVEFORMS_PER_BATCH: usize = 8;
const SPECTROGRAMS_PER_BATCH: usize = 4;
/// A step is slow, and teaches a pretrained model much, since each clip has many labels.
const FEWEST_STEPS: usize = 30;

pub(super) struct Speech;

impl Task for Speech {
    fn name(&self) -> &'static str {
        "speech"
    }

    fn loss_names(&self) -> &'static [&'static str] {
        &["ctc", "cross-entropy"]
    }

    fn claims_outright(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        let has_transcripts = TRANSCRIPT_COLUMNS.iter().any(|name| source.has(name));
        let is_classified = source.has("label") && !has_transcripts;
        if is_classified { Ok(None) } else { self.claims_to_answer(source, model) }
    }

    fn claims_to_answer(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        let Some(table) = source.table() else { return Ok(None) };
        let writes = is_encoder_decoder(&model.document) || ctc::scores_frames(model);
        let is_claimed = writes && find_clips(table, source.data(), model)?.is_some();
        Ok(is_claimed.then_some("the data has clips, and the model writes text"))
    }

    fn prepare(&self, request: &Request<'_>) -> Result<Option<Prepared>> {
        let generates = is_encoder_decoder(&request.model.document);
        let loss_name = if generates { "cross-entropy" } else { "ctc" };
        if let Some(named) = request.job.loss_name() {
            ensure!(
                named == loss_name,
                Options,
                "this model learns speech with {loss_name}, not {named}"
            );
        }
        if !generates {
            return ctc::prepare(request).map(Some);
        }
        let model = language::with_settled_language(request)?;
        let output = model.default_output()?.name;
        let loss = Loss::new(&output, LossKind::CROSS_ENTROPY);
        Ok(Some(Prepared { model, output, loss, options: request.options.clone() }))
    }

    fn encode(
        &self,
        source: Source<'_>,
        inputs: &ModelInputs<'_>,
        label_input: &str,
    ) -> Result<Examples> {
        if holds_tensors(&source, inputs.model)? {
            return source.encode(inputs, Targets::Labels { input: label_input });
        }
        source.read_with(|| read(&source, inputs, true))
    }

    fn encode_inputs(&self, source: Source<'_>, inputs: &ModelInputs<'_>) -> Result<Examples> {
        if holds_tensors(&source, inputs.model)? {
            return source.encode(inputs, Targets::None);
        }
        source.read_with(|| read(&source, inputs, false))
    }

    fn defaults(&self, run: &RunSize) -> Defaults {
        let usual = Defaults::for_size(run);
        if run.parameter_count < SMALL_MODEL {
            return usual;
        }
        let epochs = FEWEST_STEPS.div_ceil(run.batches_per_epoch).max(FEWEST_EPOCHS);
        Defaults { epochs, ..usual }
    }

    fn batch_size(&self, examples: &Examples) -> usize {
        let has_spectrograms = examples.inputs.iter().any(|input| input.port.ty.rank() == 3);
        let usual = if has_spectrograms { SPECTROGRAMS_PER_BATCH } else { WAVEFORMS_PER_BATCH };
        examples.fixed_batch().map_or(usual, |fixed| fixed.size)
    }

    fn judge<'a>(&self, trial: &Trial<'a>) -> Result<Option<Box<dyn Judge + 'a>>> {
        if trial.examples.target(EXPECTED).is_err() {
            return Ok(None);
        }
        let trainer = trial.trainer;
        let model = trainer.model();
        let metrics = ErrorRates::default();
        if is_encoder_decoder(&model.document) {
            return TextJudge::boxed(trial, Generating::for_trial(trial)?, metrics).map(Some);
        }
        if trainer.ranks_can_run_alone() {
            let writer = CtcWriter::new(model, None, move |inputs| trainer.run_alone(inputs))?;
            return TextJudge::boxed(trial, writer, metrics).map(Some);
        }
        // In a pipeline, each clip passes through all ranks.
        let writer = CtcWriter::new(model, None, move |inputs| trainer.run(inputs))?;
        TextJudge::on_ranks(trial, Ranks::One, writer, metrics).map(Some)
    }

    fn answerer(
        &self,
        model: &Model,
        source: Source<'_>,
        job: &JobOptions,
    ) -> Result<Option<Box<dyn Answerer>>> {
        if holds_tensors(&source, model)? {
            return Ok(None);
        }
        let data = source.data();
        let answerer = TextAnswerer::boxed(self, model, source, job, || {
            if is_encoder_decoder(&model.document) {
                return Ok(Box::new(Generating::new(model, data, &job.options)?));
            }
            let session = Session::with_options(model, &job.options)?;
            Ok(Box::new(CtcWriter::new(model, Some(data), move |inputs| session.run(inputs))?))
        });
        answerer.map(Some)
    }
}

/// Whether the data holds the model's inputs themselves, and no clips.
fn holds_tensors(source: &Source<'_>, model: &Model) -> Result<bool> {
    let Some(table) = source.table() else { return Ok(true) };
    Ok(raw_table(source, model).is_none() && find_clips(table, source.data(), model)?.is_none())
}

fn clip_column<'s>(source: &'s Source<'_>, model: &Model) -> Result<ClipColumn<'s>> {
    let Some(table) = source.table() else { bail!(Internal, "the data is no table") };
    ensure!(table.count() > 0, Data, "the table is empty");
    let data = source.data();
    let Some(column) = find_clips(table, data, model)? else {
        bail!(
            Data,
            "expected the paths of clips in a column 'audio', found {}; --columns names another",
            table.list_names(&table.named_columns())
        );
    };
    Ok(ClipColumn { table, column, folder: source.folder(), features: features_for(data, model)? })
}

/// The clips in a table, and their transcripts if those are wanted.
fn read(source: &Source<'_>, inputs: &ModelInputs<'_>, wants_texts: bool) -> Result<Examples> {
    let model = inputs.model;
    let audio = clip_column(source, model)?;
    let table = audio.table;
    let mut note = format!("Feeding the clips in '{}'", table.name(audio.column));
    let mut text_column = None;
    if wants_texts {
        let column = expected_column(table, source, model, &TRANSCRIPT_COLUMNS)?;
        note += &format!(", for the texts in '{}'", table.name(column));
        text_column = Some(column);
    }

    let mut examples =
        Examples { table: Some(table.clone()), notes: vec![note], ..Examples::default() };
    examples.add_metadata(Key::Columns, to_json(&[table.name(audio.column)]));
    examples.warnings.extend(text_column.and_then(|column| table.caution(column)));
    let mut ports = inputs.fed_by(|_| false);
    ports.retain(|port| !is_for_decoder(port));
    let clips = audio.feed(&ports, &mut examples)?;
    if let Some(row) = audio.overlong_rows(&clips).next() {
        bail!(
            Data,
            "{}: the clip lasts {:.1} s, and the model hears at most {} s; cut it into shorter ones",
            table.locate(row)?,
            audio.seconds(clips.sample_count(row)),
            audio.most_seconds()
        );
    }

    if !is_encoder_decoder(&model.document) {
        if let Some(column) = text_column {
            CtcFormat::recorded(model)?.add_transcripts(&mut examples, &audio, &clips, column)?;
        }
        return Ok(examples);
    }
    let format = AnswerFormat::new(inputs, source.data())?;
    let opening = format.config.required_opening()?;
    let language_column = language::add_languages(&mut examples, table, opening, wants_texts)?;
    match text_column {
        Some(column) => {
            let expected = Expected { table, column, language_column, may_truncate: false };
            format.add_answers(&mut examples, &Tokenizer::new(&format.recipe)?, &expected)?;
        }
        None => format.add_starts(&mut examples, table.count())?,
    }
    Ok(examples)
}
