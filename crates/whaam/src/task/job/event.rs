//! What a job tells its caller while it runs. The library itself prints nothing.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::{EpochScores, Progress};

/// Something that happened in a job. See [`JobOptions::on_event`](crate::JobOptions::on_event).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// What the job has found or decided, in words.
    Note(&'a str),
    /// Something that may be a mistake.
    Warning(&'a str),
    /// Training is about to take its first step.
    #[non_exhaustive]
    Start {
        /// The steps that a checkpoint has already taken.
        steps_taken: usize,
        /// The number of steps of the whole run.
        total_steps: usize,
        /// The number of passes over the data.
        epochs: usize,
        /// The number of examples in each pass.
        examples: usize,
        /// The number of steps in each whole pass.
        #[doc(hidden)]
        steps_per_epoch: usize,
    },
    /// Training has taken a step.
    Step(&'a Progress),
    /// Training has ended an epoch.
    Epoch(&'a EpochScores),
}

type Callback = dyn Fn(Event<'_>) -> ControlFlow<()> + Send + Sync;

/// Passes events to the caller's function, if there is one.
#[derive(Clone, Default)]
pub(crate) struct Listener(pub Option<Arc<Callback>>);

impl Listener {
    /// Returns whether the caller wants the job to stop.
    pub fn send(&self, event: Event<'_>) -> bool {
        self.0.as_ref().is_some_and(|callback| callback(event).is_break())
    }

    pub fn note(&self, text: impl fmt::Display) {
        self.send(Event::Note(&text.to_string()));
    }

    pub fn warn(&self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            self.send(Event::Warning(&warning));
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").finish_non_exhaustive()
    }
}
