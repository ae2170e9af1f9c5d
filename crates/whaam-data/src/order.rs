//! The order in which an epoch visits the examples.
//!
//! It is computed from a seed, position by position. So no list of all rows is kept, and a run that
//! resumes from a checkpoint can go on from any batch.

use std::collections::HashSet;
use std::sync::mpsc;

use whaam_ir::{Result, error};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Examples are sorted by length within a window of this many batches. A wider window would save
/// more padding, but would put the same examples together in every epoch.
const BATCHES_PER_WINDOW: usize = 50;
/// The round's number takes the low bits of the key in [`feistel`].
const ROUND_BITS: u32 = 3;
/// How many items [`prefetched`] keeps ready.
const PREFETCHED_ITEMS: usize = 2;

/// Derives an independent seed for each `key`.
pub fn mix(seed: u64, key: u64) -> u64 {
    xxh3_64_with_seed(&key.to_le_bytes(), seed)
}

/// Where the random permutation of `count` items that `seed` stands for sends `position`.
pub fn shuffled(position: usize, count: usize, seed: u64) -> usize {
    let half_bits = count.next_power_of_two().ilog2().div_ceil(2).max(2);
    // The network permutes a larger range. Applying it until the value is back below `count` gives a
    // permutation of just those values ("cycle walking").
    let mut value = position as u64;
    loop {
        value = feistel(value, half_bits, seed);
        if value < count as u64 {
            return value as usize;
        }
    }
}

/// A Feistel network: a random permutation of the numbers of `2 * half_bits` bits, without a table.
fn feistel(value: u64, half_bits: u32, seed: u64) -> u64 {
    let mask = (1 << half_bits) - 1;
    let mut left = value >> half_bits;
    let mut right = value & mask;
    for round in 0..1 << ROUND_BITS {
        let scrambled = (left ^ mix(seed, (right << ROUND_BITS) | round)) & mask;
        left = right;
        right = scrambled;
    }
    (left << half_bits) | right
}

/// Like [`shuffled`], but without a seed everything stays in its place.
fn maybe_shuffled(position: usize, count: usize, seed: Option<u64>) -> usize {
    match seed {
        Some(seed) => shuffled(position, count, seed),
        None => position,
    }
}

/// How one epoch cuts examples into batches.
#[derive(Clone, Copy)]
pub struct Order {
    /// The number of examples.
    pub count: usize,
    /// The number in a batch. One batch may have fewer.
    pub batch_size: usize,
    /// Shuffles them.
    pub seed: Option<u64>,
}

impl Order {
    /// The examples of each batch, from batch number `first` on. Examples of similar `length` go
    /// together, so that batches need little padding.
    pub fn batches(
        self,
        first: usize,
        length: impl Fn(usize) -> usize,
    ) -> impl Iterator<Item = Vec<usize>> {
        self.batches_without_duplicates(first, length, |_| Vec::new())
    }

    /// Like [`batches`](Self::batches), and two examples that have one of their `keys` in common share
    /// a batch only if their window has no other room.
    pub fn batches_without_duplicates(
        self,
        first: usize,
        length: impl Fn(usize) -> usize,
        keys: impl Fn(usize) -> Vec<i128>,
    ) -> impl Iterator<Item = Vec<usize>> {
        let windows = first / BATCHES_PER_WINDOW..self.count.div_ceil(self.window_len());
        let batches =
            windows.flat_map(move |window| self.batches_in_window(window, &length, &keys));
        batches.skip(first % BATCHES_PER_WINDOW)
    }

    /// The number of examples in a full window.
    fn window_len(self) -> usize {
        self.batch_size.saturating_mul(BATCHES_PER_WINDOW)
    }

    fn batches_in_window(
        self,
        window: usize,
        length: &dyn Fn(usize) -> usize,
        keys: &dyn Fn(usize) -> Vec<i128>,
    ) -> Vec<Vec<usize>> {
        let positions = (window * self.window_len()..self.count).take(self.window_len());
        let mut examples: Vec<_> =
            positions.map(|position| maybe_shuffled(position, self.count, self.seed)).collect();
        examples.sort_by_cached_key(|&example| length(example));
        let sorted_batches = dealt_out(&examples, self.batch_size, keys);

        // The batches are shuffled too, or each window would run from short examples to long ones.
        // Inverting the key keeps it apart from the small keys that this seed is also mixed with.
        let window_seed = self.seed.map(|seed| mix(seed, !(window as u64)));
        let mut batches = Vec::new();
        for position in 0..sorted_batches.len() {
            let chosen = maybe_shuffled(position, sorted_batches.len(), window_seed);
            batches.push(sorted_batches[chosen].clone());
        }
        batches
    }
}

