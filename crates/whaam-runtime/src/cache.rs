//! The plans that were used last.

use std::sync::{Arc, Mutex, PoisonError};

use whaam_ir::Result;

/// Keeps up to `CAPACITY` values, of which the most recently used is last.
pub struct LruCache<T, const CAPACITY: usize>(Mutex<Vec<Arc<T>>>);

impl<T, const CAPACITY: usize> Default for LruCache<T, CAPACITY> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T, const CAPACITY: usize> LruCache<T, CAPACITY> {
    /// The value that `fits`, or else a new one. Other threads go on while that is made.
    pub fn get_or_insert_with(
        &self,
        fits: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut values = lock();
        let value = match values.iter().rposition(|value| fits(value)) {
            Some(position) => values.remove(position),
            None => {
                drop(values);
                let made = Arc::new(make()?);
                values = lock();
                values.retain(|value| !fits(value));
                made
            }
        };
        if values.len() == CAPACITY {
            values.remove(0);
        }
        values.push(Arc::clone(&value));
        Ok(value)
    }
}

/// How many sets of sizes keep their plans.
pub(crate) type Plans<T> = LruCache<T, 64>;
