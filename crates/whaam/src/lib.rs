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

mod custom;
mod data;
mod examples;
mod fit;
mod grad;
mod labels;
mod loss;
mod model;
mod optimizer;
mod options;
mod plan;
mod session;
mod tensor;
mod trainer;

pub use custom::{Attribute, Attributes, CustomOp, Failure, TensorType};
pub use data::Data;
pub use fit::{Epoch, Fit, Progress};
pub use grad::{Grad, grad};
pub use loss::{BinaryCrossEntropy, CrossEntropy, Loss, MSE};
pub use model::{Dimension, Model, Parameter, TensorInfo};
pub use optimizer::{Adam, AdamW, Optimizer, SGD};
pub use options::{Device, Options, Precision};
pub use plan::{Kernel, Plan};
pub use session::Session;
pub use tensor::{Feed, Tensor, TensorView, Tensors};
pub use trainer::{Metrics, Trainer};
pub use whaam_ir::{DType, Element, Error, ErrorKind, Result};

/// What the command and the Python package need beyond the public interface. It may change in any
/// release.
#[doc(hidden)]
pub mod internal {
    pub use whaam_compile::set_interrupt_check;
    pub use whaam_data::npz;
    pub use whaam_ir as ir;
    pub use whaam_onnx::{Document, Survey, write_atomically};

    pub use crate::examples::Examples;
    pub use crate::fit::Fitting;
    pub use crate::labels::LossName;
}
