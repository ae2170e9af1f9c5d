//! Finds the columns of a table that hold the texts to compare, and any scores.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use whaam_data::{Array, BatchOptions, Table};
use whaam_ir::{bail, ensure, error};

use crate::data::source::Source;
use crate::model::metadata::Key;
use crate::task::Reason;
use crate::task::language_model::{is_hidden_state, is_language_model};
use crate::{Data, Model, Result};

const ANCHOR_NAMES: [&str; 2] = ["anchor", "query"];
const POSITIVE_NAMES: [&str; 2] = ["positive", "passage"];
/// There may also be `negative_1`, `negative_2` and so on.
const NEGATIVE_NAME: &str = "negative";
const SCORED_TEXT_NAMES: [&str; 2] = ["sentence1", "sentence2"];
const SCORE_NAME: &str = "score";
/// Each column adds a copy of the model's nodes to the training step.
const MOST_TEXT_COLUMNS: usize = 34;

/// The names of the columns that are read. Exports record them.
#[derive(Serialize, Deserialize)]
pub(super) struct Columns {
    /// The anchor, the positive and any negatives, or the two texts that have a score.
    pub texts: Vec<String>,
    pub score: Option<String>,
}

impl Columns {
    /// Those that the user names, or else those that `model` was trained on, or else the usual ones.
    pub fn find(source: &Source<'_>, model: &Model) -> Result<Self> {
        let table = table_of(source)?;
        let data = source.data();
        let recorded = model.recorded::<Self>(Key::ComparedColumns)?;
        let usual = Self::usual(table);
        // A table that adds a score or negatives to the recorded pairs must not lose them.
        let is_outgrown = |old: &Self| {
            old.score.is_none()
                && usual.as_ref().is_some_and(|new| new.texts.starts_with(&old.texts))
        };
        let known = recorded.filter(|old| old.are_in(table) && !is_outgrown(old)).or(usual);

        let mut columns = match (&data.columns, known) {
            (Some(texts), _) => {
                let is_scored = texts.len() == 2 && table.has(SCORE_NAME);
                Self { texts: texts.clone(), score: is_scored.then(|| SCORE_NAME.into()) }
            }
            (None, Some(known)) => known,
            (None, None) if !data.labels.is_empty() && table.has_all(&SCORED_TEXT_NAMES) => {
                Self { texts: SCORED_TEXT_NAMES.map(String::from).into(), score: None }
            }
            (None, None) => bail!(
                Data,
                "expected the columns anchor or query, and positive or passage; or sentence1, sentence2 \
                 and score. Found {}. --columns names other texts, and --label their score",
                table.list_names(&table.named_columns())
            ),
        };
        match &data.labels[..] {
            [] => {}
            [score] => columns.score = Some(score.clone()),
            _ => bail!(Options, "a pair of texts has one score, so --label names one column"),
        }
        columns.check()?;
        Ok(columns)
    }

    fn usual(table: &Table) -> Option<Self> {
        if table.has_all(&SCORED_TEXT_NAMES) && table.has(SCORE_NAME) {
            let texts = SCORED_TEXT_NAMES.map(String::from).into();
            return Some(Self { texts, score: Some(SCORE_NAME.into()) });
        }
        let first_of =
            |names: [&str; 2]| names.into_iter().find(|name| table.has(name)).map(String::from);
        let mut texts = vec![first_of(ANCHOR_NAMES)?, first_of(POSITIVE_NAMES)?];
        if table.has(NEGATIVE_NAME) {
            texts.push(NEGATIVE_NAME.into());
        }
        let numbered = (1..).map(|number| format!("{NEGATIVE_NAME}_{number}"));
        texts.extend(numbered.take_while(|name| table.has(name)));
        // A passage that has a score may be a poor answer, and so must not count as a positive.
        let is_scored = texts.len() == 2 && table.has(SCORE_NAME);
        Some(Self { texts, score: is_scored.then(|| SCORE_NAME.into()) })
    }

    fn are_in(&self, table: &Table) -> bool {
        self.texts.iter().chain(&self.score).all(|name| table.has(name))
    }

