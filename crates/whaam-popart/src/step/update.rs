//! From the replicas' gradients to the next weights.
//!
//! The gradients of the replicas that share a weight are summed, accumulated over the micro-batches of a
//! step, freed of the loss scale, clipped, and then given to the optimiser. Gradients in f16 are widened
//! to f32 first, and all results are rounded once, when they are stored.

use std::collections::{BTreeMap, HashMap};

use whaam_ir::{Binary, DType, Dim, Result, TensorType, Val, ensure};

use super::rounding::round_stochastically;
use super::state::{State, Updates};
use crate::optimizer::NormClip;
use crate::optimizer::formulas::WeightUpdate;
use crate::request::{GradientReduction, Training, names};

/// A weight that trains, and its gradient in each replica.
pub(super) struct ReplicaGradients<'a, 'b> {
    pub weight: &'a str,
    pub gradients: Vec<Val<'b>>,
}

/// The gradient of each slot that holds a weight.
type SlotGradients<'b> = BTreeMap<usize, Val<'b>>;

/// What training does to the state in a micro-batch.
#[derive(Default)]
pub(super) struct TrainingUpdates<'b> {
    /// If more micro-batches of the step follow: the accumulators, with this one added.
    pub within_step: Updates<'b>,
    /// If it ends the step: the next weights and optimiser state, and zeros for the accumulators.
    pub at_step_end: Updates<'b>,
    /// With automatic loss scaling, whether all gradients are finite. If not, the step is skipped.
    pub is_finite: Option<Val<'b>>,
}

/// Builds the [`TrainingUpdates`], and adds the state that they need.
pub(super) struct Updater<'a, 'b> {
    pub training: &'a Training,
    pub state: &'a mut State<'b>,
    /// How many micro-batches of this step came before.
    pub position: Val<'b>,
    /// The optimiser's input vector.
    pub optimizer_numbers: Val<'b>,
    /// `None` if it is always 1.
    pub loss_scale: Option<Val<'b>>,
    /// If rounding is stochastic, a key that differs for each seed and micro-batch.
    pub rounding_key: Option<Val<'b>>,
}

