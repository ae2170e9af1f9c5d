//! Judges embeddings by a search: each anchor ranks the data's positives and negatives by their cosines.
//!
//! A text that occurs several times counts once, and an anchor may so have several right answers. A large
//! data set is searched a part at a time, so that memory stays flat and time grows only with its size.

use std::collections::{BTreeMap, HashSet, VecDeque};

use whaam_data::Table;
use whaam_ir::DType;

use crate::model::metadata::Key;
use crate::task::embedding::columns::{Columns, positions};
use crate::task::embedding::loss::TEXT_HASHES;
use crate::task::judge::{Cell, Evaluation, Judge, JudgedBatch, Section, Trial};
use crate::{Result, Scores};

/// The most examples whose texts are searched together.
const SEARCHED_EXAMPLES: usize = 4000;
/// How many of the worst searches the report shows.
const SHOWN_MISSES: usize = 10;
/// The number of sums that a dot product keeps, so that it can use vector instructions.
const LANES: usize = 16;

pub(super) struct Retrieval<'a> {
    /// The latest examples, each as its texts: the anchor, the positive and any negatives.
    examples: VecDeque<Vec<Text>>,
    /// How many of those, at the end, have not searched yet.
    waiting_count: usize,
    search_count: usize,
    first_place_count: usize,
    reciprocal_rank_sum: f64,
    /// The searches with the worst ranks, worst first.
    misses: Vec<Search>,
    /// It is set if those are wanted.
    texts_to_show: Option<ShownTexts<'a>>,
}

struct Text {
    hash: i128,
    origin: Origin,
    /// It has a length of 1.
    embedding: Vec<f32>,
}

/// Where a text is in the table. Its column is counted among the texts'.
#[derive(Clone, Copy)]
struct Origin {
    row: usize,
    column: usize,
}

/// An anchor with the hashes of all its positives.
struct Query<'t> {
    anchor: &'t Text,
    answers: HashSet<i128>,
}

/// What one anchor found.
struct Search {
    row: usize,
    /// The place of its best right answer, from 1.
    rank: usize,
    best_wrong: Option<Origin>,
}

struct ShownTexts<'a> {
    table: &'a Table,
    columns: Vec<usize>,
}

impl<'a> Retrieval<'a> {
    pub fn new(trial: &Trial<'a>) -> Result<Self> {
        let mut texts_to_show = None;
        if trial.is_for_report
            && let Some(table) = &trial.examples.table
            && let Some(columns) = trial.examples.recorded::<Columns>(Key::ComparedColumns)?
        {
            texts_to_show = Some(ShownTexts { table, columns: positions(table, &columns.texts)? });
        }
        Ok(Self {
            examples: VecDeque::new(),
            waiting_count: 0,
            search_count: 0,
            first_place_count: 0,
            reciprocal_rank_sum: 0.0,
            misses: Vec::new(),
            texts_to_show,
        })
    }

    /// Lets each waiting anchor search the texts of all examples that are kept. So the last, smaller
    /// part has as many to choose from as the others.
    fn search(&mut self) {
        let first_waiting = self.examples.len() - std::mem::take(&mut self.waiting_count);
        let mut queries = BTreeMap::new();
        for texts in self.examples.range(first_waiting..) {
            let anchor = &texts[0];
            queries.entry(anchor.hash).or_insert(Query { anchor, answers: HashSet::new() });
        }
        let mut seen = HashSet::new();
        let mut candidates = Vec::new();
        for texts in &self.examples {
            if let Some(query) = queries.get_mut(&texts[0].hash) {
                query.answers.insert(texts[1].hash);
            }
            candidates.extend(texts[1..].iter().filter(|text| seen.insert(text.hash)));
        }

        for query in queries.values() {
            let search = query.search(&candidates);
            self.search_count += 1;
            self.reciprocal_rank_sum += 1.0 / search.rank as f64;
            if search.rank == 1 {
                self.first_place_count += 1;
            } else {
                self.misses.push(search);
            }
        }
        self.misses.sort_by_key(|search| std::cmp::Reverse(search.rank));
        self.misses.truncate(SHOWN_MISSES);
    }
}

impl Query<'_> {
    fn search(&self, candidates: &[&Text]) -> Search {
        let mut best_right = f32::NEG_INFINITY;
        let mut wrong = Vec::new();
        for candidate in candidates {
            let cosine = dot(&self.anchor.embedding, &candidate.embedding);
            if self.answers.contains(&candidate.hash) {
                best_right = best_right.max(cosine);
            } else if candidate.hash != self.anchor.hash {
                wrong.push((cosine, candidate.origin));
            }
        }
        // A tie is lost, or a model that gives all texts the same vector would be perfect.
        let beaten_count = wrong.iter().filter(|(cosine, _)| *cosine < best_right).count();
        let best_wrong = wrong.iter().max_by(|left, right| left.0.total_cmp(&right.0));
        Search {
            row: self.anchor.origin.row,
            rank: wrong.len() - beaten_count + 1,
            best_wrong: best_wrong.map(|&(_, origin)| origin),
        }
    }
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    let (left_chunks, left_rest) = left.as_chunks::<LANES>();
    let (right_chunks, right_rest) = right.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    let rest = left_rest.iter().zip(right_rest).map(|(left, right)| left * right);
    sums.into_iter().chain(rest).sum()
}

impl Judge for Retrieval<'_> {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()> {
        let hashes = batch.tensor(TEXT_HASHES)?.integers();
        let mut columns = Vec::new();
        for embeddings in batch.judged {
            columns.push(embeddings.view().cast(DType::F32)?);
        }

        for (position, &row) in batch.rows.iter().enumerate() {
            let mut texts = Vec::new();
            for (column, embeddings) in columns.iter().enumerate() {
                let width = embeddings.shape()[1];
                texts.push(Text {
                    hash: hashes[position * columns.len() + column],
                    origin: Origin { row, column },
                    embedding: embeddings.as_slice()?[position * width..][..width].to_vec(),
                });
            }
            if self.examples.len() == SEARCHED_EXAMPLES {
                self.examples.pop_front();
            }
            self.examples.push_back(texts);
            self.waiting_count += 1;
            if self.waiting_count == SEARCHED_EXAMPLES {
                self.search();
            }
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>, loss: f64) -> Result<Evaluation> {
        self.search();
        let count = self.search_count as f64;
        let mut evaluation = Evaluation::new(
            Scores::of_loss(loss)
                .with("recall_at_1", self.first_place_count as f64 / count)
                .with("mrr", self.reciprocal_rank_sum / count),
        );
        if let Some(texts) = &self.texts_to_show
            && !self.misses.is_empty()
        {
            evaluation.sections.push(texts.section(&self.misses)?);
        }
        Ok(evaluation)
    }
}

impl ShownTexts<'_> {
    fn section(&self, misses: &[Search]) -> Result<Section> {
        let mut rows = Vec::new();
        for &Search { row, rank, best_wrong } in misses {
            let mut cells = Vec::new();
            for origin in
                [Origin { row, column: 0 }, Origin { row, column: 1 }].into_iter().chain(best_wrong)
            {
                let column = self.columns[origin.column];
                cells.push(
                    self.table
                        .with_row(origin.row, |_, cells| Ok(Cell::Text(cells[column].into())))?,
                );
            }
            cells.push(Cell::Text(rank.to_string()));
            rows.push(cells);
        }
        Ok(Section {
            title: "The worst searches".into(),
            note: String::new(),
            columns: ["Text", "Should find", "Found", "Rank of the right one"]
                .map(String::from)
                .into(),
            rows,
        })
    }
}
