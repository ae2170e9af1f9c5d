//! Decides which of a model's outputs holds a text's embedding, and how it becomes one vector.

use serde::{Deserialize, Serialize};
use whaam_ir::{bail, ensure};

use crate::model::metadata::Key;
use crate::task::embedding::sentence_folder::{SentenceFolder, StatedPooling};
use crate::{Data, JobOptions, Model, Pool, Result};

/// What exporters call a text's vector, and those of its tokens.
const POOLED_OUTPUTS: [&str; 2] = ["sentence_embedding", "embedding"];
const TOKEN_OUTPUTS: [&str; 2] = ["last_hidden_state", "token_embeddings"];

/// How a model's embeddings are made. Exports record it.
#[derive(Serialize, Deserialize)]
pub(super) struct Pooling {
    pub output: String,
    /// The name of a [`Pool`], unless the output is one vector for each text already.
    pool: Option<String>,
    /// Whether a prediction is scaled to a length of 1.
    pub normalizes: bool,
}

impl Pooling {
    /// What the options say, or else what `model` was trained with, or else what its folder states.
    pub fn find(model: &Model, data: &Data, job: &JobOptions) -> Result<Self> {
        if let Some(recorded) = model.recorded::<Self>(Key::Pooling)?
            && job.pool.is_none()
            && job.output.as_ref().is_none_or(|output| *output == recorded.output)
            && model.was_trained()
        {
            return Ok(recorded);
        }

        let output = choose_output(model, job)?;
        if rank_of(model, &output)? == 2 {
            ensure!(
                job.pool.is_none(),
                Options,
                "'{output}' is one vector for each text already, so there is nothing to pool"
            );
            job.listener.note(format_args!("A text's embedding is '{output}'"));
            return Ok(Self { output, pool: None, normalizes: false });
        }

        let StatedPooling { pool, normalizes } = choose_pool(model, data, job, &output)?;
        if model.mask_input().is_none() {
            let warning =
                "the model takes no mask, so a text's embedding depends on its batch's padding";
            job.listener.warn([warning.into()]);
        }
        Ok(Self { output, pool: Some(pool_name(pool).into()), normalizes })
    }

    pub fn pool(&self) -> Result<Option<Pool>> {
        self.pool.as_deref().map(str::parse).transpose()
    }
}

fn pool_name(pool: Pool) -> &'static str {
    match pool {
        Pool::First => "first",
        Pool::Last => "last",
        _ => "mean",
    }
}

fn choose_output(model: &Model, job: &JobOptions) -> Result<String> {
    let outputs = model.output_names();
    if let Some(name) = &job.output {
        ensure!(
            outputs.contains(name),
            Options,
            "the model has the outputs {outputs:?}, and no '{name}'"
        );
        return Ok(name.clone());
    }
    let mut usual = [POOLED_OUTPUTS, TOKEN_OUTPUTS];
    if job.pool.is_some() {
        usual.reverse();
    }
    if let Some(name) =
        usual.concat().into_iter().find(|name| outputs.iter().any(|output| output == name))
    {
        return Ok(name.into());
    }
    match &outputs[..] {
        [only] if only != "logits" => Ok(only.clone()),
        _ => bail!(
            Options,
            "none of the model's outputs {outputs:?} is known to hold embeddings; choose one with --output"
        ),
    }
}

/// The number of axes of `output`, which is 2 or 3.
fn rank_of(model: &Model, output: &str) -> Result<usize> {
    let ty = model.type_of(output)?;
    ensure!(
        ty.dtype.is_float() && matches!(ty.rank(), 2 | 3),
        Options,
        "'{output}' is {ty}; expected floats of [batch, width] or [batch, sequence, width]"
    );
    Ok(ty.rank())
}

/// How the tokens of `output` are pooled. The user is told why.
fn choose_pool(
    model: &Model,
    data: &Data,
    job: &JobOptions,
    output: &str,
) -> Result<StatedPooling> {
    let folder = SentenceFolder::find(model, data);
    let stated = folder.as_ref().map_or(Ok(None), SentenceFolder::pooling);
    let place = folder.map(|folder| folder.0.display().to_string()).unwrap_or_default();

    if let Some(pool) = job.pool {
        // The user's choice also settles what the folder states and whaam cannot do.
        let Ok(Some(stated)) = stated else { return Ok(StatedPooling { pool, normalizes: true }) };
        if stated.pool != pool {
            job.listener.warn([format!(
                "'{place}' states the pooling {}, which other tools will go on using",
                pool_name(stated.pool)
            )]);
        }
        return Ok(StatedPooling { pool, ..stated });
    }
    let Some(stated) = stated? else {
        bail!(
            Options,
            "'{output}' has a vector for each token, and no 1_Pooling/config.json says how they become \
             one; add --pool mean, first or last, as the model's card says"
        );
    };
    let pool = pool_name(stated.pool);
    job.listener.note(format_args!("'{output}' is pooled with --pool {pool}, as '{place}' states"));
    Ok(stated)
}
