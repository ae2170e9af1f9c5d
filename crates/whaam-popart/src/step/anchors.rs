//! The outputs of a session's program, which are its anchors.
//!
//! An anchor is a name, and may stand for a tensor of the model, a gradient, a weight, or a tensor of the
//! optimiser. With several replicas, its output has a first axis for them.

use whaam_ir::{DType, Result, Val, ValueId, error};
use whaam_train::finite;

use super::Replicas;
use super::controls::Controls;
use super::state::{State, Updates};
use crate::request::{Anchor, Anchored, Request, names};

/// Where the anchors' values come from, besides the state.
pub(super) struct Anchors<'a, 'b> {
    pub request: &'a Request,
    pub replicas: &'a Replicas<'b>,
    pub controls: Controls<'b>,
    pub loss_scale: Val<'b>,
    /// The gradient accumulators with this micro-batch added. An anchor shows these, even when the end
    /// of a step stores zeros.
    pub accumulated: &'a Updates<'b>,
}

impl<'b> Anchors<'_, 'b> {
    /// Adds a slot for the total of each anchor that is summed over a run. Gives that slot, or `None`,
    /// for each anchor.
    pub fn declare_totals(
        &self,
        state: &mut State<'b>,
        updates: &Updates<'b>,
    ) -> Result<Vec<Option<usize>>> {
        let mut totals = Vec::new();
        for anchor in &self.request.anchors {
            let ty = self.of_all_replicas(anchor, state, updates)?.ty();
            totals.push(if anchor.is_summed {
                Some(state.add(&anchor.name, ty, None))
            } else {
                None
            });
        }
        Ok(totals)
    }

    /// The outputs of an entry that has these `updates`, to which the next `totals` are added.
    pub fn outputs(
        &self,
        state: &State<'b>,
        totals: &[Option<usize>],
        updates: &mut Updates<'b>,
    ) -> Result<Vec<ValueId>> {
        let mut outputs = Vec::new();
        for (anchor, &total) in self.request.anchors.iter().zip(totals) {
            let mut value = self.of_all_replicas(anchor, state, updates)?;
            if let Some(slot) = total {
                // Each run starts its sum afresh.
                value = self.controls.continues_run().select(state.read(slot), 0.0) + value;
                updates.insert(slot, value);
            }
            outputs.push(value.id);
        }
        Ok(outputs)
    }

    fn of_all_replicas(
        &self,
        anchor: &Anchor,
        state: &State<'b>,
        updates: &Updates<'b>,
    ) -> Result<Val<'b>> {
        let mut values = Vec::new();
        for replica in 0..self.request.replicas {
            let value = self.of_replica(anchor, replica, state, updates);
            let missing = || error!(Options, "there is no tensor '{}' to anchor", anchor.name);
            values.push(value.ok_or_else(missing)?);
        }
        let stacked = if let [only] = values[..] {
            only
        } else {
            let layers: Vec<_> = values.iter().map(|value| value.unsqueeze(0)).collect();
            self.loss_scale.builder.concat(&layers, 0)
        };

        // PopART's programs expect integers of 32 bits.
        Ok(match stacked.dtype() {
            DType::I64 => narrow_integers(stacked, DType::I32, &anchor.name),
            DType::U64 => narrow_integers(stacked, DType::U32, &anchor.name),
            dtype if dtype.is_float() && self.request.checks_floats => {
                finite(stacked, &format!("'{}'", anchor.name))
            }
            _ => stacked,
        })
    }

    fn of_replica(
        &self,
        anchor: &Anchor,
        replica: usize,
        state: &State<'b>,
        updates: &Updates<'b>,
    ) -> Option<Val<'b>> {
        let anchored = anchor.anchored();
        if let Anchored::Tensor(name) | Anchored::AddedByTraining(name) = anchored
            && let Some(slots) = state.by_name.get(name)
        {
            let slot = slots[replica];
            let next = self.accumulated.get(&slot).or(updates.get(&slot));
            return Some(next.copied().unwrap_or(state.read(slot)));
        }
        match anchored {
            Anchored::Tensor(name) => self.replicas.named_output(replica, name),
            Anchored::GradientOf(_) => self.replicas.named_output(replica, &anchor.name),
            Anchored::AddedByTraining(names::LOSS_SCALE) => Some(self.loss_scale),
            Anchored::AddedByTraining(_) => None,
        }
    }
}

/// `value` in the narrower `dtype`. The run fails if an element does not fit.
fn narrow_integers<'b>(value: Val<'b>, dtype: DType, anchor: &str) -> Val<'b> {
    let fits = value.cast(dtype).cast(value.dtype()).equal(value);
    value.cast(dtype).provided(fits, format!("the anchor '{anchor}' does not fit 32 bits"))
}
