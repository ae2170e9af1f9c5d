//! `whaam grad`: writes a model that also computes gradients.

use serde_json::json;
use whaam::{Device, Model, Options, Result, Session};

use crate::arguments::Grad;
use crate::commands::{Format, check_output};
use crate::output;

pub(super) fn grad(arguments: &Grad, format: Format) -> Result<()> {
    let out = &arguments.out;
    check_output(out, &arguments.model, None)?;
    let model = Model::load(&arguments.model)?;
    let mut gradients = whaam::Grad::new(arguments.of.as_str(), &arguments.wrt);
    if let Some(name) = &arguments.cotangent {
        gradients = gradients.cotangent(name);
    }
    let with_gradients = whaam::grad(&model, &gradients)?;

    // The command has no custom ops, so what whaam cannot run is not worth writing.
    Session::with_options(&with_gradients, &Options::new().device(Device::Reference))?;
    let export = with_gradients.to_export()?;
    export.model.save(out)?;
    if let Some(warning) = export.warning {
        output::warn(warning);
    }

    let new_outputs = with_gradients.outputs().split_off(model.outputs().len());
    let names: Vec<_> = new_outputs.into_iter().map(|output| output.name).collect();
    output::note(format_args!(
        "Wrote {}, with the new outputs {}",
        out.display(),
        names.join(", ")
    ));
    if format == Format::Json {
        output::print(json!({"out": out.to_string_lossy(), "gradients": names}))?;
    }
    Ok(())
}
