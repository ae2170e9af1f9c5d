//! Shows how training goes: a bar on a terminal, and a line now and then in a log.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use whaam::{EpochScores, Event, Progress};

use crate::output;

/// How long a log may stay silent during an epoch.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// The loss that is shown is the mean of up to this many steps, since that of a single one flickers.
const RECENT_STEPS: usize = 10;

/// The losses of the last few steps of one epoch.
#[derive(Default)]
struct RecentLosses {
    epoch: usize,
    losses: VecDeque<f64>,
}

impl RecentLosses {
    /// Adds the `loss` of a step in `epoch`, and returns the mean.
    fn add(&mut self, epoch: usize, loss: f64) -> f64 {
        if epoch != self.epoch {
            *self = Self { epoch, losses: VecDeque::new() };
        }
        self.losses.push_front(loss);
        self.losses.truncate(RECENT_STEPS);
        self.losses.iter().sum::<f64>() / self.losses.len() as f64
    }
}

pub(crate) struct ProgressDisplay {
    bar: ProgressBar,
    epochs: usize,
    examples_per_step: f64,
    recent_losses: RecentLosses,
    last_line: Instant,
}

impl ProgressDisplay {
    /// A display that shows nothing until training starts.
    pub fn new() -> Self {
        Self {
            bar: ProgressBar::hidden(),
            epochs: 0,
            examples_per_step: 0.0,
            recent_losses: RecentLosses::default(),
            last_line: Instant::now(),
        }
    }

    pub fn show(&mut self, event: Event<'_>) {
        match event {
            Event::Start {
                steps_taken, total_steps, epochs, examples, steps_per_epoch, ..
            } => {
                self.bar = new_bar(total_steps - steps_taken);
                self.epochs = epochs;
                self.examples_per_step = examples as f64 / steps_per_epoch as f64;
                self.last_line = Instant::now();
            }
            Event::Step(progress) => self.show_step(progress),
            Event::Epoch(epoch) => self.show_epoch(epoch),
            // Notes come before the first step and after the last, when the bar has done its job.
            _ => {
                self.bar.finish_and_clear();
                let _ = output::show_event(event);
            }
        }
    }

    fn show_step(&mut self, progress: &Progress) {
        let loss = self.recent_losses.add(progress.epoch, progress.loss);
        self.bar.inc(1);

        let epoch = format!("epoch {}/{}", progress.epoch, self.epochs);
        let status = format!("loss {loss:.4}, {}", self.pace());
        if self.bar.is_hidden() && self.last_line.elapsed() > LOG_INTERVAL {
            self.print_line(format!(
                "{epoch}, step {}/{}: {status}",
                progress.step, progress.total_steps
            ));
        }
        self.bar.set_prefix(epoch);
        self.bar.set_message(status);
    }

    fn show_epoch(&mut self, epoch: &EpochScores) {
        let mut line = format!("epoch {}/{}: loss {:.4}", epoch.epoch, self.epochs, epoch.loss);
        if let Some(scores) = &epoch.validation {
            line += &format!("; validation {scores}");
        }
        self.print_line(format!("{line}; {}", self.pace()));
    }

    fn pace(&self) -> String {
        let examples = self.bar.position() as f64 * self.examples_per_step;
        let speed = examples / self.bar.elapsed().as_secs_f64();
        let decimals = if speed < 100.0 { 1 } else { 0 };
        format!("{speed:.decimals$} examples/s, {:#} left", HumanDuration(self.bar.eta()))
    }

    fn print_line(&mut self, line: String) {
        self.bar.suspend(|| output::note(line));
        self.last_line = Instant::now();
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// A bar on standard error, which hides itself unless that is a terminal.
fn new_bar(steps: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{prefix} {wide_bar} {msg}").expect("the template is valid");
    let bar = ProgressBar::new(steps as u64).with_style(style);
    if !output::is_printing_rank() {
        bar.set_draw_target(ProgressDrawTarget::hidden());
    }
    bar
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loss_forgets_earlier_epochs_and_old_steps() {
        let mut recent = RecentLosses::default();
        assert_eq!(recent.add(1, 9.0), 9.0);
        assert_eq!(recent.add(2, 3.0), 3.0);
        assert_eq!(recent.add(2, 1.0), 2.0);
        let means: Vec<_> = (0..RECENT_STEPS).map(|_| recent.add(2, 0.5)).collect();
        assert_eq!(means.last(), Some(&0.5));
    }
}
