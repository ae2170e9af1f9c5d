//! The report's curves, with every place in a chart as a share of its side.

use serde_json::{Value, json};

use crate::task::job::train::Run;
use crate::{EpochScores, Scores};

struct Line {
    name: String,
    points: Vec<Point>,
}

struct Point {
    /// A fraction, in the middle of an epoch.
    epoch: f64,
    value: f64,
}

pub(super) fn charts(run: &Run, history: &[EpochScores]) -> Vec<Value> {
    let mut training = Line { name: "training".into(), points: Vec::new() };
    for point in run.fit_loop.loss_curve() {
        let epoch = point.last_step as f64 / run.settings.steps_per_epoch() as f64;
        training.points.push(Point { epoch, value: point.loss });
    }
    let losses = chart("Loss", vec![training, validation_line("validation", "loss", history)]);

    let accuracy = validation_line("accuracy", "accuracy", history);
    let shares = chart("Validation", vec![accuracy, validation_line("F1", "f1", history)]);
    let mut charts: Vec<_> = losses.into_iter().chain(shares).collect();

    // The other metrics have scales of their own. Perplexity would only repeat the loss.
    let first_validation = history.first().and_then(|epoch| epoch.validation.as_ref());
    for (metric, _) in first_validation.into_iter().flat_map(Scores::iter) {
        if !matches!(metric, "loss" | "accuracy" | "f1" | "perplexity") {
            charts.extend(chart(metric, vec![validation_line("validation", metric, history)]));
        }
    }
    charts
}

fn validation_line(name: &str, metric: &str, history: &[EpochScores]) -> Line {
    let mut points = Vec::new();
    for epoch in history {
        if let Some(value) = epoch.validation.as_ref().and_then(|scores| scores.get(metric)) {
            points.push(Point { epoch: epoch.epoch as f64, value });
        }
    }
    Line { name: name.into(), points }
}

/// A chart of `lines` over the epochs, unless none has a point.
fn chart(title: &str, mut lines: Vec<Line>) -> Option<Value> {
    lines.retain(|line| !line.points.is_empty());
    let points = || lines.iter().flat_map(|line| &line.points);
    let x_axis = Axis::up_to(points().map(|point| point.epoch).reduce(f64::max)?);
    let y_axis = Axis::up_to(points().map(|point| point.value).reduce(f64::max)?);

    let mut drawn = Vec::new();
    for line in &lines {
        let place = |point: &Point| [x_axis.share(point.epoch), y_axis.share(point.value.max(0.0))];
        let places: Vec<_> = line.points.iter().map(place).collect();
        drawn.push(json!({"name": line.name, "points": places}));
    }
    Some(json!({"title": title, "xs": x_axis.ticks(), "ys": y_axis.ticks(), "lines": drawn}))
}

/// An axis from 0, with about five ticks at round numbers.
struct Axis {
    tick_distance: f64,
    last_tick: u32,
    uses_exponents: bool,
}

impl Axis {
    fn up_to(largest: f64) -> Self {
        let rough_distance = if largest > 0.0 { largest / 5.0 } else { 0.2 };
        let exponent = rough_distance.log10().floor();
        let round_distances = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * 10_f64.powf(exponent));
        let tick_distance = round_distances
            .into_iter()
            .find(|&distance| distance >= rough_distance)
            .unwrap_or(rough_distance);
        let last_tick = (largest / tick_distance).ceil().max(1.0) as u32;
        Self { tick_distance, last_tick, uses_exponents: exponent.abs() > 4.0 }
    }

    /// How far along the axis `value` is, from 0 to 1.
    fn share(&self, value: f64) -> f64 {
        value / (f64::from(self.last_tick) * self.tick_distance)
    }

    /// The place and the text of each tick.
    fn ticks(&self) -> Vec<Value> {
        let decimals = (-self.tick_distance.log10().floor()).max(0.0) as usize;
        let mut ticks = Vec::new();
        for tick in 0..=self.last_tick {
            let value = f64::from(tick) * self.tick_distance;
            let text = if self.uses_exponents {
                format!("{value:.1e}")
            } else {
                format!("{value:.decimals$}")
            };
            ticks.push(json!([self.share(value), text]));
        }
        ticks
    }
}
