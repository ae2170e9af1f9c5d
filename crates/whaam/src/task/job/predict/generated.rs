//! `predict` for a language model: the text that it generates for each row.

use std::path::Path;

use whaam_data::Table;
use whaam_edit::Decoder;
use whaam_ir::{self as ir, ErrorKind, ensure};
use whaam_onnx::write_atomically;

use crate::task::job::predict::format::FileFormat;
use crate::task::job::predict::run::split_rows;
use crate::task::job::predict::sheet::Sheet;
use crate::task::language_model::is_language_model;
use crate::tensor::NamedTensor;
use crate::{Data, Decoding, Generator, GeneratorOptions, JobOptions, Model, Result, Tensors};

const TEXT: &str = "text";

/// Each row's `text`, unless `model` is no language model or `data` holds no prompts.
pub(super) fn predict_texts(
    model: &Model,
    data: &Data,
    job: &JobOptions,
) -> Result<Option<Vec<Tensors>>> {
    if !is_language_model(model)?
        || Decoder::read(&model.document).is_err()
        || !data.holds_text(model)
    {
        return Ok(None);
    }
    let mut options = GeneratorOptions::new().options(|_| job.options.clone());
    if let Some(path) = data.tokenizer_path() {
        options = options.tokenizer(path);
    }
    let generator = match Generator::uncompiled(model, &options) {
        Ok(generator) => generator,
        // A classifier of tokens is declared as a decoder is, and only its import tells.
        Err(error) if error.kind() == ErrorKind::Model && model.recorded_loss()?.is_none() => {
            return Ok(None);
        }
        Err(error) => return Err(error),
    };
    let format = job.out.as_deref().map(FileFormat::of).transpose()?;
    let is_sheet = matches!(format, None | Some(FileFormat::Sheet { .. }));
    ensure!(is_sheet, Options, "generated texts go into a .csv or .tsv file; run gives the logits");

    let read = data.prompts(model)?;
    job.listener.note(&read.note);
    let decoding = Decoding::new().raw(generator.was_taught_raw(&read.prompts));
    let replies = generator.generate_batch(&read.prompts, &decoding)?;
    job.listener.warn(generator.take_warnings());

    let texts: Vec<_> = replies.into_iter().map(|reply| reply.text).collect();
    let count = texts.len();
    let columns = [NamedTensor::new(TEXT, ir::Tensor::from_texts(&[count], texts)?)];
    if let Some(out) = &job.out
        && let Some(FileFormat::Sheet { delimiter }) = format
    {
        save(out, delimiter, &read.table, &columns)?;
        job.listener.note(format_args!("Wrote {}", out.display()));
    }
    split_rows(&columns, count).map(Some)
}

fn save(path: &Path, delimiter: u8, table: &Table, columns: &[NamedTensor]) -> Result<()> {
    write_atomically(path, |file| {
        Sheet::new(file, delimiter, Some(table)).add(columns, table.count())
    })
}
