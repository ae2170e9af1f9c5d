//! From the replicas' gradients to the next weights.

use std::collections::{BTreeMap, HashMap};

use whaam_ir::{Binary, DType, Dim, Result, Tensor, TensorType, Val, ensure};

use super::precision::rounded_stochastically;
use super::request::{ACCUMULATOR, Combination, Training};
use super::state::{State, Updates};
use super::update::Update;

/// The gradient of each slot of a weight.
type Gradients<'b> = BTreeMap<usize, Val<'b>>;

/// The scalars of one micro-batch.
#[derive(Clone, Copy)]
pub(super) struct Scalars<'b> {
    /// How many micro-batches have accumulated before.
    pub position: Val<'b>,
    pub hyperparameters: Val<'b>,
    /// `None` if it is always 1.
    pub loss_scale: Option<Val<'b>>,
    /// Differs for each seed and update, if rounding is stochastic.
    pub key: Option<Val<'b>>,
}

/// What a micro-batch does to the state.
#[derive(Default)]
pub(super) struct Outcome<'b> {
    /// The accumulators with this micro-batch in them.
    pub accumulated: Updates<'b>,
    /// What the last micro-batch of a step does.
    pub updated: Updates<'b>,
    /// Whether the gradients were finite. If that is known, others change no weight.
    pub is_finite: Option<Val<'b>>,
}

impl<'b> Scalars<'b> {
    /// `value` in the type of `slot`.
    fn stored(&self, state: &State<'b>, slot: usize, value: Val<'b>) -> Val<'b> {
        match (state.read(slot).dtype(), self.key) {
            (DType::F16, Some(key)) => {
                let key = key
                    .binary(Binary::Philox, Dim::from(slot))
                    .binary(Binary::Philox, self.position.cast(DType::I64));
                rounded_stochastically(value.cast(DType::F32), key)
            }
            (dtype, _) => value.cast(dtype),
        }
    }
}

