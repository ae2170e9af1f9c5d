//! The HTML page about a finished run: its curves, its classes, its mistakes and its settings.
//!
//! These files work out the numbers, and the template `report.html` draws them. The page has no script,
//! and needs no other file.

mod charts;
mod mistakes;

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
use crate::task::judge::{Cell, Evaluation, Sample, Section};
use crate::task::scores::{Confusion, Outcome, Score};
use crate::{ClassScores, Data, EpochScores, Result, Scores};

/// The table of classes has no more rows than this.
const MOST_CLASS_ROWS: usize = 1000;
/// With more classes than this, the matrix shows the commonest.
const MOST_CLASSES: usize = 30;

/// Writes the page about `run`, which exported its model to `out`. `after` is its evaluation on
/// the examples that were judged before training. All ranks must call it.
pub(super) fn write(
    path: &Path,
    out: &Path,
    data: &Data,
    run: &Run,
    training: &Training,
    after: &Evaluation,
) -> Result<()> {
    let batches = run.fit_loop.judged_batches()?;
    let evaluation = batches.evaluate_for_report(&run.trainer)?;
    let class_names = run.trainer.model().classes().unwrap_or_default();
    let matrix = evaluation.confusion.map(|confusion| confusion_matrix(&confusion, &class_names));

    let before = run.baseline.as_ref().map(|baseline| &baseline.evaluation.samples[..]);
    let mut sections = Vec::from_iter(class_section(training.scores.classes()));
    sections.extend(sample_section(before.unwrap_or_default(), &after.samples));
    sections.extend(mistakes::section(&run.trainer, batches, run.ending)?);
    sections.extend(evaluation.sections);
    if run.trainer.rank() != 0 {
        return Ok(());
    }

    let context = json!({
        "title": out.display().to_string(),
        "judged_on": if training.is_validated { "validation" } else { "training" },
        "metrics": headline(training),
        "charts": charts::charts(run, &training.history),
        "epochs": training.history.iter().map(epoch_row).collect::<Vec<_>>(),
        "kept": training.best_epoch.unwrap_or(training.history.len()),
        "matrix": matrix,
        "sections": sections.iter().map(section_table).collect::<Vec<_>>(),
        "settings": settings(data, run),
        "repairs": run.trainer.repairs(),
    });
    // The name's extension makes the template escape all text.
    let page = Environment::new()
        .render_named_str("report.html", include_str!("report.html"), Serde(context))
        .map_err(|why| error!(Internal, "cannot make the report: {why}"))?;
    write_atomically(path, |file| file.write_all(page.as_bytes()))
}

/// The title and the text of each score, and what it was before training.
fn headline(training: &Training) -> Vec<Value> {
    let before = training.before.as_ref().map(Scores::list).unwrap_or_default();
    let mut metrics = Vec::new();
    for score in training.scores.list() {
        let earlier = before.iter().find(|earlier| earlier.title() == score.title());
        metrics.push(json!([score.title(), score.text(), earlier.map(Score::text)]));
    }
    metrics
}

fn class_section(classes: &[ClassScores]) -> Option<Section> {
    let mut shown: Vec<_> = classes.iter().collect();
    let mut note = String::new();
    if classes.len() > MOST_CLASS_ROWS {
        shown.sort_by_key(|class| Reverse(class.count));
        shown.truncate(MOST_CLASS_ROWS);
        note = format!("These are the commonest of {} classes.", classes.len());
    }
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let mut rows = Vec::new();
    for ClassScores { name, precision, recall, count, .. } in shown {
        rows.push(vec![name.clone(), percent(*precision), percent(*recall), count.to_string()]);
    }
    text_section("Classes", &note, &["class", "precision", "recall", "count"], rows)
}

fn sample_section(before: &[Sample], after: &[Sample]) -> Option<Section> {
    let mut rows = Vec::new();
    for Sample { row, input, expected, found } in after {
        let earlier = before.iter().find(|earlier| earlier.row == *row);
        let earlier = earlier.map(|earlier| earlier.found.clone()).unwrap_or_default();
        rows.push(vec![input.clone(), expected.clone(), earlier, found.clone()]);
    }
    text_section("Examples", "", &["input", "expected", "before training", "after training"], rows)
}

/// There is none without any `rows`.
fn text_section(
    title: &str,
    note: &str,
    columns: &[&str],
    rows: Vec<Vec<String>>,
) -> Option<Section> {
    if rows.is_empty() {
        return None;
    }
    Some(Section {
        title: title.into(),
        note: note.into(),
        columns: columns.iter().map(ToString::to_string).collect(),
        rows: rows.into_iter().map(|row| row.into_iter().map(Cell::Text).collect()).collect(),
    })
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
