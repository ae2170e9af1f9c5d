//! Trains and runs ONNX models.
//!
//! [`Model`] is a file, [`Session`] runs one, and [`Trainer`] improves one.
//!
//! ```
//! use whaam::{AdamW, CrossEntropy, Data, Fit, Model, Session, TensorView, Trainer};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
//! let model = Model::load("examples/digits/model.onnx")?;
//! let mut trainer = Trainer::new(&model, CrossEntropy::new("logits"), AdamW::new())?;
//! let history = trainer.fit(&Data::from_path("examples/digits/train.csv"), &Fit::new().epochs(2))?;
//! assert!(history[1].loss < history[0].loss);
//!
//! let session = Session::new(&trainer.to_model()?)?;
//! let outputs = session.run(&[("pixels", TensorView::new(&[0.0_f32; 64], &[1, 64])?)])?;
//! assert_eq!(outputs["logits"].shape(), [1, 10]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod data;
mod device;
mod model;
mod options;
mod session;
mod task;
mod tensor;
mod trainer;

pub use data::Data;
pub use device::{Device, Precision};
pub use model::custom_op::{Attribute, Attributes, CustomOp, Failure, TensorType};
pub use model::grad::{Grad, grad};
pub use model::head::Head;
pub use model::{Dimension, Model, Parameter, TensorInfo};
pub use options::Options;
pub use session::Session;
pub use session::plan::{Kernel, Plan};
pub use tensor::{Feed, Tensor, TensorView, Tensors};
pub use trainer::Trainer;
pub use trainer::distributed::Distributed;
pub use trainer::fit::{Epoch, Fit, Progress};
pub use trainer::loss::custom::{Builder, Value};
// These two are globs so that a new loss or optimiser needs no line here.
pub use trainer::loss::*;
pub use trainer::metrics::Metrics;
pub use trainer::optim::*;
pub use trainer::selection::LoRA;
pub use whaam_edit::{BatchNorm, Pool, Repair};
pub use whaam_ir::{DType, Element, Error, ErrorKind, Result};

/// What the command and the Python package need beyond the public interface. It may change in any
/// release.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "cuda")]
    pub use whaam_cuda::set_package_folders;
    pub use whaam_data::{BatchOptions, Table, npz};
    #[cfg(feature = "mpi")]
    pub use whaam_distributed::mpi;
    pub use whaam_edit::scores;
    pub use whaam_ir as ir;
    pub use whaam_onnx::{Diagnosis, Document, write_atomically};
    pub use whaam_runtime::{InterruptPoint, set_interrupt_check};
    pub use whaam_train::{LabelKind, LossKind, Rule};

    pub use crate::data::Wanted;
    pub use crate::data::examples::Examples;
    pub use crate::model::metadata::Key;
    pub use crate::session::default_inputs::Filler;
    pub use crate::trainer::fit::run::Fitting;
    pub use crate::trainer::metrics::Confusion;
    pub use crate::trainer::optim::schedule::RunSchedule;
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guides/rust.md")]
struct Guide;
