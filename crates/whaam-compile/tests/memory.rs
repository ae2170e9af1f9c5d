//! Buffers that are alive together never share memory.

use whaam_compile::memory::{ALIGNMENT, Lifetime, pack};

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
