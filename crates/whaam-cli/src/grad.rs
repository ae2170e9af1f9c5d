//! `whaam grad`.

use serde_json::json;
use whaam::{Model, Result};

use crate::arguments::Grad;
use crate::output;

pub(crate) fn grad(arguments: &Grad, json: bool) -> Result<()> {
    let Grad { model: path, of, wrt, cotangent, out } = arguments;
    output::check_destination(out, &[path])?;
    let model = Model::load(path)?;
    let gradients =
        cotangent.iter().fold(whaam::Grad::new(of.as_str(), wrt), whaam::Grad::cotangent);
    let result = whaam::grad(&model, &gradients)?;
    // The command has no custom ops, so what whaam cannot run is not worth writing.
    match result.import(&result.output_names()) {
        Err(error) if !error.awaits_inputs() => return Err(error),
        _ => {}
    }
    let (document, warning) = result.to_write()?;
    document.save(out)?;
    output::warn(warning);
    let added = result.output_names().split_off(model.outputs().len());
    output::note(format_args!(
        "Wrote {}, with the new outputs {}",
        out.display(),
        added.join(", ")
    ));
    if json {
        output::print(json!({"out": out.to_string_lossy(), "gradients": added}))
    } else {
        Ok(())
    }
}