    fn check(&self) -> Result<()> {
        let texts = &self.texts;
        ensure!(
            texts.len() == 2 || self.score.is_none(),
            Options,
            "a score is for two columns of texts, found {texts:?}"
        );
        ensure!(
            (2..=MOST_TEXT_COLUMNS).contains(&texts.len()),
            Options,
            "expected 2 to {MOST_TEXT_COLUMNS} columns: the anchor, the positive and any negatives. Found {}",
            texts.len()
        );
        Ok(())
    }

    /// Fails unless the loss that was made for the `training` data's columns takes these too.
    pub fn check_same_form(&self, training: &Self) -> Result<()> {
        let count = self.texts.len();
        let expected = training.texts.len();
        ensure!(
            count == expected,
            Data,
            "it has {count} columns of texts, but the training data has {expected}"
        );
        match (&self.score, &training.score) {
            (Some(_), None) => bail!(Data, "it has scores, but the training data has none"),
            (None, Some(_)) => bail!(Data, "it has no scores, but the training data has"),
            _ => Ok(()),
        }
    }

    /// Says what each column is taken for.
    pub fn describe(&self) -> String {
        let first = &self.texts[0];
        let second = &self.texts[1];
        if let Some(score) = &self.score {
            return format!("The higher {score} is, the closer {first} and {second} should be");
        }
        let mut negatives = self.texts[2..].to_vec();
        negatives.push("the batch's other texts".into());
        format!("Each {first} should be closer to its {second} than to {}", negatives.join(" and "))
    }
}

/// Why the data is for embeddings. A classifier or a language model may learn from the same columns.
pub(super) fn reason_to_claim(source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
    let Some(table) = source.table() else { return Ok(None) };
    let Some(usual) = Columns::usual(table) else { return Ok(None) };
    let outputs = model.output_names();
    if outputs.iter().any(|name| name == "logits") || is_language_model(model)? {
        return Ok(None);
    }
    // A single number for each pair would be a regression on the scores.
    let gives_vectors = outputs.iter().any(|name| is_hidden_state(name));
    let only_names_score = usual.score.is_some() && source.data().labels == [SCORE_NAME];
    if !(source.lacks_labels(model)? || (gives_vectors && only_names_score)) {
        return Ok(None);
    }
    Ok(Some(match usual.score {
        Some(_) => "the data has pairs of texts with scores",
        None => "the data has texts that belong together",
    }))
}

pub(super) fn table_of<'s>(source: &'s Source<'_>) -> Result<&'s Arc<Table>> {
    source.table().ok_or_else(|| error!(Data, "the task embedding needs a table of texts"))
}

pub(super) fn positions(table: &Table, names: &[String]) -> Result<Vec<usize>> {
    names.iter().map(|name| table.column(name)).collect()
}

/// The number in each row of `column`.
pub(super) fn read_scores(table: &Table, column: usize) -> Result<Array> {
    let name = table.name(column);
    let scores = table.numbers(&[column], None)?;
    ensure!(scores.shape()[1..] == [1], Data, "column '{name}': expected one score in each row");

    let score_in =
        |row| Ok::<_, crate::Error>(scores.take(&[row], BatchOptions::default())?.floats()[0]);
    let first = score_in(0)?;
    for row in 1..table.count() {
        if score_in(row)? != first {
            return Ok(scores);
        }
    }
    bail!(
        Data,
        "column '{name}': every score is {first}, so no pair should be closer than another. Without that column, all pairs are positives"
    )
}

/// The column whose texts a prediction embeds.
pub(super) fn text_to_embed(table: &Table, data: &Data) -> Result<usize> {
    let columns = if let Some(names) = &data.columns {
        positions(table, names)?
    } else if table.has("text") {
        vec![table.column("text")?]
    } else {
        let mut columns = table.named_columns();
        if columns.len() > 1 {
            columns = table.columns_of_words(&columns)?;
        }
        columns
    };
    let [column] = columns[..] else {
        let found = table.list_names(&table.named_columns());
        bail!(
            Data,
            "expected one column of texts, such as text, found {found}; choose it with --columns"
        );
    };
    Ok(column)
}
