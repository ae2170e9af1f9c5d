//! No kernel of a training step allocates.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use support::{program, random, runtime};
use whaam_compile::{Engine, Passes};
use whaam_cpu::Isa;
use whaam_ir::{Activation, Builder, Composite, Op, StateSlot, Tensor, WindowAxis};
use whaam_train::{
    EntryPoint, HYPERPARAMETERS, Loss, LossKind, Optimizer, Rule, Updating, training_step,
};

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Counts what one step of a model with this many layers allocates.
fn allocations(layers: usize) -> usize {
    let mut rng = fastrand::Rng::with_seed(0);
    let tensors =
        [&[2, 3, 5, 4][..], &[3, 3, 3, 3], &[4, 4], &[4]].map(|shape| random(&mut rng, shape));
    let b = Builder::default();
    let [mut x, filter, matrix, scale] = tensors.each_ref().map(|tensor| b.input(tensor.ty()));
    let window =
        vec![WindowAxis { size: 3, stride: 1, dilation: 1, pads: (1.into(), 1.into()) }; 2];
    for _ in 0..layers {
        x = b
            .op(Op::Conv { window: window.clone(), groups: 1 }, &[x, filter])
            .apply(Activation::Gelu);
        x = x.apply(Composite::MaxPool(window.clone())).matmul(matrix).apply(Composite::Softmax)
            + x;
        x = b.op(Composite::LayerNorm { epsilon: 1e-5.into(), centred: true }, &[x, scale, scale]);
    }
    let mut model = program(&b.finish(&[x]).unwrap());
    let weights = model.feeds.drain(1..).zip(&tensors[1..]);
    model.state = weights
        .map(|(port, tensor)| StateSlot {
            port,
            initial: Some(tensor.clone()),
            layout_of: None,
            is_frozen: false,
        })
        .collect();
    model.entries[0].feeds.truncate(1);

    let kind = LossKind::CrossEntropy { axis: -1, weight: None, label_smoothing: 0.0 };
    let loss = Loss { output: "x".into(), labels: "labels".into(), kind };
    let adam = Optimizer::new(Rule::AdamW);
    let updating = Updating {
        groups: vec![adam.clone()],
        trainable: vec![(0, 0), (1, 0), (2, 0)],
        accumulates: false,
        clip_norm: Some(1.0),
    };
    let step = training_step(model, 1, &loss, &updating).unwrap();
    let engine = runtime(step.program, Isa::available()[0], 1, &Passes::default());
    let settings = Vec::from_iter(adam.hyperparameters(0.1));
    let settings = Tensor::from_floats(tensors[0].dtype(), &[settings.len()], settings).unwrap();
    let labels = Tensor::new(&[1_i64; 30], &[2, 3, 5]).unwrap();
    let feed =
        [("0", tensors[0].view()), ("labels", labels.view()), (HYPERPARAMETERS, settings.view())];
    let count = || {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        engine.run(EntryPoint::Step as usize, &feed, None).unwrap();
        ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    count();
    // The test harness may allocate on its own thread meanwhile.
    count().min(count())
}

/// What remains is the checking of the inputs, and the tensors that the caller gets.
#[test]
fn allocations_do_not_grow_with_the_model() {
    assert_eq!(allocations(1), allocations(6));
    assert!(allocations(1) < 40);
}
