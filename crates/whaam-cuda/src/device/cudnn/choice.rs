//! Chooses an algorithm for a convolution. cuDNN ranks its *engines* from the shapes and the model of
//! the GPU, and the first that keeps whaam's promises wins. Nothing is timed, so each run gets the same.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::*;
use cudarc::cudnn::sys::cudnnBackendBehaviorNote_t::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::*;
use cudarc::cudnn::sys::{cudnnBackendHeurMode_t, cudnnHandle_t};
use whaam_ir::{DType, ErrorKind, Result};

use super::descriptor::Descriptor;
use super::operations;
use crate::plan::Problem;

/// A workspace may be this much larger than the convolution's three tensors together.
const SPARE_WORKSPACE_BYTES: usize = 64 << 20;

/// What cuDNN calls an execution plan: an engine with its settings, ready to run one [`Problem`].
pub(crate) struct Algorithm {
    pub(super) descriptor: Descriptor,
    pub workspace_bytes: usize,
}

// SAFETY: a descriptor belongs to no thread, and is passed to cuDNN only under its handle's lock.
unsafe impl Sync for Algorithm {}

/// The best algorithm for `problem`, if cuDNN has one. The GPU's context must be current.
pub(super) fn choose(handle: cudnnHandle_t, problem: &Problem) -> Result<Option<Algorithm>> {
    let Some(heuristic) = unless_refused(heuristic(handle, problem))? else { return Ok(None) };
    for candidate in unless_refused(candidates(&heuristic))?.unwrap_or_default() {
        if unless_refused(is_acceptable(&candidate, problem))? != Some(true) {
            continue;
        }
        if let Some(mut algorithm) = unless_refused(prepare(handle, candidate))?
            && algorithm.workspace_bytes <= most_workspace_bytes(problem)
        {
            algorithm.descriptor = algorithm.descriptor.keeping([heuristic]);
            return Ok(Some(algorithm));
        }
    }
    Ok(None)
}

/// cuDNN refuses at any stage, and with many statuses. But a lack of memory must not change the choice.
fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == ErrorKind::Memory => Err(error),
        Err(_) => Ok(None),
    }
}

/// cuDNN's list of fallbacks is not asked, since it promises no speed and unfolding has some.
fn heuristic(handle: cudnnHandle_t, problem: &Problem) -> Result<Descriptor> {
    Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
        .with_part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, operations::graph(handle, problem)?)?
        .with(CUDNN_ATTR_ENGINEHEUR_MODE, &[cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A])?
        .finalized()
}

/// Engines with their settings, from the one that should be fastest.
fn candidates(heuristic: &Descriptor) -> Result<Vec<Descriptor>> {
    let count = heuristic.count(CUDNN_ATTR_ENGINEHEUR_RESULTS)?;
    heuristic.descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count)
}

fn is_acceptable(candidate: &Descriptor, problem: &Problem) -> Result<bool> {
    // Runs must repeat bit for bit, and sums must be as exact as plain ones in f32.
    let mut forbidden = vec![
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
        CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
        CUDNN_NUMERICAL_NOTE_FFT,
        CUDNN_NUMERICAL_NOTE_WINOGRAD,
    ];
    // Nothing else marks an engine that rounds f32 to TF32.
    if problem.dtype == DType::F32 && !problem.allows_tf32 {
        forbidden.push(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
    }

    let engines =
        candidate.descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
    let [engine] = &engines[..] else { return Ok(false) };
    let numerics = engine.notes(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE)?;
    let behaviour = engine.notes(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE)?;
    // cuDNN would compile such an engine for each layer, again in every process.
    let must_be_compiled = behaviour.contains(&(CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32));
    Ok(!must_be_compiled && !forbidden.iter().any(|&note| numerics.contains(&(note as u32))))
}

fn prepare(handle: cudnnHandle_t, candidate: Descriptor) -> Result<Algorithm> {
    let descriptor = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
        .with(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &[handle])?
        .with_part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, candidate)?
        .finalized()?;
    let workspace_bytes = descriptor.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)? as usize;
    Ok(Algorithm { descriptor, workspace_bytes })
}

fn most_workspace_bytes(problem: &Problem) -> usize {
    let shapes = [&problem.x_shape, &problem.weight_shape, &problem.y_shape];
    let count: usize = shapes.iter().map(|shape| shape.iter().product::<usize>()).sum();
    count * problem.dtype.size() + SPARE_WORKSPACE_BYTES
}
