//! `whaam_train` and `whaam_evaluate`, which do whole jobs on data sets in files.

use std::ffi::c_void;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use whaam::{Data, Event, JobOptions, Model, Result};

use crate::ffi::{
    Callback, Function, Out, OwnedBytes, Status, Text, giving, giving_if_wanted, required, warn,
};
use crate::options::Keywords;

/// The options that say how a data set is read.
struct Reading {
    labels: Vec<String>,
    columns: Vec<String>,
    encoding: Option<String>,
    tokenizer: Option<String>,
    max_length: Option<usize>,
    preprocess: Option<String>,
}

impl Reading {
    fn take_from(keywords: &mut Keywords) -> Result<Self> {
        Ok(Self {
            labels: keywords.take_texts("label")?,
            columns: keywords.take_texts("columns")?,
            encoding: keywords.take("encoding")?,
            tokenizer: keywords.take("tokenizer")?,
            max_length: keywords.take("max_length")?,
            preprocess: keywords.take("preprocess")?,
        })
    }

    fn data_at(&self, path: &str) -> Data {
        let mut data = Data::from_path(path);
        for name in &self.labels {
            data = data.label(name);
        }
        if !self.columns.is_empty() {
            data = data.columns(&self.columns);
        }
        if let Some(name) = &self.encoding {
            data = data.encoding(name);
        }
        if let Some(path) = &self.tokenizer {
            data = data.tokenizer(path);
        }
        if let Some(tokens) = self.max_length {
            data = data.max_length(tokens);
        }
        if let Some(path) = &self.preprocess {
            data = data.preprocess(path);
        }
        data
    }
}

/// Gives the JSON of what `job` returns.
fn run<T: Serialize>(
    job: fn(Model, &Data, &JobOptions) -> Result<T>,
    model: Option<&Model>,
    data: Text<'_>,
    options: Text<'_>,
    callback: Callback,
) -> Result<OwnedBytes> {
    let model = required(model, "model")?;
    let mut keywords = Keywords::read(options)?;
    let reading = Reading::take_from(&mut keywords)?;
    let data = reading.data_at(data.required("data")?);

    let validation_path = keywords.take_if_text("validation");
    let mut options = JobOptions::from_json(&keywords.into_json())?;
    if let Some(path) = validation_path {
        options = options.validation(reading.data_at(&path));
    }

    // A job cannot stop at a note, so the wish is kept until it can.
    let is_cancelled = AtomicBool::new(false);
    let options = options.on_event(move |event| {
        if let Event::Warning(text) = event {
            warn([text.to_string()]);
        }
        if callback.tell_event(event).is_break() {
            is_cancelled.store(true, Ordering::Relaxed);
        }
        if is_cancelled.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });
    OwnedBytes::json(job(model.clone(), &data, &options)?)
}

#[unsafe(no_mangle)]
extern "C" fn whaam_train(
    model: Option<&Model>,
    data: Text<'_>,
    options: Text<'_>,
    function: Function,
    context: *mut c_void,
    json: Out<'_, OwnedBytes>,
) -> Status {
    let callback = Callback::new(function, context);
    giving_if_wanted(json, || run(whaam::train, model, data, options, callback))
}

#[unsafe(no_mangle)]
extern "C" fn whaam_evaluate(
    model: Option<&Model>,
    data: Text<'_>,
    options: Text<'_>,
    function: Function,
    context: *mut c_void,
    json: Out<'_, OwnedBytes>,
) -> Status {
    let callback = Callback::new(function, context);
    giving(json, || run(whaam::evaluate, model, data, options, callback))
}
