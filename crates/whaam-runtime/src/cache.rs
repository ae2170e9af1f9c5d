//! A small cache that threads share, for plans and other things that are slow to make.
//!
//! Entries are found by a predicate and not by a key, so a caller can compare its input shapes with
//! an entry's without allocating. The search is linear, and starts at the most recent entry.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use whaam_ir::Result;

/// The plans for the input shapes that were used last.
pub(crate) type PlanCache<T> = LruCache<T, 64>;

/// Keeps up to `CAPACITY` values, and evicts the least recently used.
pub struct LruCache<T, const CAPACITY: usize> {
    /// From the least recently used to the most.
    values: Mutex<Vec<Arc<T>>>,
}

impl<T, const CAPACITY: usize> Default for LruCache<T, CAPACITY> {
    fn default() -> Self {
        Self { values: Mutex::default() }
    }
}

impl<T, const CAPACITY: usize> LruCache<T, CAPACITY> {
    /// The value that `matches`, or else a new one from `make`. A failure is not cached.
    pub fn get_or_insert_with(
        &self,
        matches: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut values = self.lock();
        let value = if let Some(position) = values.iter().rposition(|value| matches(value)) {
            values.remove(position)
        } else {
            // Other threads go on while the value is made. If one of them makes the same value
            // meanwhile, this one replaces it.
            drop(values);
            let made = Arc::new(make()?);
            values = self.lock();
            values.retain(|value| !matches(value));
            made
        };

        if values.len() == CAPACITY {
            values.remove(0);
        }
        values.push(Arc::clone(&value));
        Ok(value)
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<T>>> {
        // The list is valid at every moment, so another thread's panic does it no harm.
        self.values.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
