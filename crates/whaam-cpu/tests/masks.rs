//! Attention under random formulas of a mask, against the reference interpreter on the dense mask.

mod support;

use fastrand::Rng;
use support::{TOLERANCE, assert_close, best_isa, run, runtime};
use whaam_compile::Passes;
use whaam_ir::{Builder, Combine, Composite, DType, Dim, Graph, Op, Span, Tensor, Val};
use whaam_selftest::{dims, graph_of, program, randoms};

const BATCH: usize = 2;
const QUERIES: usize = 7;
const KEYS: usize = 11;
const KEY_AXIS: usize = 3;

/// Draws the formulas that exporters build masks from.
struct Formulas<'b> {
    rng: Rng,
    builder: &'b Builder,
    /// Zeros and ones, for each example and for more keys than any formula asks for.
    padding: Val<'b>,
}

impl<'b> Formulas<'b> {
    /// Truth values that broadcast to the scores, if those had `key_count` keys.
    fn flags(&mut self, key_count: usize, depth: usize) -> Val<'b> {
        let shape = dims(&[BATCH, 1, QUERIES, key_count]);
        let keys = self.builder.positions(&shape, KEY_AXIS);
        let queries = self.builder.positions(&shape, 2) + Dim::from(self.rng.i64(-4..6));
        let padding = self.padding.narrow(KEY_AXIS, 0, key_count);
        match self.rng.usize(0..if depth == 0 { 10 } else { 17 }) {
            0 => keys.at_most(queries),
            1 => queries.less(keys),
            2 => (keys - queries).at_least(2.0),
            3 => (queries - keys).abs().at_most(3.0),
            4 => padding.greater(0.0),
            5 => queries.less(3.0),
            // Each example's queries start at another key.
            6 => keys.less(queries + padding.narrow(KEY_AXIS, 0, 1) * 2.0),
            7 => self.ids(0, key_count).equal(self.ids(1, QUERIES).transpose()),
            8 => self.ids(2, QUERIES).transpose().less(self.ids(0, key_count)),
            9 => self.ids(1, key_count).at_most(self.ids(0, QUERIES).transpose()),
            10 => self.flags(key_count, depth - 1) & self.flags(key_count, depth - 1),
            11 => self.flags(key_count, depth - 1) | self.flags(key_count, depth - 1),
            12 => !self.flags(key_count, depth - 1),
            13 => {
                let start = self.rng.usize(0..3);
                self.full_flags(key_count + 2, depth - 1).narrow(KEY_AXIS, start, key_count)
            }
            14 => {
                let first_len = self.rng.usize(0..=key_count);
                let lens = [first_len, key_count - first_len];
                let parts = lens.map(|len| self.full_flags(len, depth - 1));
                self.builder.concat(&parts, KEY_AXIS)
            }
            15 => {
                let span = Span::new(KEY_AXIS, key_count / 3, key_count / 2);
                let update = self.full_flags(key_count / 2, depth - 1);
                self.full_flags(key_count, depth - 1).update_slice(span, Combine::Replace, update)
            }
            // One key of a comparison stands for all.
            _ => self.full_flags(5, depth - 1).narrow(KEY_AXIS, self.rng.usize(0..5), 1),
        }
    }

    /// Small integers that depend on the data, along the axis of the keys.
    fn ids(&self, start: usize, count: usize) -> Val<'b> {
        self.padding.narrow(KEY_AXIS, start, count)
            + self.padding.narrow(KEY_AXIS, start + 1, count)
    }

    fn full_flags(&mut self, key_count: usize, depth: usize) -> Val<'b> {
        self.flags(key_count.max(1), depth)
            .broadcast(&dims(&[BATCH, 1, QUERIES, key_count.max(1)]))
            .narrow(KEY_AXIS, 0, key_count)
    }

    fn masked(&mut self, scores: Val<'b>) -> Val<'b> {
        let flags = self.flags(KEYS, 2);
        let fill = [-3.0, -1e4, f64::from(f32::MIN), f64::NEG_INFINITY][self.rng.usize(0..4)];
        let zero = self.builder.scalar(DType::F32, 0.0);
        // Adding a large number to a score would round it, and the kernel does that in another order.
        if self.rng.bool() || fill == -1e4 {
            flags.select(scores, fill)
        } else {
            scores + flags.select(zero, fill)
        }
    }
}

fn attention_with_a_random_mask(seed: u64, inputs: &[Tensor]) -> Graph {
    graph_of(inputs, |builder, inputs| {
        let &[q, k, v, padding] = inputs else { unreachable!() };
        let mut formulas = Formulas { rng: Rng::with_seed(seed), builder, padding };
        let mut scores = formulas.masked(q.matmul(k.transpose()) * 0.5);
        if seed.is_multiple_of(3) {
            let is_real = padding.narrow(KEY_AXIS, 0, KEYS).greater(0.0);
            scores = is_real.select(scores, f64::from(f32::MIN));
        }
        vec![scores.apply(Composite::GuardedSoftmax).matmul(v)]
    })
}

#[test]
fn zoned_masks_give_the_results_of_dense_ones() {
    const FORMULAS: u64 = 400;
    let mut inputs =
        randoms(&[&[BATCH, 2, QUERIES, 4], &[BATCH, 2, KEYS, 4], &[BATCH, 2, KEYS, 3]]);
    let mut rng = Rng::with_seed(1);
    let padding: Vec<_> = (0..BATCH * 2 * KEYS).map(|_| rng.i64(0..2)).collect();
    inputs.push(Tensor::new(&padding, &[BATCH, 1, 1, 2 * KEYS]).unwrap());

    let mut zoned_count = 0;
    for seed in 0..FORMULAS {
        let graph = attention_with_a_random_mask(seed, &inputs);
        let want = whaam_reference::run(&graph, &inputs).unwrap();
        let got = run(&runtime(program(&graph), best_isa(), 1, &Passes::default()), &inputs);
        assert_close(&got, &want, TOLERANCE, &format!("seed {seed}\n{graph}"));

        let prepared = Passes::default().prepare(program(&graph)).unwrap().graph;
        let is_zoned =
            |op: &Op| matches!(op, Op::Composite(Composite::Attention(form)) if form.zoned);
        zoned_count += u64::from(prepared.nodes().iter().any(|node| is_zoned(&node.op)));
    }
    // The others have no boundary, or too many.
    assert!(zoned_count > FORMULAS * 3 / 4, "only {zoned_count} masks were zoned");
}
