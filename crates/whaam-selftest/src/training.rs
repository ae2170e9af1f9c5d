//! Small models, trained for a few steps.

use fastrand::Rng;
use whaam_compile::{MemoryBudget, Passes};
use whaam_ir::{
    Activation, Attention, Composite, DType, Graph, Op, Program, Result, Tensor, WindowAxis,
};
use whaam_runtime::{Engine, ReferenceBackend, Runtime};
use whaam_train::{
    EntryPoint, HYPERPARAMETERS, Loss, LossKind, Optimizer, Rule, StepSettings, TrainableWeight,
    training_step,
};

use crate::{Open, TOLERANCE, compare, dims, graph_of, integers, program_with_state, randoms};

/// A graph that gives logits, then a batch and its weights.
pub type Model = (Graph, Vec<Tensor>);

/// Convolutions, pools, products and norms.
pub fn images(layers: usize) -> Model {
    let tensors = randoms(&[&[2, 3, 5, 4], &[3, 3, 3, 3], &[4, 4], &[4]]);
    let window =
        vec![WindowAxis { size: 3, stride: 1, dilation: 1, pads: whaam_ir::Pads::new(1, 1) }; 2];
    let graph = graph_of(&tensors, |b, v| {
        let mut x = v[0];
        for _ in 0..layers {
            x = (b.op(Op::Conv { window: window.clone(), groups: 1 }, &[x, v[1]]) * 0.2)
                .apply(Activation::Gelu);
            x = x.apply(Composite::MaxPool(window.clone())).matmul(v[2]).apply(Composite::Softmax)
                + x;
            x = b
                .op(Composite::LayerNorm { epsilon: 1e-5.into(), centred: true }, &[x, v[3], v[3]]);
        }
        vec![x]
    });
    (graph, tensors)
}

/// Embeddings, attention, a recurrent layer and a head that is tied to the embeddings.
pub fn tokens() -> Model {
    let ids = integers(&mut Rng::with_seed(12), &[3, 7], 0..11);
    let tensors = [vec![ids], randoms(&[&[11, 8], &[8, 8], &[8, 32], &[32, 8], &[3, 8]])].concat();
    let graph = graph_of(&tensors, |b, v| {
        let x = v[1].gather(0, v[0]);
        let [q, k] =
            [x.matmul(v[2]), x].map(|x| x.reshape(&dims(&[3, 7, 2, 4])).permute(&[0, 2, 1, 3]));
        let form = Attention { scale: 0.1.into(), guarded: false };
        let mask = b.scalar(DType::F32, 0.0).broadcast(&dims(&[3, 2, 7, 7]));
        let mixed = b.op(Composite::Attention(form), &[q, k, k, mask]);
        let steps = mixed.permute(&[2, 0, 1, 3]).reshape(&dims(&[7, 3, 8])).matmul(v[3]) * 0.2;
        vec![b.op(Composite::Lstm, &[steps, v[4] * 0.2, v[5], v[5]]).matmul(v[1].transpose())]
    });
    (graph, tensors)
}

/// A training step, and what it is fed.
pub struct Run {
    /// The step.
    pub program: Program,
    feeds: [Tensor; 3],
}

impl Run {
    /// Trains all weights of a model towards random labels, with clipped gradients.
    pub fn new((graph, tensors): Model, rule: Rule) -> Result<Self> {
        let (shape, optimizer) = (graph.ty(graph.outputs[0]).sizes()?, Optimizer::new(rule));
        let labels = integers(
            &mut Rng::with_seed(13),
            &shape[..shape.len() - 1],
            0..shape[shape.len() - 1] as i64,
        );
        let settings = Vec::from_iter(optimizer.hyperparameters(0.01));
        let kind = LossKind::CROSS_ENTROPY;
        let loss = Loss { output: "logits".into(), labels: "labels".into(), kind };
        let trainable =
            (1..tensors.len()).map(|input| TrainableWeight { slot: input - 1, group: 0 }).collect();
        let step = StepSettings {
            loss,
            model_inputs: 1,
            groups: vec![optimizer],
            trainable,
            accumulates: false,
            clip_norm: Some(1.0),
        };
        Ok(Self {
            program: training_step(program_with_state(&graph, &tensors[1..]), &step)?.program,
            feeds: [
                tensors[0].clone(),
                labels,
                Tensor::from_floats(DType::F32, &[settings.len()], settings)?,
            ],
        })
    }

    /// Takes one step.
    pub fn step(&self, engine: &dyn Engine) -> Result<Vec<Tensor>> {
        let feeds =
            [0, 1, 2].map(|at| (["0", "labels", HYPERPARAMETERS][at], self.feeds[at].view()));
        engine.run(EntryPoint::Step as usize, &feeds, None)
    }

    /// Compares the losses of a few steps, and the state after them, with the reference's.
    pub(crate) fn check(&self, open: Open<'_>) -> Result<()> {
        let results = |engine: &dyn Engine| {
            let losses = (0..4).map(|_| self.step(engine)).collect::<Result<Vec<_>>>()?.concat();
            let state = (0..engine.program().state.len()).map(|slot| engine.read_state(slot));
            losses.into_iter().map(Ok).chain(state).collect::<Result<Vec<_>>>()
        };
        let plain = Passes::none().prepare(self.program.clone())?;
        let want = results(&Runtime::new(
            ReferenceBackend,
            plain,
            Passes::none(),
            MemoryBudget::default(),
        )?)?;
        // An adaptive rule divides by small gradients, and so by their rounding errors.
        compare(&results(&*open(self.program.clone())?)?, &want, 10.0 * TOLERANCE)
    }
}
