//! Adds the gradients that training and the anchors need to one replica.

use std::collections::HashMap;

use whaam_ir::{
    Builder, DType, Dim, Graph, Origin, Phase, Program, Result, TensorType, ensure, error,
};
use whaam_train::{backpropagate, finite};

use super::program::Model;
use super::request::{GRADIENT, Request, Training};

/// What one replica computes, by name.
pub(super) struct Replica {
    pub graph: Graph,
    /// The position among the outputs of each tensor and gradient.
    pub outputs: HashMap<String, usize>,
    /// The weights that a gradient reaches.
    pub trained: Vec<String>,
    /// The model's slots that it overwrites, each with the position of the next value.
    pub updates: Vec<(usize, usize)>,
    /// The position of the truth value that stands for its effects and checks.
    pub effects: usize,
    /// The position of what automatic loss scaling counts.
    pub census: Option<usize>,
}

impl Replica {
    /// Adds the backward pass, and a last input for the loss scale.
    pub fn of(model: &Model<'_>, request: &Request) -> Result<Self> {
        let Program { graph, feeds, state, entries } = &model.program;
        let b = Builder::extending(graph.clone());
        let mut named: Vec<_> = model
            .outputs
            .iter()
            .cloned()
            .zip(entries[0].outputs.iter().map(|&own| b.val(own)))
            .collect();
        let (scale, mut trained, mut census) =
            (b.input(TensorType::new(DType::F32, [])), Vec::new(), None);
        let mut effects = b.val(entries[0].outputs[model.outputs.len()]);
        if let Some(training) = &request.training {
            let loss = named.iter().find(|own| own.0 == training.loss).map(|own| own.1);
            let loss = loss.ok_or_else(|| error!(Internal, "the loss was not imported"))?;
            let fits =
                loss.dtype().is_float() && whaam_ir::element_count(&loss.shape()) == Dim::ONE;
            ensure!(
                fits,
                Options,
                "the loss must be one float, but '{}' is {}",
                training.loss,
                loss.ty()
            );
            if request.checks_floats {
                effects = effects & finite(loss, "the loss").equal(loss).reshape(&[]);
            }
            let ports = feeds.iter().chain(state.iter().map(|slot| &slot.port));
            let mut wrt: Vec<_> = ports
                .map(|port| (&port.name, port.value))
                .filter(|own| !model.watched.contains_key(own.0))
                .collect();
            let is_anchored = |name: &str| {
                request.anchors.iter().any(|own| own.name.strip_prefix(GRADIENT) == Some(name))
            };
            let is_asked = |name: &String| is_anchored(name) || training.tracked.contains(name);
            wrt.retain(|own| model.trainable.contains(own.0) || is_asked(own.0));
            wrt.extend(model.watched.iter().map(|(name, &value)| (name, value)));
            wrt.sort_by_key(|own| own.1);
            let values: Vec<_> = wrt.iter().map(|own| b.val(own.1)).collect();
            let seed = if training.is_scaled() {
                scale.cast(loss.dtype())
            } else {
                b.scalar(loss.dtype(), 1.0)
            };
            let (mut tracked, gradients) =
                (Vec::new(), backpropagate(&b, &[(loss, seed.broadcast(&loss.shape()))], &values)?);
            b.set_origin(Origin::named("the gradients", Phase::Backward));
            for (((name, _), x), gradient) in wrt.into_iter().zip(values).zip(gradients) {
                ensure!(
                    x.dtype().is_float(),
                    Options,
                    "only floats have gradients, and '{name}' is {}",
                    x.ty()
                );
                trained.extend(
                    gradient.filter(|_| model.trainable.contains(name)).map(|_| name.clone()),
                );
                tracked.extend(gradient.filter(|_| training.tracked.contains(name)));
                named.push((
                    format!("{GRADIENT}{name}"),
                    gradient.unwrap_or_else(|| x.zeros_like()),
                ));
            }
            if let Some(scaling) = &training.automatic_scaling {
                let gradients = if training.tracked.is_empty() {
                    scaling.gradients(&b, &Vec::from_iter(named.iter().map(|own| own.1.id)))
                } else {
                    tracked
                };
                census = Some(scaling.census(&b, &gradients)?);
            }
        }
        let effects_at = named.len() + entries[0].updates.len();
        let outputs = named.iter().enumerate().map(|(at, own)| (own.0.clone(), at)).collect();
        let updates =
            entries[0].updates.iter().zip(named.len()..).map(|(own, at)| (own.slot, at)).collect();
        let next = entries[0].updates.iter().map(|own| b.val(own.value));
        let values: Vec<_> =
            named.iter().map(|own| own.1).chain(next).chain([effects]).chain(census).collect();
        let graph = b.finish(&values)?;
        let census = census.map(|_| values.len() - 1);
        Ok(Self {
            graph: graph.sliced(&graph.outputs),
            outputs,
            trained,
            updates,
            effects: effects_at,
            census,
        })
    }
}

impl Training {
    pub(super) fn is_scaled(&self) -> bool {
        self.automatic_scaling.is_some() || !self.optimizer.loss_scaling.is_always(1.0)
    }
}
