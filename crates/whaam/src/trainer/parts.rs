//! Runs a padded batch of texts as several parts, each of texts of like length and with little padding.
//!
//! The parts' gradients add up to the batch's, and so do their losses, so a step means the same. But
//! padding costs almost no time, and the activations of only one part exist at once. This needs a second
//! copy of what trains, for the sums, and so is only done with LoRA.

use std::ops::Range;

use whaam_compile::{PlanInfo, SPLIT_BATCHES};
use whaam_ir::{IGNORED_LABEL, Tensor, TensorView};
use whaam_train::{EntryPoint, LabelKind, LossKind, REFERENCE_INPUT};

use crate::task::scores::LossSum;
use crate::tensor::{NamedTensor, as_feed};
use crate::{Device, Feed, Options, Result, Trainer};

/// The most tokens in a part, unless one text has more. With these, a matmul is near its full speed.
const MOST_TOKENS: usize = 512;
/// Each part reads all weights once more, which takes about as long as this many tokens.
const PART_COST: usize = 32;
/// Parts have a multiple of this length, so that they share plans.
const LENGTH_STEP: usize = 8;
const MASK_INPUT: &str = "attention_mask";

/// Whether a trainer with these settings cuts its batches into parts.
pub(super) fn splits_batches(loss: &LossKind, options: &Options) -> Result<bool> {
    // A memory limit has a search of its own, and a GPU wants all rows at once.
    Ok(options.passes()?.enabled(SPLIT_BATCHES)
        && loss.labels() == LabelKind::Tokens
        && options.lora.is_some()
        && options.train.is_empty()
        && options.device == Device::Cpu
        && options.memory_limit.is_none()
        && options.distributed.is_none())
}

/// Some rows of a batch, and how many of their first positions are kept.
#[derive(Debug, PartialEq)]
struct Part {
    rows: Vec<usize>,
    length: usize,
}

impl Trainer {
    /// The parts of `batch`, or none if it runs whole.
    pub(super) fn parts_of(&self, batch: &Feed<'_>) -> Result<Vec<Vec<NamedTensor>>> {
        let rows_per_example = if self.needs_reference() { 2 } else { 1 };
        let Some([rows, width]) = self.shape_to_split(batch) else { return Ok(Vec::new()) };
        if !rows.is_multiple_of(rows_per_example) {
            return Ok(Vec::new());
        }
        let lengths = self.lengths(batch, [rows, width]);
        let parts = cheapest_parts(&lengths, rows_per_example);
        if matches!(&parts[..], [only] if only.length == width) {
            return Ok(Vec::new());
        }

        let mut batches = Vec::new();
        for part in &parts {
            let mut tensors = Vec::new();
            for (name, tensor) in batch {
                tensors.push(NamedTensor::new(*name, part.take_from(&tensor.0)?));
            }
            batches.push(tensors);
        }
        Ok(batches)
    }

    /// The shape that all of `batch` has, if it holds nothing but a number for each token of each row.
    fn shape_to_split(&self, batch: &Feed<'_>) -> Option<[usize; 2]> {
        if !self.feeds.splits_batches {
            return None;
        }
        let ports = &self.engine.program().feeds;
        let shape: [usize; 2] = batch.first()?.1.0.shape().try_into().ok()?;
        for (name, tensor) in batch {
            let port = ports.iter().find(|port| port.name == *name)?;
            let is_open = port.ty.shape.iter().all(|dim| dim.size().is_none());
            let expected = if *name == REFERENCE_INPUT { &shape[..1] } else { &shape[..] };
            if !is_open || !tensor.0.dtype().is_plain() || tensor.0.shape() != expected {
                return None;
            }
        }
        (!shape.contains(&0)).then_some(shape)
    }

    /// The length of each row without the padding at its end, which is masked and has no label.
    /// Without a mask the labels alone tell, since no token of a language model sees later ones.
    fn lengths(&self, batch: &Feed<'_>, [rows, width]: [usize; 2]) -> Vec<usize> {
        let label_input = self.feeds.labels.as_ref().map(|labels| labels.port.name.as_str());
        let mut ends = Vec::new();
        for (name, tensor) in batch {
            let padding = match *name {
                MASK_INPUT => 0.0,
                name if Some(name) == label_input => IGNORED_LABEL as f64,
                _ => continue,
            };
            ends.resize(rows, 1);
            for (end, row) in ends.iter_mut().zip(tensor.0.floats().chunks(width)) {
                let last = row.iter().rposition(|&value| value != padding);
                *end = last.map_or(0, |last| last + 1).max(*end);
            }
        }
        ends.resize(rows, width);
        ends.into_iter().map(|end: usize| end.next_multiple_of(LENGTH_STEP).min(width)).collect()
    }

