//! The arena's packing: buffers that are live together never share memory, and little is wasted.

use whaam_compile::bind::arena::{ALIGNMENT, Lifetime, live_bytes, pack};

#[test]
fn random_lifetimes_never_overlap() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut buffers = Vec::new();
        for _ in 0..60 {
            let first = rng.usize(..40);
            buffers.push(Lifetime {
                bytes: rng.usize(..5000),
                first,
                last: first + rng.usize(..12),
            });
        }

        let arena = pack(&buffers);
        let memory_of = |id: usize| arena.offsets[id]..arena.offsets[id] + buffers[id].bytes;
        for (id, buffer) in buffers.iter().enumerate() {
            let memory = memory_of(id);
            assert_eq!(memory.start % ALIGNMENT, 0);
            assert!(memory.end <= arena.bytes);

            for (other_id, other) in buffers[..id].iter().enumerate() {
                let other_memory = memory_of(other_id);
                let apart_in_time = buffer.last < other.first || other.last < buffer.first;
                let apart_in_memory =
                    memory.start.max(other_memory.start) >= memory.end.min(other_memory.end);
                assert!(apart_in_time || apart_in_memory);
            }
        }
    }
}

#[test]
fn a_chain_needs_two_buffers() {
    let chain: Vec<_> =
        (0..100).map(|first| Lifetime { bytes: 640, first, last: first + 1 }).collect();
    assert_eq!(pack(&chain).bytes, 2 * 640);
}

#[test]
fn packing_stays_near_the_live_peak() {
    // As in training: activations that are kept for the backward pass, and short-lived temporaries.
    let mut rng = fastrand::Rng::with_seed(2);
    let mut buffers = Vec::new();
    for first in 0..600 {
        let is_activation = rng.u8(..3) == 0 && first < 300;
        buffers.push(if is_activation {
            Lifetime { bytes: 64 * rng.usize(1..400), first, last: 600 - first }
        } else {
            Lifetime { bytes: 64 * rng.usize(1..900), first, last: first + rng.usize(1..5) }
        });
    }

    let peak = live_bytes(&buffers, 605).into_iter().max().unwrap();
    assert!(pack(&buffers).bytes <= peak + peak / 20);
}
