//! Collects encoded examples into columns, and counts what the user should know about them.

use std::collections::BTreeMap;
use std::sync::Arc;

use whaam_ir::{DType, IGNORED_LABEL, Result, Tensor, ensure};

use super::Tokens;
use super::encode::Example;
use super::preference::Pairs;
use super::recipe::Side;
use crate::{Array, BatchOptions, Column, Sequences};

#[derive(Default)]
pub(super) struct TokensBuilder {
    ids: Sequences,
    mask: Sequences,
    type_ids: Sequences,
    labels: Sequences,
    count: usize,
    truncated: usize,
    /// How many of the truncated examples have lost all their labels.
    emptied: usize,
    /// How many examples have each remark.
    remarks: BTreeMap<&'static str, usize>,
    pub shortest: Option<usize>,
    pub longest: usize,
}

/// How examples make up a batch.
#[derive(Clone, Copy)]
pub(super) struct Batching {
    pub padding_id: u32,
    pub padding_side: Side,
    /// Whether each example has pushed two texts.
    pub is_paired: bool,
    /// Stands for the tokens in a checkpoint, if they themselves change from day to day.
    pub digest: Option<u64>,
}

impl TokensBuilder {
    pub fn push(&mut self, mut example: Example) -> Result<()> {
        let len = example.ids.len();
        self.count += 1;
        self.shortest = Some(self.shortest.map_or(len, |shortest| shortest.min(len)));
        self.longest = self.longest.max(len);
        if example.is_truncated {
            self.truncated += 1;
            if example.labels.iter().all(|&label| label < 0) {
                self.emptied += 1;
            }
        }
        for remark in example.remarks {
            *self.remarks.entry(remark).or_default() += 1;
        }

        example.type_ids.resize(len, 0);
        self.ids.push(&example.ids)?;
        self.mask.push(&vec![1; len])?;
        self.type_ids.push(&example.type_ids)?;
        self.labels.push(&example.labels)
    }

    pub fn finish(self, max_length: usize, batching: Batching) -> Result<Tokens> {
        let Self { count, truncated, emptied, .. } = self;
        ensure!(
            emptied < count,
            Data,
            "every prompt is longer than {max_length} tokens; raise the largest length"
        );
        let noun = if batching.is_paired { "answers" } else { "examples" };
        let mut notes = Vec::new();
        if truncated > 0 {
            notes.push(format!(
                "{truncated} of {count} {noun} were truncated to {max_length} tokens"
            ));
        }
        if emptied > 0 {
            notes.push(format!("{emptied} of them have nothing left to learn"));
        }
        for (remark, affected) in self.remarks {
            notes.push(format!("{affected} of {count} {noun} {remark}"));
        }

        let column = |rows: Sequences, padding: i32| -> Result<Array> {
            let texts: Array =
                Arc::new(TokenColumn { padded_right: rows.finish(padding)?, batching });
            Ok(if batching.is_paired { Arc::new(Pairs(texts)) } else { texts })
        };
        Ok(Tokens {
            ids: column(self.ids, batching.padding_id as i32)?,
            mask: column(self.mask, 0)?,
            type_ids: column(self.type_ids, 0)?,
            labels: column(self.labels, IGNORED_LABEL as i32)?,
            notes,
        })
    }
}

/// Sequences that are padded on the tokenizer's side.
struct TokenColumn {
    padded_right: Array,
    batching: Batching,
}

impl Column for TokenColumn {
    fn dtype(&self) -> DType {
        self.padded_right.dtype()
    }

    fn shape(&self) -> Vec<usize> {
        self.padded_right.shape()
    }

    fn digest(&self) -> u64 {
        self.batching.digest.unwrap_or_else(|| self.padded_right.digest())
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let mut batch = self.padded_right.take(rows, options)?;
        if self.batching.padding_side == Side::Left {
            let width = batch.shape()[1];
            let size = self.dtype().size();
            for (bytes, &row) in batch.bytes_mut()?.chunks_mut((width * size).max(1)).zip(rows) {
                bytes.rotate_left(self.length(row)?.unwrap_or(width) * size);
            }
        }
        Ok(batch)
    }

    fn length(&self, row: usize) -> Result<Option<usize>> {
        self.padded_right.length(row)
    }
}