fn squared_norm(x: Val<'_>) -> Val<'_> {
    (x * x).sum_to(&[]).cast(DType::F32)
}

impl Training {
    /// `each` has the weights that train, with the gradient of each replica.
    pub(super) fn advance<'b>(
        &self,
        state: &mut State<'b>,
        scalars: Scalars<'b>,
        each: &[(&str, Vec<Val<'b>>)],
    ) -> Result<Outcome<'b>> {
        let (mut outcome, mut gradients) = (Outcome::default(), Gradients::new());
        for (name, own) in each {
            let slots = state.named[*name].clone();
            for (&slot, gradient) in slots.iter().zip(own) {
                gradients
                    .entry(slot)
                    .and_modify(|sum| *sum = *sum + gradient.widened())
                    .or_insert(gradient.widened());
            }
        }
        for (&slot, gradient) in &mut gradients {
            *gradient = self.combined(state, scalars, (slot, *gradient), &mut outcome)?;
        }
        if self.automatic_scaling.is_some() {
            let zeros = gradients.values().map(|&g| (g * 0.0).sum_to(&[]).cast(DType::F32));
            outcome.is_finite = zeros.reduce(|sum, term| sum + term).map(|sum| sum.equal(0.0));
        }
        for (slot, gradient) in self.clipped(state, gradients)? {
            self.update(state, scalars, (slot, gradient), &mut outcome)?;
        }
        Ok(outcome)
    }

    /// The gradient of a whole step without the loss scale, from the replicas' sum for one micro-batch.
    fn combined<'b>(
        &self,
        state: &mut State<'b>,
        scalars: Scalars<'b>,
        (weight, mut g): (usize, Val<'b>),
        outcome: &mut Outcome<'b>,
    ) -> Result<Val<'b>> {
        let sharing =
            state.named[&state.slots[weight].port.name].iter().filter(|&&own| own == weight);
        let mut count = if self.combination == Combination::Sum { 1 } else { sharing.count() };
        if self.accumulation > 1 {
            let dtype = self.optimizer.form.dtype(0, state.read(weight).dtype())?;
            let slot =
                state.add_beside(weight, ACCUMULATOR, TensorType::new(dtype, g.shape()), None);
            let before = state.read(slot).cast(g.dtype());
            (g, count) = match self.combination {
                Combination::Sum => (before + g, 1),
                Combination::Mean => (before + g, count * self.accumulation),
                Combination::RunningMean => (
                    before + (g / count as f64 - before) / (scalars.position + 1.0).cast(g.dtype()),
                    1,
                ),
            };
            outcome.accumulated.insert(slot, scalars.stored(state, slot, g));
            outcome.updated.insert(slot, state.read(slot).zeros_like());
        }
        Ok(match scalars.loss_scale {
            Some(scale) => g / (scale * count as f64).cast(g.dtype()),
            None if count > 1 => g / count as f64,
            None => g,
        })
    }

    /// A weight that replicas share is clipped as the first of them sees its group.
    fn clipped<'b>(
        &self,
        state: &State<'b>,
        mut gradients: Gradients<'b>,
    ) -> Result<Gradients<'b>> {
        let mut all: Vec<_> =
            gradients.keys().map(|&slot| state.slots[slot].port.name.clone()).collect();
        all.dedup();
        for clip in &self.optimizer.form.clips {
            let names = clip.weights.as_ref().unwrap_or(&all);
            if let Some(name) = names.iter().find(|name| !all.contains(name)) {
                whaam_ir::bail!(
                    Options,
                    "cannot clip the gradient of '{name}', which is no weight that trains"
                );
            }
            ensure!(clip.largest > 0.0, Options, "the largest norm must be above 0");
            let (before, mut factors) = (gradients.clone(), HashMap::new());
            for slots in names.iter().map(|name| &state.named[name]) {
                for (replica, slot) in slots.iter().enumerate().rev() {
                    let factor = factors.entry(replica).or_insert_with(|| {
                        let squares = names
                            .iter()
                            .map(|name| squared_norm(before[&state.named[name][replica]]));
                        let norm = squares.reduce(|sum, term| sum + term).map(Val::sqrt);
                        norm.map(|norm| clip.largest / norm.max(clip.largest))
                    });
                    gradients.extend(
                        factor.map(|own| (*slot, before[slot] * own.cast(before[slot].dtype()))),
                    );
                }
            }
        }
        Ok(gradients)
    }

    fn update<'b>(
        &self,
        state: &mut State<'b>,
        scalars: Scalars<'b>,
        (weight, g): (usize, Val<'b>),
        outcome: &mut Outcome<'b>,
    ) -> Result<()> {
        let (name, ty) = (state.slots[weight].port.name.clone(), state.read(weight).ty());
        let loss_scale = scalars.loss_scale.unwrap_or_else(|| g.builder.scalar(DType::F32, 1.0));
        let (update, mut slots) = (
            Update::new(&self.optimizer, &name, scalars.hyperparameters, loss_scale),
            vec![weight],
        );
        for kept in update.kept(ty.dtype)? {
            let own = kept
                .dtype
                .map_or(TensorType::new(DType::F32, []), |dtype| TensorType::new(dtype, g.shape()));
            let ones = |shape: Vec<usize>| {
                Tensor::from_floats(
                    own.dtype,
                    &shape,
                    std::iter::repeat_n(1.0, shape.iter().product()),
                )
            };
            let initial = kept.starts_at_one.then(|| own.sizes().and_then(ones)).transpose()?;
            slots.push(state.add_beside(weight, kept.prefix, own, initial));
        }
        let current: Vec<_> = slots.iter().map(|&slot| state.read(slot).cast(g.dtype())).collect();
        for ((&slot, next), before) in slots.iter().zip(update.apply(&current, g)).zip(current) {
            let next = outcome.is_finite.map_or(next, |is_finite| is_finite.select(next, before));
            outcome.updated.insert(slot, scalars.stored(state, slot, next));
        }
        Ok(())
    }
}
