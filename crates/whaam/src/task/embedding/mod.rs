//! Embedding: a model learns to give texts that belong together vectors that point the same way.
//!
//! The model runs once on each column of texts. Its pooling and the loss exist only in the copy that
//! trains, so the export has the outputs that the model had, and can take its place.

mod answer;
mod columns;
mod correlation;
mod loss;
mod pooling;
mod retrieval;
mod sentence_folder;

use whaam_data::text::{Layout, Purpose, Tokenizer, Tokens, text_hashes};
use whaam_data::{Array, BatchOptions, Order, Table};
use whaam_ir::ensure;

use self::answer::Embedder;
use self::columns::{Columns, text_to_embed};
use self::correlation::Correlation;
use self::loss::{COSENT, IN_BATCH_NEGATIVES, SCORES, Similarity, TEXT_HASHES};
use self::pooling::Pooling;
use self::retrieval::Retrieval;
use self::sentence_folder::SentenceFolder;
use crate::data::examples::Examples;
use crate::data::literal;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::data::text_inputs::TextInputs;
use crate::model::metadata::{Key, to_json};
use crate::task::answer::Answerer;
use crate::task::judge::{Judge, Trial};
use crate::task::{BatchOrder, Defaults, Prepared, Reason, Request, RunSize, SMALL_MODEL, Task};
use crate::{Data, Distributed, JobOptions, Model, Result};

pub(super) struct Embedding;

impl Task for Embedding {
    fn name(&self) -> &'static str {
        "embedding"
    }

    fn loss_names(&self) -> &'static [&'static str] {
        &[IN_BATCH_NEGATIVES, COSENT]
    }

    fn takes_pool(&self) -> bool {
        true
    }

    fn claims_outright(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        columns::reason_to_claim(source, model)
    }

    /// Any other tensor, such as a similarity, is there to be compared with labels.
    fn claims_output(&self, name: &str) -> bool {
        super::language_model::is_hidden_state(name)
    }

    fn prepare(&self, request: &Request<'_>) -> Result<Option<Prepared>> {
        let Request { source, job, options, .. } = *request;
        ensure!(
            options.distributed != Some(Distributed::Pipeline),
            Unsupported,
            "embeddings are compared across a whole batch, which a pipeline cuts up; use --distributed data or sharded"
        );
        let columns = Columns::find(source, request.model);
        let columns = columns.map_err(|error| error.within(source.data().name()))?;
        let similarity = Similarity::for_columns(&columns, job.loss_name())?;
        let pooling = Pooling::find(request.model, source.data(), job)?;
        ensure!(
            !request.trains || job.batch_size != Some(1) || columns.texts.len() > 2,
            Options,
            "a pair is learnt by comparison with others, so a batch needs at least 2"
        );

        let mut model = request.model.clone();
        model.record(Key::Pooling, &pooling);
        model.record(Key::ComparedColumns, &columns);
        let loss = loss::on_pooled_texts(&model, &pooling, columns.texts.len(), similarity)?;
        Ok(Some(Prepared { model, output: pooling.output, loss, options: options.clone() }))
    }

    fn encode(&self, source: Source<'_>, inputs: &ModelInputs<'_>, _: &str) -> Result<Examples> {
        source.read_with(|| {
            let columns = Columns::find(&source, inputs.model)?;
            if let Some(trained) = inputs.model.recorded(Key::ComparedColumns)? {
                columns.check_same_form(&trained)?;
            }
            let table = columns::table_of(&source)?;
            let mut examples = Examples { table: Some(table.clone()), ..Examples::default() };
            let texts = columns::positions(table, &columns.texts)?;
            let tokens = tokenize(table, &texts, source.data(), inputs, &mut examples)?;

            if let Some(score) = &columns.score {
                examples.add_target(SCORES, columns::read_scores(table, table.column(score)?)?);
            } else {
                let ids: Vec<_> = tokens.into_iter().map(|tokens| tokens.ids).collect();
                examples.add_target(TEXT_HASHES, text_hashes(&ids)?);
            }
            examples.notes.push(columns.describe());
            examples.add_metadata(Key::ComparedColumns, to_json(&columns));
            Ok(examples)
        })
    }

    /// A pretrained model learns a few pairs quickly, and with more epochs forgets what else it knew.
    fn defaults(&self, run: &RunSize) -> Defaults {
        const MOST_PRETRAINED_EPOCHS: usize = 10;

        let usual = Defaults::for_size(run);
        if run.parameter_count < SMALL_MODEL {
            return usual;
        }
        Defaults { epochs: usual.epochs.min(MOST_PRETRAINED_EPOCHS), ..usual }
    }

    /// A text that is twice in a batch would be its own negative.
    fn batch_order(
        &self,
        examples: &Examples,
        order: Order,
        first: usize,
    ) -> Result<Option<BatchOrder>> {
        let hashes = examples.target(TEXT_HASHES).ok().cloned();
        let measured = examples.clone();
        let examples = examples.clone();
        // A failure to read a row comes again with its batch.
        let length = move |example| {
            let row = measured.rows(vec![example])[0];
            measured.inputs.iter().filter_map(|input| input.array.length(row).ok()?).sum()
        };
        let keys = move |example| {
            let row = examples.rows(vec![example])[0];
            hashes.as_ref().and_then(|hashes| hashes_in(hashes, row).ok()).unwrap_or_default()
        };
        Ok(Some(Box::new(order.batches_without_duplicates(first, length, keys))))
    }

    fn judge<'a>(&self, trial: &Trial<'a>) -> Result<Option<Box<dyn Judge + 'a>>> {
        if trial.examples.target(SCORES).is_ok() {
            return Ok(Some(Box::new(Correlation::default())));
        }
        Ok(Some(Box::new(Retrieval::new(trial)?)))
    }

    fn encode_inputs(&self, source: Source<'_>, inputs: &ModelInputs<'_>) -> Result<Examples> {
        let is_tokenized = inputs.fed_by(|_| false).iter().all(|port| source.has(&port.name));
        if is_tokenized {
            return source.encode(inputs, Targets::None);
        }
        source.read_with(|| {
            let table = columns::table_of(&source)?;
            let column = text_to_embed(table, source.data())?;
            let mut examples = Examples { table: Some(table.clone()), ..Examples::default() };
            tokenize(table, &[column], source.data(), inputs, &mut examples)?;
            examples.notes.push(format!("Embedding the column {}", table.name(column)));
            Ok(examples)
        })
    }

    fn answerer(
        &self,
        model: &Model,
        source: Source<'_>,
        job: &JobOptions,
    ) -> Result<Option<Box<dyn Answerer>>> {
        Ok(Some(Box::new(Embedder::new(model, source, job)?)))
    }
}

