//! `whaam run`.

mod classes;
mod sheet;
mod values;

use std::io::{self, Write};

use serde_json::{Value, json};
use whaam::internal::ir::{Bindings, Dim, Program, Tensor};
use whaam::internal::{BatchOptions, Examples, Filler, Wanted, npz, write_atomically};
use whaam::{DType, Model, Result, Session};

use self::classes::Classifier;
use self::sheet::Sheet;
use crate::arguments::Run;
use crate::output;
use crate::task::{batch_size, filler};

type Named = Vec<(String, Tensor)>;

/// How batches are padded so that each output has a row of the same shape for each example, if it can.
fn batching(program: &Program, filler: &Filler, examples: &Examples) -> Option<BatchOptions> {
    let given: Vec<_> = program.feeds.iter().filter(|port| !filler.fills(&port.name)).collect();
    let outputs = || program.entries[0].outputs.iter().map(|&output| program.graph.ty(output));
    // The shapes for a made-up batch size and other length.
    let shapes = |batch: i64, length: i64| {
        let mut bindings = Bindings::assuming(length);
        let firsts =
            given.iter().filter_map(|port| port.ty.shape.first()).filter(|dim| dim.is_symbol());
        firsts.for_each(|&dim| bindings.bind(dim, batch));
        let types = given.iter().map(|port| &port.ty).chain(outputs());
        types
            .map(|ty| ty.shape.iter().map(|&dim| bindings.eval(dim).ok()).collect())
            .collect::<Option<Vec<Vec<Dim>>>>()
    };
    let (small, large, longer) = (shapes(13, 64)?, shapes(17, 64)?, shapes(13, 128)?);
    let has_rows = |own: &[Vec<Dim>]| {
        own.iter().all(|shape| !shape.is_empty() && shape.first() == own[0].first())
    };
    let is_plain = outputs().all(|ty| {
        ty.dtype.is_plain() && ty.shape.iter().all(|dim| dim.newest_measurement().is_none())
    });
    let is_batched = !given.is_empty()
        && is_plain
        && has_rows(&small)
        && has_rows(&large)
        && small.iter().zip(&large).all(|(a, b)| a[1..] == b[1..]);
    is_batched.then(|| {
        if small[given.len()..] == longer[given.len()..] {
            examples.narrowest()
        } else {
            examples.widest()
        }
    })
}

struct Job {
    session: Session,
    names: Vec<String>,
    filler: Filler,
    examples: Examples,
    /// Without them, all examples run at once.
    batches: Option<(usize, BatchOptions)>,
    classifier: Option<Classifier>,
}

impl Job {
    fn outputs(&self, inputs: &Named) -> Result<Named> {
        let outputs = self.filler.complete(inputs, |feed| self.session.run(feed))?;
        let mut plain = Vec::new();
        self.names
            .iter()
            .try_for_each(|name| values::flatten(name.clone(), &outputs[name].0, &mut plain))?;
        Ok(plain)
    }

    /// The outputs of each batch, with its number of examples.
    fn parts(&self) -> Result<impl Iterator<Item = Result<(Named, usize)>>> {
        let count = if self.batches.is_some() { self.examples.count()? } else { 1 };
        Ok((0..count).step_by(self.batches.map_or(1, |own| own.0)).map(move |first| {
            match self.batches {
                Some((size, cut)) => {
                    let rows = Vec::from_iter((first..count).take(size));
                    Ok((self.outputs(&self.examples.batch(&rows, cut)?)?, rows.len()))
                }
                None => {
                    Ok((self.outputs(&self.examples.whole()?)?, self.examples.count().unwrap_or(0)))
                }
            }
        }))
    }

    fn joined(&self) -> Result<Named> {
        let (mut joined, mut done) = (Named::new(), 0);
        for part in self.parts()? {
            let (outputs, rows) = part?;
            if self.batches.is_none() {
                return Ok(outputs);
            }
            for (position, (name, part)) in outputs.into_iter().enumerate() {
                if done == 0 {
                    joined.push((
                        name,
                        Tensor::zeros(
                            part.dtype(),
                            &[&[self.examples.count()?], &part.shape()[1..]].concat(),
                        )?,
                    ));
                }
                let start = part.bytes().len() / rows * done;
                joined[position].1.bytes_mut()?[start..][..part.bytes().len()]
                    .copy_from_slice(part.bytes());
            }
            done += rows;
        }
        Ok(joined)
    }

    fn classes(&self, outputs: &Named) -> Result<Named> {
        let scores = self
            .classifier
            .as_ref()
            .and_then(|own| Some((own, outputs.iter().find(|output| output.0 == own.output)?)));
        scores.map_or(Ok(Vec::new()), |(classifier, scores)| classifier.columns(&scores.1))
    }

    /// Has `write` take the CSV. A failure to compute keeps its own message.
    fn write_csv(
        &self,
        write: impl FnOnce(&mut dyn FnMut(&mut dyn Write) -> io::Result<()>) -> Result<()>,
    ) -> Result<()> {
        let (mut parts, mut failure) = (self.parts()?, None);
        let written = write(&mut |out| {
            let mut sheet = Sheet::new(out, self.examples.table.as_deref());
            parts.try_for_each(|part| {
                let part = part.and_then(|(outputs, rows)| {
                    Ok(([self.classes(&outputs)?, outputs].concat(), rows))
                });
                let (columns, rows) =
                    part.map_err(|error| io::Error::other(failure.insert(error).clone()))?;
                sheet.add(&columns, rows)
            })
        });
        failure.map_or(written, Err)
    }
}

pub(crate) fn run(arguments: &Run, json: bool) -> Result<()> {
    let Run { common, out } = arguments;
    out.iter()
        .try_for_each(|out| output::check_destination(out, &[&common.model, &common.data]))?;
    let model = Model::load(&common.model)?;
    let names = model.output_names();
    let program = model.import(&names)?;
    let filler = filler(common, &program.feeds)?;
    let mut examples =
        common.data_at(&common.data).load(&model, &program.feeds, &filler, Wanted::Nothing)?;
    output::warn(std::mem::take(&mut examples.notes));
    let batches =
        batching(&program, &filler, &examples).map(|cut| (batch_size(common, &examples), cut));
    let classifier = Classifier::of(&model, &program)?;
    drop(program);
    let job = Job {
        session: Session::consuming(model, &common.machine.options())?,
        names,
        filler,
        examples,
        batches,
        classifier,
    };
    let Some(path) = out else {
        if !json {
            return job.write_csv(|write| output::write_result(write));
        }
        let outputs = job.joined()?;
        let classes =
            job.classes(&outputs)?.into_iter().filter(|own| own.1.dtype() == DType::String);
        return output::print(Value::from_iter(
            classes.chain(outputs).map(|(name, tensor)| (name, values::json(&tensor))),
        ));
    };
    match path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz")) {
        true => job
            .joined()
            .and_then(|outputs| write_atomically(path, |file| npz::write(file, &outputs)))?,
        false => job.write_csv(|write| write_atomically(path, |file| write(file)))?,
    }
    output::note(format_args!("Wrote {}", path.display()));
    if json { output::print(json!({"out": path.to_string_lossy()})) } else { Ok(()) }
}