/// A batch that is being filled.
struct OpenBatch {
    examples: Vec<usize>,
    size: usize,
    keys: HashSet<i128>,
}

/// Puts each of `examples` into the first batch that has room and none of its `keys`. Those that fit
/// nowhere then fill the gaps. So without any keys, this just cuts `examples` into pieces.
fn dealt_out(
    examples: &[usize],
    batch_size: usize,
    keys: &dyn Fn(usize) -> Vec<i128>,
) -> Vec<Vec<usize>> {
    let mut batches = Vec::new();
    for piece in examples.chunks(batch_size) {
        batches.push(OpenBatch { examples: Vec::new(), size: piece.len(), keys: HashSet::new() });
    }

    let mut left_over = Vec::new();
    for &example in examples {
        let keys = keys(example);
        let takes_it = |batch: &&mut OpenBatch| {
            batch.examples.len() < batch.size && !keys.iter().any(|key| batch.keys.contains(key))
        };
        if let Some(batch) = batches.iter_mut().find(takes_it) {
            batch.examples.push(example);
            batch.keys.extend(keys);
        } else {
            left_over.push(example);
        }
    }

    let mut left_over = left_over.into_iter();
    for batch in &mut batches {
        let room = batch.size - batch.examples.len();
        batch.examples.extend(left_over.by_ref().take(room));
    }
    batches.into_iter().map(|batch| batch.examples).collect()
}

/// The same items, which another thread makes a little ahead of their use.
pub fn prefetched<T: Send + 'static>(
    items: impl Iterator<Item = T> + Send + 'static,
) -> Result<Box<dyn Iterator<Item = T> + Send>> {
    if cfg!(target_family = "wasm") {
        // There are no threads.
        return Ok(Box::new(items));
    }
    let (sender, receiver) = mpsc::sync_channel(PREFETCHED_ITEMS);
    spawn(Box::new(move || {
        for item in items {
            // Sending fails once the receiver is dropped, and that ends the thread.
            if sender.send(item).is_err() {
                break;
            }
        }
    }))?;
    Ok(Box::new(receiver.into_iter()))
}

fn spawn(work: Box<dyn FnOnce() + Send>) -> Result<()> {
    match std::thread::Builder::new().spawn(work) {
        Ok(_detached) => Ok(()),
        Err(why) => Err(error!(Io, "cannot start a thread: {why}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_example_comes_once_and_any_batch_can_be_the_first() {
        for (count, batch_size) in [(1, 1), (2, 5), (17, 4), (1000, 3), (257, usize::MAX)] {
            let order = Order { count, batch_size, seed: Some(count as u64) };
            let all: Vec<_> = order.batches(0, |example| example % 7).collect();
            assert_eq!(all.len(), count.div_ceil(batch_size));

            let rest: Vec<_> = order.batches(all.len() / 2, |example| example % 7).collect();
            assert_eq!(rest, all[all.len() / 2..]);

            let mut examples = all.concat();
            examples.sort_unstable();
            assert_eq!(examples, Vec::from_iter(0..count));
        }
    }

    #[test]
    fn duplicates_share_a_batch_only_where_they_must() {
        let order = Order { count: 160, batch_size: 8, seed: Some(1) };
        // With 16 keys every batch can have 8 different ones. With 5, each can have all.
        for (key_count, fewest_keys) in [(16, 8), (5, 5)] {
            let key = |example: usize| (example % key_count) as i128;
            let length = |example: usize| example % key_count;
            let batches: Vec<_> =
                order.batches_without_duplicates(0, length, |example| vec![key(example)]).collect();
            for batch in &batches {
                let keys: HashSet<_> = batch.iter().map(|&example| key(example)).collect();
                assert_eq!((batch.len(), keys.len()), (8, fewest_keys));
            }

            let mut examples = batches.concat();
            examples.sort_unstable();
            assert_eq!(examples, Vec::from_iter(0..160));
        }
    }

    #[test]
    fn every_place_is_about_equally_likely() {
        let mut hits = [0; 10];
        for seed in 0..10_000 {
            hits[shuffled(3, 10, seed)] += 1;
        }
        assert!(hits.iter().all(|hits| (880..1120).contains(hits)), "{hits:?}");
    }
}
