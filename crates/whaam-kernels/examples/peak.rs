//! Prints the processor's peak f32 rate and memory bandwidth as JSON, for the benchmark to compare
//! the kernels with. The argument is the number of threads.

use std::hint::black_box;
use std::time::Instant;

use whaam_kernels::{Isa, peak};

/// The floats that all threads sweep together: far more than any cache holds.
const SWEPT_FLOATS: usize = 128 << 20;

/// The best rate of five runs, in billions a second. Each run calls `work` on one thread for each
/// of `states`, and `work` returns how much it did.
fn best_rate<S: Send>(states: &mut [S], work: impl Fn(&mut S) -> u64 + Sync) -> f64 {
    let mut best = 0.0_f64;
    for _ in 0..5 {
        let start = Instant::now();
        let total: u64 = std::thread::scope(|scope| {
            let threads: Vec<_> =
                states.iter_mut().map(|state| scope.spawn(|| work(state))).collect();
            threads.into_iter().map(|thread| thread.join().expect("a thread panicked")).sum()
        });
        best = best.max(total as f64 / start.elapsed().as_secs_f64() / 1e9);
    }
    best
}

/// Reads and writes back all of `array`, as an optimiser does, and returns the bytes moved.
fn sweep(array: &mut [f32]) -> u64 {
    for value in black_box(&mut *array) {
        *value += 1.0;
    }
    2 * size_of_val(array) as u64
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let threads: usize = std::env::args().nth(1).ok_or("usage: peak THREADS")?.parse()?;
    let isa = Isa::detect()?;

    let gflops = best_rate(&mut vec![(); threads], |()| peak::multiply_add_loop(isa, 30_000_000));
    let mut arrays = vec![vec![1.0_f32; SWEPT_FLOATS / threads]; threads];
    let bandwidth = best_rate(&mut arrays, |array| sweep(array));

    println!(r#"{{"isa": "{}", "gflops": {gflops:.1}, "gb_per_s": {bandwidth:.1}}}"#, isa.name());
    Ok(())
}
