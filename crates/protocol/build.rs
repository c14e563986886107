//! Compiles the schema, with no need for `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = protox::compile(["grpc_service.proto"], ["proto"])?;
    files.file.iter_mut().for_each(|file| file.source_code_info = None);
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors"), files.encode_to_vec())?;
    fs::write(out.join("health"), protox::compile(["health.proto"], ["proto"])?.encode_to_vec())?;
    Ok(prost_build::Config::new().bytes(["."]).btree_map(["."]).compile_fds(files)?)
}
