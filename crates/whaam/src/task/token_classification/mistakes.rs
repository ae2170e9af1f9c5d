//! Keeps the texts with the most wrong tags, and shows them in the report.

use whaam_data::Table;

use crate::Result;
use crate::data::examples::Examples;
use crate::model::metadata::Key;
use crate::task::judge::{Cell, Section};
use crate::task::scores::Outcome;
use crate::task::token_classification::columns::{TagColumn, WordColumn};

const SHOWN_TEXTS: usize = 10;
/// Of a longer text, the report shows this many words around the first mistake.
const SHOWN_WORDS: usize = 40;

pub(super) struct Mistakes<'a> {
    words: WordColumn<'a>,
    tags: TagColumn<'a>,
    tag_names: Vec<String>,
    /// The worst come first.
    texts: Vec<JudgedText>,
}

struct JudgedText {
    row: usize,
    wrong_count: usize,
    /// There is one for each word that has a tag.
    outcomes: Vec<Outcome>,
}

impl<'a> Mistakes<'a> {
    pub fn new(examples: &'a Examples, tag_names: Vec<String>) -> Result<Option<Self>> {
        let Some(table) = &examples.table else { return Ok(None) };
        let Some([words, tags]) = examples.recorded::<[String; 2]>(Key::TaggedColumns)? else {
            return Ok(None);
        };
        Ok(Some(Self {
            words: WordColumn { table, column: table.column(&words)? },
            tags: TagColumn { table, column: table.column(&tags)? },
            tag_names,
            texts: Vec::new(),
        }))
    }

    /// Adds the text in the table's `row`.
    pub fn add(&mut self, row: usize, outcomes: Vec<Outcome>) {
        let wrong_count = outcomes.iter().filter(|outcome| !outcome.is_right()).count();
        if wrong_count > 0 {
            self.texts.push(JudgedText { row, wrong_count, outcomes });
            self.texts.sort_by_key(|text| std::cmp::Reverse(text.wrong_count));
            self.texts.truncate(SHOWN_TEXTS);
        }
    }

    pub fn section(&self) -> Result<Option<Section>> {
        let table: &Table = self.words.table;
        let mut rows = Vec::new();
        for text in &self.texts {
            let words = table.with_row(text.row, |place, cells| self.tagged_words(place, cells))?;
            let first_wrong = text.outcomes.iter().take_while(|outcome| outcome.is_right()).count();
            let skipped = first_wrong.saturating_sub(SHOWN_WORDS / 2);
            let mut shown = Vec::new();
            for (word, outcome) in
                words.into_iter().zip(&text.outcomes).skip(skipped).take(SHOWN_WORDS)
            {
                if outcome.is_right() {
                    shown.push(word);
                } else {
                    let expected = &self.tag_names[outcome.label as usize];
                    let found = &self.tag_names[outcome.predicted as usize];
                    shown.push(format!("{word} [{found}, not {expected}]"));
                }
            }
            let cells = [table.locate(text.row)?, text.wrong_count.to_string(), shown.join(" ")];
            rows.push(cells.map(Cell::Text).into());
        }
        Ok((!rows.is_empty()).then(|| Section {
            title: "The texts with the most wrong tags".into(),
            note: String::new(),
            columns: ["Place", "Wrong tags", "Words"].map(String::from).into(),
            rows,
        }))
    }

    /// The words of a row, without those whose tag says to ignore them.
    fn tagged_words(&self, place: &str, cells: &[&str]) -> Result<Vec<String>> {
        let words = self.words.read(place, cells)?;
        let tags = self.tags.read(place, cells, words.len())?;
        let tagged = words
            .into_iter()
            .zip(tags)
            .filter(|(_, tag)| tag.parse() != Ok(whaam_ir::IGNORED_LABEL));
        Ok(tagged.map(|(word, _)| word).collect())
    }
}
