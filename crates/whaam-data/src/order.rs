//! The order of the examples. It follows from a seed alone, so a run can go on from any batch.

use std::sync::mpsc::sync_channel;

use whaam_ir::{Result, error};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Examples are grouped by length within this many batches, so that batches still vary.
const WINDOW: usize = 50;

/// A new seed for each `key`.
pub fn mix(seed: u64, key: u64) -> u64 {
    xxh3_64_with_seed(&key.to_le_bytes(), seed)
}

/// Where a random permutation of `count` items sends `position`. A Feistel network needs no table.
pub fn shuffled(position: usize, count: usize, seed: u64) -> usize {
    let half = count.next_power_of_two().ilog2().div_ceil(2).max(2);
    let mask = (1 << half) - 1;
    let scramble = |value: u64| {
        (0..8).fold(value, |value, round| {
            let (left, right) = (value >> half, value & mask);
            right << half | (left ^ mix(seed, right << 3 | round)) & mask
        })
    };
    let mut walk = std::iter::successors(Some(scramble(position as u64)), |&at| Some(scramble(at)));
    walk.find(|&at| at < count as u64).unwrap_or_default() as usize
}

/// How one pass cuts examples into batches.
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
    /// The examples of each batch from the `first` on. Those of similar `length` go together.
    pub fn batches(
        self,
        first: usize,
        length: impl Fn(usize) -> usize,
    ) -> impl Iterator<Item = Vec<usize>> {
        let span = self.batch_size.saturating_mul(WINDOW);
        let window = move |window: usize| {
            let positions = (window * span..self.count).take(span);
            let place = |at| self.seed.map_or(at, |seed| shuffled(at, self.count, seed));
            let mut examples: Vec<_> = positions.map(place).collect();
            examples.sort_by_cached_key(|&example| length(example));
            let batches: Vec<_> = examples.chunks(self.batch_size).collect();
            let seed = self.seed.map(|seed| mix(seed, !(window as u64)));
            let place = |at| seed.map_or(at, |seed| shuffled(at, batches.len(), seed));
            (0..batches.len()).map(|at| batches[place(at)].to_vec()).collect::<Vec<_>>()
        };
        (first / WINDOW..self.count.div_ceil(span)).flat_map(window).skip(first % WINDOW)
    }
}

/// The same items, which another thread makes a little ahead of their use.
pub fn prefetched<T: Send + 'static>(
    mut items: impl Iterator<Item = T> + Send + 'static,
) -> Result<std::sync::mpsc::IntoIter<T>> {
    let (sender, receiver) = sync_channel(2);
    // The thread ends when the receiver is dropped.
    let thread =
        std::thread::Builder::new().spawn(move || items.all(|item| sender.send(item).is_ok()));
    thread.map(|_| receiver.into_iter()).map_err(|why| error!(Io, "cannot start a thread: {why}"))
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
    fn every_place_is_about_equally_likely() {
        let mut hits = [0; 10];
        (0..10_000).for_each(|seed| hits[shuffled(3, 10, seed)] += 1);
        assert!(hits.iter().all(|hits| (880..1120).contains(hits)), "{hits:?}");
    }
}
