//! Buffers that are alive together never share memory.

use whaam_compile::bind::arena::{ALIGNMENT, Lifetime, live_bytes, pack};

#[test]
fn random_lifetimes_never_overlap() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let lifetime = |_| {
            let first = rng.usize(..40);
            Lifetime { bytes: rng.usize(..5000), first, last: first + rng.usize(..12) }
        };
        let buffers: Vec<_> = (0..60).map(lifetime).collect();
        let arena = pack(&buffers);
        let placed: Vec<_> = buffers.iter().zip(&arena.offsets).collect();
        for (index, &(a, &at)) in placed.iter().enumerate() {
            assert!(at % ALIGNMENT == 0 && at + a.bytes <= arena.bytes);
            for &(b, &other) in &placed[..index] {
                let apart_in_time = a.last < b.first || b.last < a.first;
                assert!(apart_in_time || at.max(other) >= (at + a.bytes).min(other + b.bytes));
            }
        }
    }
}

#[test]
fn a_chain_needs_two_buffers() {
    let chain: Vec<_> =
        (0..100).map(|first| Lifetime { bytes: 640, first, last: first + 1 }).collect();
    assert_eq!(pack(&chain).bytes, 1280);
}

#[test]
fn packing_stays_near_the_live_peak() {
    let mut rng = fastrand::Rng::with_seed(2);
    // As in training: results kept until the way back, and short-lived ones in between.
    let buffer = |first: usize| match rng.u8(..3) {
        0 if first < 300 => Lifetime { bytes: 64 * rng.usize(1..400), first, last: 600 - first },
        _ => Lifetime { bytes: 64 * rng.usize(1..900), first, last: first + rng.usize(1..5) },
    };
    let buffers: Vec<_> = (0..600).map(buffer).collect();
    let peak = live_bytes(&buffers, 605).into_iter().max().unwrap();
    assert!(pack(&buffers).bytes <= peak + peak / 20);
}
