//! Two small models, trained for a few steps on a back end and on the reference.
//!
//! This covers what single kernels cannot: the compiler's passes, weights that stay in a kernel's
//! layout from step to step, and optimiser updates that are fused into other kernels.

use fastrand::Rng;
use whaam_compile::{MemoryBudget, Passes};
use whaam_ir::{Activation, Attention, Composite, DType, Graph, Op, Program, Result, Tensor, Val};
use whaam_runtime::{Engine, ReferenceBackend, Runtime};
use whaam_train::{
    EntryPoint, HYPERPARAMETERS, Loss, LossKind, Optimizer, Rule, StepSettings, TrainableWeight,
    training_step,
};

use crate::values::{random_integers, square_window};
use crate::{Open, TOLERANCE, compare, dims, graph_of, program_with_state, randoms};

const STEPS: usize = 4;
const LEARNING_RATE: f64 = 0.01;
/// The name under which the labels are fed.
const LABELS: &str = "labels";

/// A graph that gives logits, and a tensor for each of its inputs: a batch, and then the weights.
pub type Model = (Graph, Vec<Tensor>);

/// Layers of a convolution, a pool, a matmul and a norm, which all share their weights.
pub fn images(layers: usize) -> Model {
    let tensors = randoms(&[&[2, 3, 5, 4], &[3, 3, 3, 3], &[4, 4], &[4]]);
    let graph = graph_of(&tensors, |_, inputs| {
        let &[mut x, filters, matrix, norm_weight] = inputs else { unreachable!() };
        for _ in 0..layers {
            x = image_layer(x, filters, matrix, norm_weight);
        }
        vec![x]
    });
    (graph, tensors)
}

fn image_layer<'b>(x: Val<'b>, filters: Val<'b>, matrix: Val<'b>, norm_weight: Val<'b>) -> Val<'b> {
    let builder = x.builder;
    let window = square_window(3, 1);
    let convolved = builder.op(Op::Conv { window: window.clone(), groups: 1 }, &[x, filters]);
    let activated = (convolved * 0.2).apply(Activation::Gelu);
    let pooled = activated.apply(Composite::MaxPool(window));
    let residual = pooled.matmul(matrix).apply(Composite::Softmax) + activated;
    let norm = Composite::LayerNorm { epsilon: 1e-5.into(), centred: true };
    builder.op(norm, &[residual, norm_weight, norm_weight])
}

/// Embeddings, attention, an LSTM and an output layer that is tied to the embeddings.
///
/// The batch is 3 sequences of 7 tokens from a vocabulary of 11. The width is 8, in 2 heads of 4.
pub fn tokens() -> Model {
    let mut tensors = vec![random_integers(&mut Rng::with_seed(12), &[3, 7], 0..11)];
    tensors.extend(randoms(&[&[11, 8], &[8, 8], &[8, 32], &[32, 8], &[3, 8]]));
    let graph = graph_of(&tensors, |builder, inputs| {
        let &[ids, embeddings, query_weight, gate_weight, recurrence, first_state] = inputs else {
            unreachable!()
        };
        let embedded = embeddings.gather(0, ids);
        let [queries, keys] = [embedded.matmul(query_weight), embedded]
            .map(|x| x.reshape(&dims(&[3, 7, 2, 4])).permute(&[0, 2, 1, 3]));
        let mask = builder.scalar(DType::F32, 0.0).broadcast(&dims(&[3, 2, 7, 7]));
        let attention = Composite::Attention(Attention::new(0.1, false));
        let attended = builder.op(attention, &[queries, keys, keys, mask]);

        let time_first = attended.permute(&[2, 0, 1, 3]).reshape(&dims(&[7, 3, 8]));
        let gates = time_first.matmul(gate_weight) * 0.2;
        let states =
            builder.op(Composite::Lstm, &[gates, recurrence * 0.2, first_state, first_state]);
        vec![states.matmul(embeddings.transpose())]
    });
    (graph, tensors)
}

/// A training step, and what it is fed.
pub struct Run {
    /// The step.
    pub program: Program,
    batch: Tensor,
    labels: Tensor,
    hyperparameters: Tensor,
}

impl Run {
    /// Trains all weights of a model towards random labels, with clipped gradients.
    pub fn new((graph, mut tensors): Model, rule: Rule) -> Result<Self> {
        let batch = tensors.remove(0);
        let weights = tensors;

        let mut labels_shape = graph.ty(graph.outputs[0]).sizes()?;
        let classes = labels_shape.pop().expect("logits have an axis of classes");
        let labels = random_integers(&mut Rng::with_seed(13), &labels_shape, 0..classes as i64);

        let optimizer = Optimizer::new(rule);
        let values = Vec::from_iter(optimizer.hyperparameters(LEARNING_RATE));
        let hyperparameters = Tensor::from_floats(DType::F32, &[values.len()], values)?;

        let kind = LossKind::CROSS_ENTROPY;
        let settings = StepSettings {
            loss: Loss { output: "logits".into(), labels: LABELS.into(), kind },
            model_inputs: 1,
            replaced_inputs: Vec::new(),
            has_teacher: false,
            groups: vec![optimizer],
            trainable: (0..weights.len()).map(|slot| TrainableWeight { slot, group: 0 }).collect(),
            accumulates: false,
            clip_norm: Some(1.0),
        };
        let program = training_step(program_with_state(&graph, &weights), &settings)?.program;
        Ok(Self { program, batch, labels, hyperparameters })
    }

    /// Takes one step.
    pub fn step(&self, engine: &dyn Engine) -> Result<Vec<Tensor>> {
        let feeds = [
            ("0", self.batch.view()),
            (LABELS, self.labels.view()),
            (HYPERPARAMETERS, self.hyperparameters.view()),
        ];
        engine.run(EntryPoint::Step as usize, &feeds, None)
    }

    /// Compares a few steps on the back end with the same steps on the reference, without any passes.
    pub(crate) fn check(&self, open: Open<'_>) -> Result<()> {
        let unoptimized = Passes::none().prepare(self.program.clone())?;
        let reference =
            Runtime::new(ReferenceBackend, unoptimized, Passes::none(), MemoryBudget::default())?;
        let expected = self.train(&reference)?;
        let found = self.train(&*open(self.program.clone())?)?;
        // An adaptive rule divides by small gradients, and so magnifies their rounding errors.
        compare(&found, &expected, 10.0 * TOLERANCE)
    }

    /// The results of each step, and then the whole state after the last.
    fn train(&self, engine: &dyn Engine) -> Result<Vec<Tensor>> {
        let mut results = Vec::new();
        for _ in 0..STEPS {
            results.extend(self.step(engine)?);
        }
        for slot in 0..engine.program().state.len() {
            results.push(engine.read_state(slot)?);
        }
        Ok(results)
    }
}
