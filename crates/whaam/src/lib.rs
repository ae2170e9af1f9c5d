//! Trains and runs ONNX models.
//!
//! [`train`], [`evaluate`] and [`predict`] each do a whole job in one call, as the command does. For
//! more control, [`Model`] is a file, [`Session`] runs one, and [`Trainer`] improves one.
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
// Much of what a task can do is used only by the tasks on texts and pictures, and by the report.
#![cfg_attr(not(all(feature = "images", feature = "report", feature = "text")), allow(dead_code))]

mod adapter;
mod data;
mod device;
#[cfg(feature = "text")]
mod generate;
mod model;
mod options;
#[cfg(feature = "selftest")]
mod selftest;
mod session;
mod task;
mod tensor;
mod trainer;

pub use data::Data;
pub use device::{Device, Precision};
#[cfg(feature = "text")]
pub use generate::{
    Generator, Stream,
    options::{Decoding, GeneratorOptions},
    prompt::Prompt,
    reply::Reply,
};
pub use model::custom_op::{Attribute, Attributes, CustomOp, Failure, TensorType};
pub use model::grad::{Grad, grad};
pub use model::head::Head;
pub use model::jacobian::jacobian;
pub use model::{Dimension, Model, Parameter, TensorInfo};
pub use options::Options;
pub use session::Session;
pub use session::plan::{Kernel, Plan};
pub use task::figures::ClassScores;
pub use task::job::evaluate::evaluate;
pub use task::job::event::Event;
pub use task::job::options::{Augment, JobOptions};
pub use task::job::predict::predict;
pub use task::job::train::{Training, train};
pub use task::scores::{Metrics, Scores};
pub use tensor::{Feed, Tensor, TensorView, Tensors};
pub use trainer::Trainer;
pub use trainer::distributed::Distributed;
pub use trainer::fit::{Epoch, EpochScores, Fit, Progress};
pub use trainer::loss::custom::{Builder, Call, Value};
// These two are globs so that a new loss or optimiser needs no line here.
pub use trainer::loss::*;
pub use trainer::optim::*;
pub use trainer::selection::LoRA;
pub use whaam_edit::{BatchNorm, Pool, Repair};
pub use whaam_ir::{DType, Element, Error, ErrorKind, Result};

// Hidden items serve the command and the bindings. They are no promise, and may change in any release.
#[cfg(feature = "selftest")]
#[doc(hidden)]
pub use selftest::SelfTest;
#[doc(hidden)]
pub use {
    model::Export,
    model::inspect::{InnerTensor, Inspection},
    task::job::{predict::Predictions, profile::profile},
    trainer::fit::fit_loop::FitLoop,
    whaam_train::LossArgument,
};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guides/rust.md")]
struct Guide;
