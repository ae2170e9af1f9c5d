//! Prints the processor's peak f32 rate and memory bandwidth as JSON. The argument is the number of
//! threads.

use std::hint::black_box;
use std::time::Instant;

use whaam_kernels::{Isa, peak};

/// The best rate of five runs in which each thread does `work`, in billions a second.
fn best_rate<S: Send>(states: &mut [S], work: impl Fn(&mut S) -> u64 + Sync) -> f64 {
    let run = |_| {
        let start = Instant::now();
        let total: u64 = std::thread::scope(|scope| {
            let threads: Vec<_> =
                states.iter_mut().map(|state| scope.spawn(|| work(state))).collect();
            threads.into_iter().map(|thread| thread.join().expect("a thread panicked")).sum()
        });
        total as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    (0..5).map(run).fold(0.0, f64::max)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let threads: usize = std::env::args().nth(1).ok_or("usage: peak THREADS")?.parse()?;
    let isa = Isa::detect()?;
    let gflops = best_rate(&mut vec![(); threads], |()| peak::multiply_add_loop(isa, 30_000_000));
    // Like an optimiser, this reads and writes back arrays far larger than any cache.
    let mut arrays = vec![vec![1.0_f32; (128 << 20) / threads]; threads];
    let bandwidth = best_rate(&mut arrays, |array| {
        black_box(&mut *array).iter_mut().for_each(|value| *value += 1.0);
        2 * size_of_val(array.as_slice()) as u64
    });
    println!(r#"{{"isa": "{}", "gflops": {gflops:.1}, "gb_per_s": {bandwidth:.1}}}"#, isa.name());
    Ok(())
}