/// The [`TEXT_HASHES`] of one `row`.
fn hashes_in(hashes: &Array, row: usize) -> Result<Vec<i128>> {
    Ok(hashes.take(&[row], BatchOptions::default())?.integers())
}

/// Makes each of `columns` feed one call of the model, and returns their tokens.
fn tokenize(
    table: &Table,
    columns: &[usize],
    data: &Data,
    inputs: &ModelInputs<'_>,
    examples: &mut Examples,
) -> Result<Vec<Tokens>> {
    let model = inputs.model;
    let text_inputs = TextInputs::new(&inputs.fed_by(|_| false))?;
    ensure!(
        text_inputs.prefixes().len() == columns.len(),
        Model,
        "the task embedding needs a model with one input of tokens"
    );

    let mut recipe = data.tokenizer_recipe(model)?;
    // A recorded tokenizer has the folder's settings already.
    if (data.tokenizer.is_some() || !model.has_recorded(Key::Tokenizer))
        && let Some(folder) = SentenceFolder::find(model, data)
    {
        examples.warnings.extend(folder.adapt_tokenizer(&mut recipe)?);
    }
    recipe.max_length = text_inputs.max_length(data, recipe.max_length)?;
    // So each text has the positions that it has alone, and its first token is the first of its row.
    recipe.pad_on_right();
    let tokenizer = Tokenizer::new(&recipe)?;

    let mut tokenized = Vec::new();
    for &column in columns {
        check_is_text(table, column)?;
        let layout = Layout::Single(column);
        let tokens = tokenizer.tokens(table, layout, Purpose::Read, text_inputs.is_masked())?;
        for note in &tokens.notes {
            examples.warnings.push(format!("column '{}': {note}", table.name(column)));
        }
        examples.warnings.extend(table.caution(column));
        tokenized.push(tokens);
    }
    text_inputs.feed(&tokenized, examples)?;
    examples.add_metadata(Key::Tokenizer, to_json(&recipe));
    Ok(tokenized)
}

/// Some data sets list several passages in a cell, which must not be read as one text with brackets.
fn check_is_text(table: &Table, column: usize) -> Result<()> {
    table.scan(|place, cells| {
        if literal::names(cells[column]).is_some() {
            let why = "expected a text, found a list; give each text a row or a column of its own";
            return Err(table.bad_cell(place, column, why));
        }
        Ok(())
    })
}
