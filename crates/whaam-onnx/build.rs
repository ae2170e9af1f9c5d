//! Generates the protobuf types, without needing `protoc`.

use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=onnx.proto");
    let descriptors = PathBuf::from(std::env::var("OUT_DIR")?).join("onnx.descriptors");
    let mut compiler = protox::Compiler::new(["."])?;
    std::fs::write(&descriptors, compiler.open_file("onnx.proto")?.encode_file_descriptor_set())?;
    buffa_build::Config::new()
        .descriptor_set(descriptors)
        .files(&["onnx.proto"])
        .generate_views(false)
        .generate_with_setters(false)
        .use_bytes_type_in(&[".onnx.TensorProto.raw_data"])
        .include_file("generated.rs")
        .compile()
}