    /// Runs `entry`, which changes the state, on `batch` or on its parts. A failure changes nothing.
    pub(super) fn run_step(
        &self,
        entry: EntryPoint,
        batch: &Feed<'_>,
        lr_factor: f64,
        mut profile: Option<&mut PlanInfo>,
    ) -> Result<LossSum> {
        let mut run = |entry, batch: &Feed<'_>| -> Result<LossSum> {
            let mut plan = PlanInfo::default();
            let timed = profile.is_some().then_some(&mut plan);
            let results = self.with_feed(entry, batch, lr_factor, |entry, feed| {
                self.engine.run(entry, feed, timed)
            })?;
            if let Some(profile) = &mut profile {
                append(profile, plan);
            }
            Ok(LossSum::of_batch(&results))
        };
        let parts = self.parts_of(batch)?;
        if parts.is_empty() {
            return run(entry, batch);
        }

        let mut before = Vec::new();
        for update in &self.engine.program().entries[EntryPoint::Accumulate as usize].updates {
            before.push((update.slot, self.engine.read_state(update.slot)?));
        }
        let mut loss = LossSum::default();
        for (position, part) in parts.iter().enumerate() {
            match run(entry_of_part(entry, position, parts.len()), &as_feed(part)) {
                Ok(of_part) => loss.add(of_part),
                Err(error) => return self.engine.write_state(before).and(Err(error)),
            }
        }
        Ok(loss)
    }

    /// What [`run_step`](Self::run_step) would do to update the weights.
    pub(super) fn plan_step(&self, batch: &Feed<'_>) -> Result<PlanInfo> {
        let plan = |entry, batch: &Feed<'_>| {
            self.with_feed(entry, batch, 1.0, |entry, feed| self.engine.plan(entry, feed))
        };
        let parts = self.parts_of(batch)?;
        if parts.is_empty() {
            return plan(EntryPoint::Step, batch);
        }
        let mut whole = PlanInfo::default();
        for (position, part) in parts.iter().enumerate() {
            let entry = entry_of_part(EntryPoint::Step, position, parts.len());
            append(&mut whole, plan(entry, &as_feed(part))?);
        }
        Ok(whole)
    }
}

/// All parts but the last only add to the gradients.
fn entry_of_part(entry: EntryPoint, position: usize, count: usize) -> EntryPoint {
    if position + 1 == count { entry } else { EntryPoint::Accumulate }
}

fn append(whole: &mut PlanInfo, part: PlanInfo) {
    whole.state_bytes = part.state_bytes;
    whole.workspace_bytes = whole.workspace_bytes.max(part.workspace_bytes);
    whole.kernels.extend(part.kernels);
}

impl Part {
    /// This part of `tensor`, which has one element for each row, or one for each token.
    fn take_from(&self, tensor: &TensorView<'_>) -> Result<Tensor> {
        let mut shape = tensor.shape().to_vec();
        let row_size = tensor.bytes().len() / shape[0];
        shape[0] = self.rows.len();
        let mut kept_size = tensor.dtype().size();
        if let Some(width) = shape.get_mut(1) {
            *width = self.length;
            kept_size *= self.length;
        }

        let mut bytes = Vec::new();
        for row in &self.rows {
            bytes.extend_from_slice(&tensor.bytes()[row * row_size..][..kept_size]);
        }
        Tensor::from_bytes(tensor.dtype(), &shape, &bytes)
    }
}

/// The parts with the fewest tokens and the least [`PART_COST`] for rows of these `lengths`. The rows of
/// an example stay together. The longest come first.
fn cheapest_parts(lengths: &[usize], rows_per_example: usize) -> Vec<Part> {
    let rows_of = |example: usize| example * rows_per_example..(example + 1) * rows_per_example;
    let length_of = |example: usize| lengths[rows_of(example)].iter().copied().max().unwrap_or(1);
    let mut examples = Vec::from_iter(0..lengths.len() / rows_per_example);
    examples.sort_by_key(|&example| std::cmp::Reverse(length_of(example)));

    // From the end: the least cost of the examples from each on, and where their first part then ends.
    let count = examples.len();
    let mut least_cost = vec![0; count + 1];
    let mut part_end = vec![count; count];
    for start in (0..count).rev() {
        let tokens_each = length_of(examples[start]) * rows_per_example;
        let last_end = count.min(start + (MOST_TOKENS / tokens_each).max(1));
        let cost = |end: usize| PART_COST + (end - start) * tokens_each + least_cost[end];
        let end = (start + 1..=last_end).min_by_key(|&end| cost(end)).unwrap_or(count);
        least_cost[start] = cost(end);
        part_end[start] = end;
    }

    let mut parts = Vec::new();
    let mut taken: Range<usize> = 0..0;
    while taken.end < count {
        taken = taken.end..part_end[taken.end];
        let rows = examples[taken.clone()].iter().flat_map(|&example| rows_of(example)).collect();
        parts.push(Part { rows, length: length_of(examples[taken.start]) });
    }
    parts
}
