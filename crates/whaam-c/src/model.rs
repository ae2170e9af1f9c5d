//! The functions of `whaam_model`.

use serde::Deserialize;
use serde_json::{Value, json};
use whaam::{Grad, Head, Model, Parameter, Result, TensorInfo};

use crate::ffi::{Out, OwnedBytes, Status, Text, giving, guarded, required, slice, warn};
use crate::options::{self, Keywords};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a count or a list of names")]
enum Classes {
    Count(usize),
    Names(Vec<String>),
}

#[cfg(not(target_family = "wasm"))]
#[unsafe(no_mangle)]
extern "C" fn whaam_model_load(path: Text<'_>, model: Out<'_, Model>) -> Status {
    giving(model, || Model::load(path.required("path")?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn whaam_model_from_bytes(
    data: *const u8,
    size: usize,
    model: Out<'_, Model>,
) -> Status {
    // SAFETY: the caller guarantees the bytes.
    giving(model, || Model::from_bytes(unsafe { slice(data, size, "data")? }))
}

#[unsafe(no_mangle)]
extern "C" fn whaam_model_describe(model: Option<&Model>, json: Out<'_, OwnedBytes>) -> Status {
    giving(json, || {
        let model = required(model, "model")?;
        OwnedBytes::json(json!({
            "inputs": Value::from_iter(model.inputs().iter().map(TensorInfo::to_json)),
            "outputs": Value::from_iter(model.outputs().iter().map(TensorInfo::to_json)),
            "parameters": Value::from_iter(model.parameters().iter().map(Parameter::to_json)),
            "classes": model.classes(),
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn whaam_model_grad(
    model: Option<&Model>,
    options: Text<'_>,
    result: Out<'_, Model>,
) -> Status {
    giving(result, || {
        let mut keywords = Keywords::read(options)?;
        let loss = options::loss("of", keywords.require("of")?)?;
        let mut gradients = Grad::new(loss, keywords.take_texts("wrt")?);
        if let Some(name) = keywords.take::<String>("cotangent")? {
            gradients = gradients.cotangent(name);
        }
        keywords.finish()?;
        whaam::grad(required(model, "model")?, &gradients)
    })
}

#[unsafe(no_mangle)]
extern "C" fn whaam_model_with_head(
    model: Option<&Model>,
    options: Text<'_>,
    result: Out<'_, Model>,
) -> Status {
    giving(result, || {
        let mut keywords = Keywords::read(options)?;
        let mut head = Head::new(keywords.take::<String>("tensor")?.as_deref().unwrap_or("auto"));
        match keywords.take("classes")? {
            Some(Classes::Count(count)) => head = head.classes(count),
            Some(Classes::Names(names)) => head = head.class_names(names),
            None => {}
        }
        if let Some(name) = keywords.take::<String>("pool")? {
            head = head.pool(name.parse()?);
        }
        if let Some(name) = keywords.take::<String>("mask")? {
            head = head.mask(name);
        }
        keywords.finish()?;
        required(model, "model")?.with_head(&head)
    })
}

/// The model as it can be stored. The caller is warned if that loses anything.
fn exported(model: Option<&Model>) -> Result<Model> {
    let export = required(model, "model")?.to_export()?;
    warn(export.warning);
    Ok(export.model)
}

#[cfg(not(target_family = "wasm"))]
#[unsafe(no_mangle)]
extern "C" fn whaam_model_save(model: Option<&Model>, path: Text<'_>) -> Status {
    guarded(|| exported(model)?.save(path.required("path")?))
}

#[unsafe(no_mangle)]
extern "C" fn whaam_model_to_bytes(model: Option<&Model>, bytes: Out<'_, OwnedBytes>) -> Status {
    giving(bytes, || OwnedBytes::new(exported(model)?.to_bytes()?))
}

#[unsafe(no_mangle)]
extern "C" fn whaam_model_free(_model: Option<Box<Model>>) {}
