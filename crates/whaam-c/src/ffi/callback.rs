//! Tells the caller's function what a long call does.

use std::ffi::{c_char, c_int, c_void};
use std::ops::ControlFlow;

use serde_json::{Value, json};
use whaam::{Event, Progress};

use super::status::c_text;

/// A `whaam_callback`.
pub(crate) type Function = Option<extern "C" fn(*const c_char, *mut c_void) -> c_int>;

/// A function with its context.
#[derive(Clone, Copy)]
pub(crate) struct Callback {
    function: Function,
    /// The address of a pointer that only the function uses.
    context: usize,
}

impl Callback {
    pub fn new(function: Function, context: *mut c_void) -> Self {
        Self { function, context: context.expose_provenance() }
    }

    /// Passes on an event of this `kind`, with the keys of the object `fields`.
    pub fn tell(self, kind: &str, fields: Value) -> ControlFlow<()> {
        let Some(function) = self.function else { return ControlFlow::Continue(()) };
        let mut event = json!({ "event": kind });
        for (key, value) in fields.as_object().into_iter().flatten() {
            event[key] = value.clone();
        }
        let context = std::ptr::with_exposed_provenance_mut(self.context);
        match function(c_text(event).as_ptr(), context) {
            0 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        }
    }

    pub fn tell_step(self, progress: &Progress) -> ControlFlow<()> {
        let Progress { step, total_steps, epoch, loss, .. } = progress;
        self.tell(
            "step",
            json!({ "step": step, "total_steps": total_steps, "epoch": epoch, "loss": loss }),
        )
    }

    pub fn tell_event(self, event: Event<'_>) -> ControlFlow<()> {
        match event {
            Event::Note(text) => self.tell("note", json!({ "text": text })),
            Event::Warning(text) => self.tell("warning", json!({ "text": text })),
            Event::Step(progress) => self.tell_step(progress),
            Event::Epoch(scores) => self.tell("epoch", json!(scores)),
            _ => ControlFlow::Continue(()),
        }
    }
}
