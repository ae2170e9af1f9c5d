//! Random programs of views, windows and updates against the reference interpreter. They find the
//! mistakes that no single kernel shows, such as a buffer that is overwritten too early.
//!
//! `WHAAM_PROGRAMS=100000 cargo test --release --test random_programs` is a long run.

mod support;

use support::{assert_close, best_isa, runtime};
use whaam_compile::{Backend, Layout, MemoryStrategy, Passes, Recompute, Schedule, State};
use whaam_cpu::CpuBackend;
use whaam_ir::Tensor;
use whaam_selftest::programs::{FEEDS, check, generate, tolerance, with_variables};

fn program_count() -> u64 {
    std::env::var("WHAAM_PROGRAMS").map_or(250, |count| count.parse().unwrap())
}

#[test]
fn compiled_programs_equal_the_reference_run_after_run() {
    for seed in 0..program_count() {
        for passes in [Passes::default(), Passes::none()] {
            let outcome =
                check(seed, &|program| Ok(Box::new(runtime(program, best_isa(), 1, &passes))));
            if let Err(error) = outcome {
                let (graph, _) = generate(seed);
                panic!("{error}\nseed {seed}\n{graph}");
            }
        }
    }
}

/// Successive seeds go through all mixes of recomputation and micro-batches.
fn memory_strategy(seed: u64) -> MemoryStrategy {
    let recompute = if seed.is_multiple_of(2) {
        Recompute::Nothing
    } else {
        Recompute::Blocks { eighths: (seed % 9) as usize }
    };
    MemoryStrategy { recompute, micro_batches: 1 + (seed % 3) as usize, loss_chunks: 1 }
}

#[test]
fn saving_memory_changes_no_result() {
    let backend = CpuBackend::new(Some(1)).unwrap();
    // Each variable lives in another layout.
    let layouts = [vec![0, 1, 2], vec![2, 0, 1], vec![1, 0, 2]]
        .map(|order| Layout { order, is_packed: false });

    for seed in 0..program_count() {
        let (graph, inputs) = generate(seed);
        let strategy = memory_strategy(seed);
        let schedule = Schedule::for_entry(&with_variables(&graph, &inputs), 0).unwrap();
        let schedule = schedule.compiled(&Passes::default(), &backend, &strategy).unwrap();
        let plan = backend.bind(schedule, &layouts).unwrap();

        let (feeds, variables) = inputs.split_at(FEEDS);
        let feeds: Vec<_> = feeds.iter().map(Tensor::view).collect();
        let mut state = Vec::new();
        for (variable, layout) in variables.iter().zip(&layouts) {
            state.push(backend.upload(variable.clone(), layout).unwrap());
        }

        // The graph's last outputs are the variables' next values.
        let mut got = backend.run(&plan, &feeds, State::Exclusive(&mut state), None).unwrap();
        for (buffer, layout) in state.iter().zip(&layouts) {
            got.push(backend.download(buffer, layout).unwrap());
        }
        let want = whaam_reference::run(&graph, &inputs).unwrap();
        let context = format!("seed {seed}, {strategy:?}\n{graph}");
        assert_close(&got, &want, tolerance(&graph, &inputs), &context);
    }
}
