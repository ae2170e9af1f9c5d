//! Finds the columns of a table that hold words and their tags, and reads their cells.
//!
//! A cell is a list, as JSON has it or as Python or NumPy print it, or else its items with spaces
//! between them.

use std::sync::Arc;

use serde_json::Value;
use whaam_data::{Table, composed};
use whaam_ir::{IGNORED_LABEL, bail, error};

use crate::data::literal;
use crate::data::source::Source;
use crate::model::metadata::Key;
use crate::task::language_model::is_language_model;
use crate::{Model, Result};

const WORD_NAMES: [&str; 2] = ["tokens", "words"];
const TAG_NAMES: [&str; 3] = ["ner_tags", "tags", "labels"];

pub(super) struct WordColumn<'a> {
    pub table: &'a Arc<Table>,
    pub column: usize,
}

pub(super) struct TagColumn<'a> {
    pub table: &'a Table,
    pub column: usize,
}

/// The names of the columns that a model was trained on.
fn recorded_names(model: &Model) -> Result<[Option<String>; 2]> {
    Ok(model.recorded(Key::TaggedColumns)?.unwrap_or_default())
}

fn table_of<'s>(source: &'s Source<'_>) -> Result<&'s Arc<Table>> {
    source
        .table()
        .ok_or_else(|| error!(Data, "the task token-classification needs a table of words"))
}

impl<'a> WordColumn<'a> {
    pub fn find(source: &'a Source<'_>, model: &Model) -> Result<Self> {
        let table = table_of(source)?;
        let [recorded, _] = recorded_names(model)?;
        let column = match source.data().columns.as_deref() {
            Some([name]) => Some(table.column(name)?),
            Some(names) => {
                bail!(Options, "--columns names the one column of words, found {names:?}")
            }
            None => table.first_of(recorded.as_deref().into_iter().chain(WORD_NAMES))?,
        };
        let Some(column) = column else {
            bail!(
                Data,
                "expected a column tokens with each text's words, found {}. --columns names another, \
                 and a file with a line for each word needs a name that ends in .conll",
                table.list_names(&table.named_columns())
            );
        };
        Ok(Self { table, column })
    }

    /// The words in one row. There is at least one.
    pub fn read(&self, place: &str, cells: &[&str]) -> Result<Vec<String>> {
        let bad_cell = |why| self.table.bad_cell(place, self.column, why);
        let words = items(self.table.cell(place, cells, self.column)?).map_err(bad_cell)?;
        if words.is_empty() {
            return Err(bad_cell("there are no words".into()));
        }
        Ok(words)
    }
}

impl<'a> TagColumn<'a> {
    pub fn find(source: &'a Source<'_>, model: &Model) -> Result<Self> {
        let table = table_of(source)?;
        let [_, recorded] = recorded_names(model)?;
        let column = match &source.data().labels[..] {
            [] => table.first_of(recorded.as_deref().into_iter().chain(TAG_NAMES))?,
            [name] => Some(table.column(name)?),
            names => bail!(Options, "--label names the one column of tags, found {names:?}"),
        };
        let Some(column) = column else {
            let found = table.list_names(&table.named_columns());
            bail!(Data, "expected a column ner_tags or tags, found {found}; --label names another");
        };
        Ok(Self { table, column })
    }

