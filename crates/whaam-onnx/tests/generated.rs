//! Keeps `proto/onnx.rs` in step with `proto/onnx.proto`, from which it is generated.
//!
//! A build script could generate it, but then every user would compile a protobuf compiler first.

use std::error::Error;
use std::fs;
use std::path::Path;

#[test]
fn the_protobuf_types_are_current() -> Result<(), Box<dyn Error>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("proto");
    let scratch = tempfile::tempdir()?;

    let descriptors = scratch.path().join("onnx.descriptors");
    let mut compiler = protox::Compiler::new([&folder])?;
    fs::write(&descriptors, compiler.open_file("onnx.proto")?.encode_file_descriptor_set())?;
    buffa_build::Config::new()
        .descriptor_set(descriptors)
        .files(&["onnx.proto"])
        .generate_views(false)
        .generate_with_setters(false)
        .use_bytes_type_in(&[".onnx.TensorProto.raw_data"])
        .out_dir(scratch.path())
        .compile()?;
    let generated = fs::read_to_string(scratch.path().join("onnx.rs"))?;

    let path = folder.join("onnx.rs");
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        fs::write(&path, &generated)?;
    }
    assert!(fs::read_to_string(path)? == generated, "run this test with INSTA_UPDATE=always");
    Ok(())
}