impl<'b> Updater<'_, 'b> {
    pub fn build(mut self, weights: &[ReplicaGradients<'_, 'b>]) -> Result<TrainingUpdates<'b>> {
        let mut updates = TrainingUpdates::default();
        let mut gradients = self.sum_over_replicas(weights);
        for (&slot, gradient) in &mut gradients {
            *gradient = self.gradient_of_step(slot, *gradient, &mut updates)?;
        }
        if self.training.automatic_scaling.is_some() {
            updates.is_finite = all_finite(&gradients);
        }
        for clip in &self.training.optimizer.structure.clips {
            gradients = self.clip(clip, &gradients)?;
        }
        for (slot, gradient) in gradients {
            self.update_weight(slot, gradient, &mut updates)?;
        }
        Ok(updates)
    }

    fn sum_over_replicas(&self, weights: &[ReplicaGradients<'_, 'b>]) -> SlotGradients<'b> {
        let mut sums = SlotGradients::new();
        for ReplicaGradients { weight, gradients } in weights {
            for (&slot, gradient) in self.state.by_name[*weight].iter().zip(gradients) {
                let gradient = gradient.widened();
                sums.entry(slot).and_modify(|sum| *sum = *sum + gradient).or_insert(gradient);
            }
        }
        sums
    }

    /// The gradient of the whole step, should it end with this micro-batch, without the loss scale.
    /// `gradient` is this micro-batch's, summed over the replicas.
    fn gradient_of_step(
        &mut self,
        weight_slot: usize,
        mut gradient: Val<'b>,
        updates: &mut TrainingUpdates<'b>,
    ) -> Result<Val<'b>> {
        let Training { reduction, accumulation, .. } = *self.training;
        let replica_slots = &self.state.by_name[self.state.name(weight_slot)];
        let sharing_replicas = replica_slots.iter().filter(|&&slot| slot == weight_slot).count();
        // What `gradient` must still be divided by.
        let mut divisor = if reduction == GradientReduction::Sum { 1 } else { sharing_replicas };

        if accumulation > 1 {
            let weight_dtype = self.state.read(weight_slot).dtype();
            let dtype = self.training.optimizer.structure.accumulator_dtype(weight_dtype)?;
            let ty = TensorType::new(dtype, gradient.shape());
            let slot = self.state.add_for_weight(weight_slot, names::ACCUMULATOR, ty, None);
            let so_far = self.state.read(slot).cast(gradient.dtype());
            match reduction {
                GradientReduction::Sum => gradient = so_far + gradient,
                GradientReduction::Mean => {
                    gradient = so_far + gradient;
                    divisor *= accumulation;
                }
                GradientReduction::RunningMean => {
                    let deviation = gradient / divisor as f64 - so_far;
                    gradient = so_far + deviation / (self.position + 1.0).cast(gradient.dtype());
                    divisor = 1;
                }
            }
            updates.within_step.insert(slot, self.round_for(slot, gradient));
            updates.at_step_end.insert(slot, self.state.read(slot).zeros_like());
        }

        Ok(match self.loss_scale {
            Some(scale) => gradient / (scale * divisor as f64).cast(gradient.dtype()),
            None if divisor > 1 => gradient / divisor as f64,
            None => gradient,
        })
    }

    /// Scales the gradients of the clip's weights down until their joint norm is within its bound.
    fn clip(&self, clip: &NormClip, gradients: &SlotGradients<'b>) -> Result<SlotGradients<'b>> {
        // The slots of one weight are neighbours.
        let mut trained: Vec<_> =
            gradients.keys().map(|&slot| self.state.name(slot).to_owned()).collect();
        trained.dedup();
        let weights = clip.weights.as_ref().unwrap_or(&trained);
        for name in weights {
            ensure!(
                trained.contains(name),
                Options,
                "cannot clip the gradient of '{name}', which is no weight that trains"
            );
        }
        ensure!(clip.max_norm > 0.0, Options, "the largest norm must be above 0");

        // Replicas whose weights differ have different norms. A slot that several of them share must
        // have one gradient, so the first of them decides, by being visited last.
        let mut clipped = gradients.clone();
        let mut factors = HashMap::new();
        for name in weights {
            for (replica, slot) in self.state.by_name[name].iter().enumerate().rev() {
                let factor = factors.entry(replica).or_insert_with(|| {
                    let slots = weights.iter().map(|name| self.state.by_name[name][replica]);
                    let seen: Vec<_> = slots.map(|slot| gradients[&slot]).collect();
                    clip.max_norm / joint_norm(&seen).max(clip.max_norm)
                });
                clipped.insert(*slot, gradients[slot] * factor.cast(gradients[slot].dtype()));
            }
        }
        Ok(clipped)
    }

    /// Adds the optimiser's state for one weight, and the next values of both.
    fn update_weight(
        &mut self,
        weight_slot: usize,
        gradient: Val<'b>,
        updates: &mut TrainingUpdates<'b>,
    ) -> Result<()> {
        // The formulas are computed in the gradient's type.
        let dtype = gradient.dtype();
        let update = WeightUpdate::new(
            &self.training.optimizer,
            self.state.name(weight_slot),
            self.optimizer_numbers,
            self.loss_scale.unwrap_or_else(|| gradient.builder.scalar(DType::F32, 1.0)),
            dtype,
        );
        let mut slots = vec![weight_slot];
        for tensor in update.state_tensors(&self.state.read(weight_slot).ty())? {
            slots.push(self.state.add_for_weight(
                weight_slot,
                tensor.prefix,
                tensor.ty,
                tensor.initial,
            ));
        }

        let current: Vec<_> = slots.iter().map(|&slot| self.state.read(slot).cast(dtype)).collect();
        let next = update.apply(current[0], &current[1..], gradient);
        for (index, slot) in slots.into_iter().enumerate() {
            let value = match updates.is_finite {
                Some(is_finite) => is_finite.select(next[index], current[index]),
                None => next[index],
            };
            updates.at_step_end.insert(slot, self.round_for(slot, value));
        }
        Ok(())
    }

    /// `value` in the type of `slot`.
    fn round_for(&self, slot: usize, value: Val<'b>) -> Val<'b> {
        match (self.state.read(slot).dtype(), self.rounding_key) {
            (DType::F16, Some(key)) => {
                let slot_key = key.binary(Binary::Philox, Dim::from(slot));
                let key = slot_key.binary(Binary::Philox, self.position.cast(DType::I64));
                round_stochastically(value.cast(DType::F32), key)
            }
            (dtype, _) => value.cast(dtype),
        }
    }
}

/// Whether all elements are finite. `None` if there are no gradients.
fn all_finite<'b>(gradients: &SlotGradients<'b>) -> Option<Val<'b>> {
    // Zero times an infinity or a NaN is NaN, and a sum of the other products cannot overflow.
    let zeros = gradients.values().map(|&gradient| (gradient * 0.0).sum_to(&[]).cast(DType::F32));
    Some(zeros.reduce(|sum, term| sum + term)?.equal(0.0))
}

/// The L2 norm of all elements of one or more tensors, in f32.
fn joint_norm<'b>(tensors: &[Val<'b>]) -> Val<'b> {
    let sum_of_squares = |x: Val<'b>| (x * x).sum_to(&[]).cast(DType::F32);
    let mut total = sum_of_squares(tensors[0]);
    for &tensor in &tensors[1..] {
        total = total + sum_of_squares(tensor);
    }
    total.sqrt()
}
