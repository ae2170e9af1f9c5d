//! The adapters that a run writes beside its model, as whaam's file or as PEFT's folder.

use std::path::Path;

use whaam_data::destination::{check_destination, folder_of, is_same_destination};
use whaam_ir::ensure;

use crate::adapter::write::PeftFolder;
use crate::data::source::has_extension;
use crate::{Data, JobOptions, Model, Result, Trainer};

fn is_peft(path: &Path) -> bool {
    !has_extension(path, "safetensors")
}

/// Fails if the adapters could not be written, after `model` has been written to `out`.
pub(super) fn check_path(
    model: &Model,
    data: &Data,
    out: &Path,
    options: &JobOptions,
) -> Result<()> {
    let Some(path) = &options.adapter_out else { return Ok(()) };
    for (other, flag) in [(Some(out), "--out"), (options.report.as_deref(), "--report")] {
        let is_same = other.is_some_and(|other| is_same_destination(path, other));
        ensure!(!is_same, Options, "--adapter-out and {flag} name the same path");
    }
    let is_in_new_folder = model.folder_to_write(out).is_some()
        && !out.exists()
        && is_same_destination(folder_of(path), out);
    if is_in_new_folder {
        Ok(())
    } else if is_peft(path) {
        PeftFolder::check_destination(path)
    } else {
        check_destination(path, &Vec::from_iter(data.path()))
    }
}

/// Fails before the first step if PEFT's format cannot hold what `trainer` trains.
pub(super) fn check_format(trainer: &Trainer, options: &JobOptions) -> Result<()> {
    if let Some(path) = options.adapter_out.as_deref().filter(|path| is_peft(path)) {
        let place = format!("'{}' does not end in .safetensors, so it is for PEFT", path.display());
        trainer.to_peft().map_err(|error| error.within(place))?;
    }
    Ok(())
}

pub(super) fn write(trainer: &Trainer, options: &JobOptions) -> Result<()> {
    let Some(path) = &options.adapter_out else { return Ok(()) };
    if is_peft(path) {
        trainer.save_peft_adapter(path)?;
    } else {
        trainer.save_adapter(path)?;
    }
    options.listener.note(format_args!("Wrote {}", path.display()));
    Ok(())
}
