//! The HTML page about a finished run: its curves, its confusion matrix and its settings.
//!
//! This file works out the numbers, with every place in a chart as a share of its side. The template
//! `report.html` draws them. The page has no script, and needs no other file.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Value, json};
use whaam_ir::error;
use whaam_onnx::write_atomically;

use crate::task::job::train::settings::Setting;
use crate::task::job::train::{Run, Training, with_commas};
use crate::task::judge::{Cell, Section};
use crate::task::scores::{Confusion, Outcome};
use crate::{Data, EpochScores, Result, Scores};

/// With more classes than this, the matrix shows the commonest.
const MOST_CLASSES: usize = 30;

/// Writes the page about `run`, which exported its model to `out`. All ranks must call it.
pub(super) fn write(
    path: &Path,
    out: &Path,
    data: &Data,
    run: &Run,
    training: &Training,
) -> Result<()> {
    let evaluation = run.fit_loop.judged_batches()?.evaluate_for_report(&run.trainer)?;
    let class_names = run.trainer.model().classes().unwrap_or_default();
    let matrix = evaluation.confusion.map(|confusion| confusion_matrix(&confusion, &class_names));
    if run.trainer.rank() != 0 {
        return Ok(());
    }

    let context = json!({
        "title": out.display().to_string(),
        "judged_on": if training.is_validated { "validation" } else { "training" },
        "metrics": titled(&training.scores),
        "charts": charts(run, &training.history),
        "epochs": training.history.iter().map(epoch_row).collect::<Vec<_>>(),
        "kept": training.best_epoch.unwrap_or(training.history.len()),
        "matrix": matrix,
        "sections": evaluation.sections.iter().map(section_table).collect::<Vec<_>>(),
        "settings": settings(data, run),
        "repairs": run.trainer.repairs(),
    });
    // The name's extension makes the template escape all text.
    let page = Environment::new()
        .render_named_str("report.html", include_str!("report.html"), Serde(context))
        .map_err(|why| error!(Internal, "cannot make the report: {why}"))?;
    write_atomically(path, |file| file.write_all(page.as_bytes()))
}

fn section_table(section: &Section) -> Value {
    let shown = |cell: &Cell| match cell {
        Cell::Text(text) => json!({"text": text}),
        Cell::Png(bytes) => json!({"png": BASE64_STANDARD.encode(bytes)}),
    };
    let rows: Vec<Value> = section.rows.iter().map(|row| row.iter().map(shown).collect()).collect();
    json!({"title": section.title, "note": section.note, "columns": section.columns, "rows": rows})
}

/// The title and the text of each score.
fn titled(scores: &Scores) -> Vec<Value> {
    scores.list().iter().map(|score| json!([score.title(), score.text()])).collect()
}

fn epoch_row(epoch: &EpochScores) -> Value {
    json!({
        "number": epoch.epoch,
        "loss": format!("{:.4}", epoch.loss),
        "validation": epoch.validation.as_ref().map(titled).unwrap_or_default(),
    })
}

/// The name and the value of each setting that was used.
fn settings(data: &Data, run: &Run) -> Vec<Value> {
    let model_path = run.trainer.model().path.as_deref().unwrap_or(Path::new(""));
    let mut settings = vec![
        Setting::new("model", model_path.display()),
        Setting::new("data", data.name()),
        Setting::new("examples", with_commas(run.settings.example_count)),
        Setting::new("parameters trained", with_commas(run.trainer.trained_count())),
        Setting::new("epochs", run.settings.epochs),
        Setting::new("batch size", run.settings.batch_size),
    ];
    settings.extend(run.settings.listed.clone());
    settings.retain(|setting| !setting.value.is_empty());
    settings.into_iter().map(|setting| json!([setting.name, setting.value])).collect()
}

struct Line {
    name: &'static str,
    points: Vec<Point>,
}

struct Point {
    /// A fraction, in the middle of an epoch.
    epoch: f64,
    value: f64,
}

fn charts(run: &Run, history: &[EpochScores]) -> Vec<Value> {
    let mut training = Line { name: "training", points: Vec::new() };
    for point in run.fit_loop.loss_curve() {
        let epoch = point.last_step as f64 / run.settings.steps_per_epoch() as f64;
        training.points.push(Point { epoch, value: point.loss });
    }
    let losses = chart("Loss", vec![training, validation_line("validation", "loss", history)]);

    let accuracy = validation_line("accuracy", "accuracy", history);
    let shares = chart("Validation", vec![accuracy, validation_line("F1", "f1", history)]);
    losses.into_iter().chain(shares).collect()
}

fn validation_line(name: &'static str, metric: &str, history: &[EpochScores]) -> Line {
    let mut points = Vec::new();
    for epoch in history {
        if let Some(value) = epoch.validation.as_ref().and_then(|scores| scores.get(metric)) {
            points.push(Point { epoch: epoch.epoch as f64, value });
        }
    }
    Line { name, points }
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

/// A row for each label, whose cells hold a count and its share of the row.
fn confusion_matrix(confusion: &Confusion, class_names: &[String]) -> Value {
    let mut label_counts = BTreeMap::<i64, u64>::new();
    for (outcome, count) in &confusion.counts {
        *label_counts.entry(outcome.label).or_default() += count;
        // A class that was only ever predicted gets a row too, so that the matrix is square.
        label_counts.entry(outcome.predicted).or_default();
    }
    let mut shown: Vec<_> = label_counts.keys().copied().collect();
    shown.sort_by_key(|class| Reverse(label_counts[class]));
    shown.truncate(MOST_CLASSES);
    shown.sort_unstable();

    let mut rows = Vec::new();
    for &label in &shown {
        let mut cells = Vec::new();
        for &predicted in &shown {
            let count = confusion.count(Outcome { label, predicted });
            cells.push(json!([count, count as f64 / label_counts[&label].max(1) as f64]));
        }
        let name = class_names.get(label as usize).cloned().unwrap_or_else(|| label.to_string());
        rows.push(json!({"name": name, "cells": cells}));
    }
    json!({"rows": rows, "classes": label_counts.len()})
}
