//! Random programs against the reference.
//!
//! `WHAAM_PROGRAMS=100000 cargo test --release --test random_programs` is a long run.

mod support;

use support::{assert_close, runtime};
use whaam_compile::{Backend, Layout, MemoryStrategy, Passes, Recompute, Schedule, State};
use whaam_cpu::{CpuBackend, Isa};
use whaam_ir::Tensor;
use whaam_selftest::programs::{FEEDS, check, generate, tolerance, with_variables};

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("WHAAM_PROGRAMS").map_or(250, |count| count.parse().unwrap())
}

#[test]
fn compiled_programs_equal_the_reference_run_after_run() {
    for seed in seeds() {
        for passes in [Passes::default(), Passes::none()] {
            check(seed, &|program| Ok(Box::new(runtime(program, Isa::available()[0], 1, &passes))))
                .unwrap_or_else(|error| panic!("{error}\nseed {seed}\n{}", generate(seed).0));
        }
    }
}

#[test]
fn saving_memory_changes_no_result() {
    let backend = CpuBackend::new(Some(1)).unwrap();
    for seed in seeds() {
        let (graph, inputs) = generate(seed);
        let recompute = if seed % 2 == 0 {
            Recompute::Nothing
        } else {
            Recompute::Blocks { eighths: (seed % 9) as usize }
        };
        let savings =
            MemoryStrategy { recompute, micro_batches: 1 + (seed % 3) as usize, loss_chunks: 1 };
        let schedule = Schedule::for_entry(&with_variables(&graph, &inputs), 0)
            .unwrap()
            .compiled(&Passes::default(), &backend, &savings)
            .unwrap();
        // Each variable lives in another layout.
        let orders = [vec![0, 1, 2], vec![2, 0, 1], vec![1, 0, 2]]
            .map(|order| Layout { order, is_packed: false });
        let plan = backend.bind(schedule, &orders).unwrap();
        let mut state: Vec<_> = inputs[FEEDS..]
            .iter()
            .zip(&orders)
            .map(|(x, order)| backend.upload(x.clone(), order).unwrap())
            .collect();
        let feeds: Vec<_> = inputs[..FEEDS].iter().map(Tensor::view).collect();
        let mut got = backend.run(&plan, &feeds, State::Exclusive(&mut state), None).unwrap();
        got.extend(state.iter().zip(&orders).map(|(x, order)| backend.download(x, order).unwrap()));
        let want = whaam_reference::run(&graph, &inputs).unwrap();
        assert_close(
            &got,
            &want,
            tolerance(&graph, &inputs),
            &format!("seed {seed}, {savings:?}\n{graph}"),
        );
    }
}
