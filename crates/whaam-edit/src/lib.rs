//! Edits a user's ONNX graph, to make a model that was exported for inference ready to train.
//!
//! | Folder | Its job |
//! |---|---|
//! | `parameters` | Finds the weights, their names in the source model, and which of them train |
//! | `repair` | Undoes what exporters do to weights, such as merging those that are equal |
//! | `head` | Puts a new last layer on a model, and reads a classifier's existing one |
//! | `batch` | Lets a model that was exported for one size of batch take any |
//! | `decoder` | Reads which of a language model's inputs are its tokens, mask, positions and cache |
//! | `encoder_decoder` | Joins the files of an encoder and a decoder, and carries trained weights back to them |
//! | `lora` | Finds the linear layers, and adds low-rank adapters to them |
//! | `loss` | Adds the nodes of a custom loss, and the Gradient op |
//!
//! All of it works on ONNX nodes and not on the IR, because most edits must survive in the exported
//! file. Nodes are added through an [`Editor`].
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod batch;
mod decoder;
mod editor;
mod encoder_decoder;
mod head;
mod lora;
mod loss;
mod parameters;
mod repair;

pub use batch::FixedBatch;
pub use decoder::{Decoder, DecoderRole, no_decoder};
pub use editor::Editor;
pub use encoder_decoder::changes::{Changes, Fingerprint};
pub use encoder_decoder::{DECODER_TOKENS, is_encoder_decoder, join};
pub use head::channels::with_pixel_classes;
pub use head::detector::{Detector, DetectorLevel};
pub use head::last_layer::LastLayer;
pub use head::layout::{Channels, channels};
pub use head::pool::{Pool, fingerprinted_ops};
pub use head::scikit_learn::class_labels;
pub use head::tail::{Ending, Link, Tail};
pub use head::{Head, WithHead, has_new_head, new_head_weights, with_head};
pub use lora::linear::{Layer, Part, Reach, features_in_first_release, linear_layers};
pub use lora::{Adapter, rows_of};
pub use loss::Arguments;
pub use parameters::DETECTOR_DECODING;
pub use parameters::batch_norm::{BatchNorm, running_statistics};
pub use parameters::quantized::{ByteWeight, byte_weights, dequantized, is_scale};
pub use parameters::sources::wrapper_prefix;
pub use parameters::{find_parameters, role};
pub use repair::constants::{ConstantKind, FloatConstant, float_constants, weights_and_statistics};
pub use repair::{Repair, Repaired, repair, repair_with_constants};
