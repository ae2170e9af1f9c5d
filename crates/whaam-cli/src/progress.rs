//! Shows how training goes: a bar on a terminal, and a line now and then in a log.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use whaam::{Epoch, Progress};

use crate::output::note;
use crate::task::metrics_text;

const LOG_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct Display {
    bar: ProgressBar,
    epochs: usize,
    examples_per_step: f64,
    /// A running mean, since the losses of single steps flicker.
    loss: Option<f64>,
    last_line: Instant,
}

impl Display {
    pub fn new(first_step: usize, total_steps: usize, epochs: usize, examples: usize) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {msg}")
            .expect("the template is valid");
        let examples_per_step = examples as f64 * epochs as f64 / total_steps as f64;
        let bar = ProgressBar::new((total_steps - first_step) as u64).with_style(style);
        if !crate::ranks::leads() {
            bar.set_draw_target(indicatif::ProgressDrawTarget::hidden());
        }
        Self { bar, epochs, examples_per_step, loss: None, last_line: Instant::now() }
    }

    fn pace(&self) -> String {
        let speed =
            self.bar.position() as f64 * self.examples_per_step / self.bar.elapsed().as_secs_f64();
        let speed = if speed < 100.0 { format!("{speed:.1}") } else { format!("{speed:.0}") };
        format!("{speed} examples/s, {:#} left", HumanDuration(self.bar.eta()))
    }

    pub fn step(&mut self, progress: &Progress) {
        let loss = *self
            .loss
            .insert(self.loss.map_or(progress.loss, |mean| 0.9 * mean + 0.1 * progress.loss));
        self.bar.inc(1);
        let (place, status) = (
            format!("epoch {}/{}", progress.epoch, self.epochs),
            format!("loss {loss:.4}, {}", self.pace()),
        );
        if self.bar.is_hidden() && self.last_line.elapsed() > LOG_INTERVAL {
            self.line(format!(
                "{place}, step {}/{}: {status}",
                progress.step, progress.total_steps
            ));
        }
        self.bar.set_prefix(place);
        self.bar.set_message(status);
    }

    pub fn epoch(&mut self, epoch: &Epoch) {
        let validation =
            epoch.validation.map(|metrics| format!("; validation {}", metrics_text(metrics)));
        let (number, loss, validation) = (epoch.epoch, epoch.loss, validation.unwrap_or_default());
        self.line(format!(
            "epoch {number}/{}: loss {loss:.4}{validation}; {}",
            self.epochs,
            self.pace()
        ));
    }

    fn line(&mut self, line: String) {
        self.bar.suspend(|| note(line));
        self.last_line = Instant::now();
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
