//! `whaam run`: a model's outputs on a data set, to a file or to standard output.

use serde_json::json;
use whaam::{Model, Predictions, Result};

use crate::arguments::Run;
use crate::commands::{Format, check_output};
use crate::output;

pub(super) fn run(arguments: &Run, format: Format) -> Result<()> {
    let common = &arguments.common;
    let options = arguments.job_options().on_event(output::show_event);
    // Whether a folder will do depends on the task, which the library finds.
    if let Some(out) = &arguments.out
        && out.is_file()
    {
        check_output(out, &common.model, Some(&common.data))?;
    }
    let predictions = Predictions::new(Model::load(&common.model)?, &common.data(), &options)?;

    let Some(out) = &arguments.out else {
        return match format {
            Format::Text => output::stream_table(|out| predictions.write_csv(out)),
            Format::Json => output::print(predictions.to_json()?),
        };
    };
    predictions.save(out)?;
    output::note(format_args!("Wrote {}", out.display()));
    if format == Format::Json {
        output::print(json!({"out": out.to_string_lossy()}))?;
    }
    Ok(())
}