    /// The names that the file gives to the numbers of its tags.
    pub fn stated_names(&self) -> Option<&'a [String]> {
        self.table.class_names(self.column)
    }

    /// The tags of `word_count` words in one row. Numbers become the names that the file gives them.
    pub fn read(&self, place: &str, cells: &[&str], word_count: usize) -> Result<Vec<String>> {
        let bad_cell = |why| self.table.bad_cell(place, self.column, why);
        let tags = items(self.table.cell(place, cells, self.column)?).map_err(bad_cell)?;
        if tags.len() != word_count {
            return Err(bad_cell(format!("there are {} tags for {word_count} words", tags.len())));
        }

        let mut names = Vec::new();
        for tag in &tags {
            let tag = tag.trim();
            if tag.is_empty() {
                return Err(bad_cell(format!("tag {} is empty", names.len() + 1)));
            }
            names.push(match self.stated_names() {
                Some(stated) if tag.parse() != Ok(IGNORED_LABEL) => {
                    let name = tag.parse().ok().and_then(|number: usize| stated.get(number));
                    let why =
                        || format!("{tag} is none of the data's tags; a test split has no labels");
                    composed(name.ok_or_else(|| bad_cell(why()))?)
                }
                _ => composed(tag),
            });
        }
        Ok(names)
    }
}

/// The items of the list in `cell`.
fn items(cell: &str) -> Result<Vec<String>, String> {
    if let Ok(values) = serde_json::from_str::<Vec<Value>>(cell) {
        return values.into_iter().map(item_text).collect();
    }
    if let Some(names) = literal::names(cell) {
        return Ok(names);
    }
    let cell = cell.trim();
    let split = |text: &str| text.split_ascii_whitespace().map(String::from).collect::<Vec<_>>();
    if let Some(inner) = cell.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'))
        && inner.split_ascii_whitespace().all(|item| item.parse::<i64>().is_ok())
    {
        return Ok(split(inner));
    }
    if cell.starts_with("['") || cell.starts_with("[\"") {
        return Err(
            "the list is damaged, or was cut short with '...'; use JSON Lines or Parquet".into()
        );
    }
    Ok(split(cell))
}

fn item_text(item: Value) -> Result<String, String> {
    match item {
        Value::String(text) => Ok(text),
        // pandas writes the numbers of a list that had a gap as floats.
        Value::Number(number) => Ok(match number.as_f64() {
            Some(float) if number.is_f64() => float.to_string(),
            _ => number.to_string(),
        }),
        other => Err(format!("expected texts or numbers in the list, found {other}")),
    }
}

/// Whether the first row has words. Numbers would be finished tokens.
pub(super) fn has_words(source: &Source<'_>, model: &Model) -> Result<bool> {
    let Ok(words) = WordColumn::find(source, model) else { return Ok(false) };
    let is_usual =
        WORD_NAMES.iter().any(|name| words.table.name(words.column).eq_ignore_ascii_case(name));
    if words.table.count() == 0
        || model.inputs().iter().any(|input| input.dtype == Some(crate::DType::String))
    {
        return Ok(false);
    }
    words.table.with_row(0, |place, cells| {
        let is_list = cells[words.column].trim_start().starts_with('[');
        let first = words.read(place, cells).unwrap_or_default();
        Ok((is_list || is_usual) && first.iter().any(|word| word.parse::<f64>().is_err()))
    })
}

/// Whether the data has words with tags, and nothing else that `model` could be meant to learn.
pub(super) fn has_tagged_words(source: &Source<'_>, model: &Model) -> Result<bool> {
    let Ok(tags) = TagColumn::find(source, model) else { return Ok(false) };
    if !has_words(source, model)? {
        return Ok(false);
    }
    let data = source.data();
    let is_usual = |name: &&str| tags.table.name(tags.column).eq_ignore_ascii_case(name);
    let may_mean_other = (data.labels.is_empty() && source.has("label"))
        || (data.columns.is_none() && source.has("text") && is_language_model(model)?);
    if may_mean_other {
        return Ok(false);
    }
    // Under these names, tags that do not match their words are a mistake to report. Under any other
    // they may be the labels of a whole text.
    if data.labels.is_empty() && TAG_NAMES[..2].iter().any(is_usual) {
        return Ok(true);
    }
    let words = WordColumn::find(source, model)?;
    let all_match = tags
        .table
        .scan(|place, cells| tags.read(place, cells, words.read(place, cells)?.len()).map(drop));
    Ok(all_match.is_ok())
}
