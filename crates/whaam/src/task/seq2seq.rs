//! From text to text: an encoder-decoder such as T5 or BART reads a source, and writes its target.

use whaam_data::Table;
use whaam_data::text::{Layout, Purpose, Tokenizer};
use whaam_edit::is_encoder_decoder;
use whaam_ir::{bail, ensure};
use whaam_train::LossKind;

use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::data::text_inputs::TextInputs;
use crate::generate::encoder::SOURCE_TOKENS;
use crate::generate::prompt::SOURCE_COLUMN;
use crate::model::metadata::{Key, to_json};
use crate::task::answer::Answerer;
use crate::task::judge::{Judge, Trial};
use crate::task::writing::answers::{AnswerFormat, Expected, is_for_decoder};
use crate::task::writing::generating::Generating;
use crate::task::writing::judge::TextJudge;
use crate::task::writing::metrics::Overlap;
use crate::task::writing::{EXPECTED, TextAnswerer, expected_column, raw_table};
use crate::task::{Defaults, Prepared, Reason, Request, RunSize, SMALL_MODEL, Task};
use crate::{JobOptions, Loss, Model, Result};

const TARGET_COLUMN: &str = "target";
const BATCH_SIZE: usize = 16;
/// The rates of pretrained models of under so many parameters. Larger ones get the usual gentle rate.
const RATES: [(usize, f64); 2] = [(100_000_000, 3e-4), (300_000_000, 1e-4)];

pub(super) struct Seq2Seq;

fn takes_text_and_writes(model: &Model) -> bool {
    is_encoder_decoder(&model.document) && model.document.has_input(SOURCE_TOKENS)
}

fn check_model(model: &Model) -> Result<()> {
    ensure!(
        takes_text_and_writes(model),
        Options,
        "seq2seq needs an encoder-decoder: a folder with encoder_model.onnx and a decoder, or one file with the inputs input_ids and decoder_input_ids"
    );
    Ok(())
}

impl Task for Seq2Seq {
    fn name(&self) -> &'static str {
        "seq2seq"
    }

    fn loss_names(&self) -> &'static [&'static str] {
        &["cross-entropy"]
    }

    fn claims_outright(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        let is_claimed = takes_text_and_writes(model) && raw_table(source, model).is_some();
        Ok(is_claimed.then_some("the model is an encoder-decoder that reads text"))
    }

    fn claims_to_answer(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        self.claims_outright(source, model)
    }

    fn prepare(&self, request: &Request<'_>) -> Result<Option<Prepared>> {
        let model = request.model.clone();
        check_model(&model)?;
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
        if raw_table(&source, inputs.model).is_none() {
            return source.encode(inputs, Targets::Labels { input: label_input });
        }
        source.read_with(|| read(&source, inputs, true))
    }

    fn encode_inputs(&self, source: Source<'_>, inputs: &ModelInputs<'_>) -> Result<Examples> {
        if raw_table(&source, inputs.model).is_none() {
            return source.encode(inputs, Targets::None);
        }
        source.read_with(|| read(&source, inputs, false))
    }

    fn defaults(&self, run: &RunSize) -> Defaults {
        let usual = Defaults::for_size(run);
        let is_tuned_whole = run.parameter_count >= SMALL_MODEL && !run.uses_lora;
        match RATES.into_iter().find(|&(size, _)| run.parameter_count < size) {
            Some((_, lr)) if is_tuned_whole => Defaults { lr, ..usual },
            _ => usual,
        }
    }

    fn batch_size(&self, examples: &Examples) -> usize {
        examples.fixed_batch().map_or(BATCH_SIZE, |fixed| fixed.size)
    }

    fn judge<'a>(&self, trial: &Trial<'a>) -> Result<Option<Box<dyn Judge + 'a>>> {
        if trial.examples.target(EXPECTED).is_err() {
            return Ok(None);
        }
        TextJudge::boxed(trial, Generating::for_trial(trial)?, Overlap::default()).map(Some)
    }

    fn answerer(
        &self,
        model: &Model,
        source: Source<'_>,
        job: &JobOptions,
    ) -> Result<Option<Box<dyn Answerer>>> {
        check_model(model)?;
        if raw_table(&source, model).is_none() {
            return Ok(None);
        }
        let data = source.data();
        let answerer = TextAnswerer::boxed(self, model, source, job, || {
            Ok(Box::new(Generating::new(model, data, &job.options)?))
        });
        answerer.map(Some)
    }
}

/// The sources in a table, and their targets if those are wanted.
fn read(source: &Source<'_>, inputs: &ModelInputs<'_>, wants_targets: bool) -> Result<Examples> {
    let Some(table) = source.table() else { bail!(Internal, "the data is no table") };
    ensure!(table.count() > 0, Data, "the table is empty");
    let column = source_column(table, source, inputs.model, wants_targets)?;
    let mut target_column = None;
    if wants_targets {
        target_column = Some(expected_column(table, source, inputs.model, &[TARGET_COLUMN])?);
    }
    let format = AnswerFormat::new(inputs, source.data())?;
    let tokenizer = Tokenizer::new(&format.recipe)?;

    let mut examples = Examples { table: Some(table.clone()), ..Examples::default() };
    let mut ports = inputs.fed_by(|_| false);
    ports.retain(|port| !is_for_decoder(port));
    let text_inputs = TextInputs::new(&ports)?;
    let is_masked = text_inputs.is_masked();
    let tokens = tokenizer.tokens(table, Layout::Single(column), Purpose::Read, is_masked)?;
    text_inputs.feed(std::slice::from_ref(&tokens), &mut examples)?;
    examples.warnings.extend(tokens.notes);
    examples.warnings.extend(
        [column].into_iter().chain(target_column).filter_map(|column| table.caution(column)),
    );
    examples.add_metadata(Key::Columns, to_json(&[table.name(column)]));

    let mut note = format!("Feeding the column '{}'", table.name(column));
    if let Some(column) = target_column {
        note += &format!(", for the texts in '{}'", table.name(column));
        let expected = Expected { table, column, language_column: None, may_truncate: true };
        format.add_answers(&mut examples, &tokenizer, &expected)?;
    } else {
        format.add_starts(&mut examples, table.count())?;
    }
    examples.notes.push(note);
    Ok(examples)
}

/// The column that the user names, or that `model` was trained on, or the usual one. Failing those, it
/// is the only one that can be meant.
fn source_column(
    table: &Table,
    source: &Source<'_>,
    model: &Model,
    wants_targets: bool,
) -> Result<usize> {
    let data = source.data();
    if let Some(name) = data.columns.iter().flatten().next() {
        return table.column(name);
    }
    let recorded: Vec<String> = model.recorded(Key::Columns)?.unwrap_or_default();
    let mut names = recorded.iter().map(String::as_str).take(1).chain([SOURCE_COLUMN]);
    if let Some(name) = names.find(|name| table.has(name)) {
        return table.column(name);
    }

    let all = table.named_columns();
    let mut others = all.clone();
    if wants_targets && let Ok(target) = expected_column(table, source, model, &[TARGET_COLUMN]) {
        others.retain(|&column| column != target);
    }
    match others[..] {
        [only] => Ok(only),
        _ => bail!(
            Data,
            "expected the columns '{SOURCE_COLUMN}' and '{TARGET_COLUMN}', found {}; --columns and --label name others",
            table.list_names(&all)
        ),
    }
}
