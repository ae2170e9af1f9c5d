//! The page that `--report` writes.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Value, json};
use whaam::internal::ir::error;
use whaam::internal::{Confusion, write_atomically};
use whaam::{Epoch, Metrics, Result};

use crate::task::listed;

/// With more classes than this, the matrix shows the commonest.
const MOST_CLASSES: usize = 30;

pub(crate) struct Report<'r> {
    pub title: String,
    pub judged_on: &'static str,
    pub metrics: Metrics,
    pub history: &'r [Epoch],
    /// The epoch whose weights were exported.
    pub kept: usize,
    pub steps_in_epoch: usize,
    pub curve: Vec<(usize, f64)>,
    pub confusion: Option<Confusion>,
    pub classes: Option<Vec<String>>,
    pub settings: Vec<(&'static str, String)>,
    pub repairs: &'r [String],
}

/// Round numbers from 0 to at least `largest`, each with its text.
fn ticks(largest: f64) -> Vec<(f64, String)> {
    let rough = if largest > 0.0 { largest / 5.0 } else { 0.2 };
    let power = rough.log10().floor();
    let step = [1.0, 2.0, 5.0, 10.0]
        .map(|own| own * 10_f64.powf(power))
        .into_iter()
        .find(|&own| own >= rough)
        .unwrap_or(rough);
    let decimals = (-step.log10().floor()).max(0.0) as usize;
    let text = |value: f64| {
        if power.abs() > 4.0 { format!("{value:.1e}") } else { format!("{value:.decimals$}") }
    };
    (0..=(largest / step).ceil().max(1.0) as u32)
        .map(|at| f64::from(at) * step)
        .map(|value| (value, text(value)))
        .collect()
}

/// Named lines over the epochs, with all places as shares of the plot's sides.
fn chart(title: &str, lines: Vec<(&str, Vec<(f64, f64)>)>) -> Option<Value> {
    let lines: Vec<_> = lines.into_iter().filter(|line| !line.1.is_empty()).collect();
    let points = || lines.iter().flat_map(|line| &line.1);
    let [xs, ys] =
        [points().map(|own| own.0).reduce(f64::max)?, points().map(|own| own.1).reduce(f64::max)?]
            .map(ticks);
    let [width, height] = [&xs, &ys].map(|ticks| ticks[ticks.len() - 1].0);
    let axis = |ticks: &[(f64, String)], end: f64| {
        Vec::from_iter(ticks.iter().map(|tick| json!([tick.0 / end, tick.1])))
    };
    let placed = |line: &[(f64, f64)]| {
        Vec::from_iter(line.iter().map(|own| [own.0 / width, own.1.max(0.0) / height]))
    };
    let lines: Vec<_> =
        lines.iter().map(|line| json!({"name": line.0, "points": placed(&line.1)})).collect();
    Some(json!({"title": title, "xs": axis(&xs, width), "ys": axis(&ys, height), "lines": lines}))
}

impl Report<'_> {
    fn charts(&self) -> Vec<Value> {
        let validation = |metric: fn(Metrics) -> Option<f64>| {
            Vec::from_iter(
                self.history
                    .iter()
                    .filter_map(|epoch| Some((epoch.epoch as f64, metric(epoch.validation?)?))),
            )
        };
        let training =
            self.curve.iter().map(|&(step, loss)| (step as f64 / self.steps_in_epoch as f64, loss));
        let losses = chart(
            "Loss",
            vec![
                ("training", training.collect()),
                ("validation", validation(|own| Some(own.loss))),
            ],
        );
        let scores = chart(
            "Validation",
            vec![("accuracy", validation(|own| own.accuracy)), ("F1", validation(|own| own.f1))],
        );
        losses.into_iter().chain(scores).collect()
    }

    fn matrix(&self, confusion: &Confusion) -> Value {
        let mut totals = BTreeMap::<i64, u64>::new();
        for (&(label, guess), times) in confusion {
            *totals.entry(label).or_default() += times;
            totals.entry(guess).or_default();
        }
        let mut shown: Vec<_> = totals.keys().copied().collect();
        shown.sort_by_key(|class| std::cmp::Reverse(totals[class]));
        shown.truncate(MOST_CLASSES);
        shown.sort_unstable();
        let name = |class: i64| {
            self.classes
                .as_ref()
                .and_then(|names| names.get(class as usize).cloned())
                .unwrap_or_else(|| class.to_string())
        };
        let row = |&label: &i64| {
            let times =
                shown.iter().map(|&guess| confusion.get(&(label, guess)).copied().unwrap_or(0));
            json!({"name": name(label), "cells": Vec::from_iter(times.map(|times| (times, times as f64 / totals[&label].max(1) as f64)))})
        };
        json!({"rows": Vec::from_iter(shown.iter().map(row)), "classes": totals.len()})
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let named =
            |metrics| Vec::from_iter(listed(metrics).map(|(.., name, value)| (name, value)));
        let epoch = |own: &Epoch| json!({"number": own.epoch, "loss": format!("{:.4}", own.loss), "validation": own.validation.map(named).unwrap_or_default()});
        let context = json!({
            "title": self.title,
            "judged_on": self.judged_on,
            "metrics": named(self.metrics),
            "charts": self.charts(),
            "epochs": Vec::from_iter(self.history.iter().map(epoch)),
            "kept": self.kept,
            "matrix": self.confusion.as_ref().map(|confusion| self.matrix(confusion)),
            "settings": Vec::from_iter(self.settings.iter().filter(|own| !own.1.is_empty())),
            "repairs": self.repairs,
        });
        // The name's extension makes the template escape all text.
        let page = Environment::new().render_named_str(
            "report.html",
            include_str!("report.html"),
            Serde(context),
        );
        let page = page.map_err(|why| error!(Internal, "cannot make the report: {why}"))?;
        write_atomically(path, |file| file.write_all(page.as_bytes()))
    }
}
