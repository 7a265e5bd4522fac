//! Generates the messages and the service with protox, so that the build needs no protoc.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=muster");
    let public = ["muster/v1/muster.proto", "muster/v1/shm.proto", "muster/v1/admin.proto"];
    let descriptor = PathBuf::from(env::var("OUT_DIR")?).join("descriptor.bin");
    fs::write(descriptor, protox::compile(public, ["."])?.encode_to_vec())?;

    let grpc = env::var_os("CARGO_FEATURE_GRPC").is_some();
    let all =
        protox::compile(public.into_iter().chain(["muster/link/link.proto", "muster/link/handover.proto"]), ["."])?;
    tonic_prost_build::configure()
        .build_client(grpc)
        .build_server(grpc)
        .bytes(".")
        .boxed(".muster.link.Start.terms")
        .compile_fds(all)?;
    Ok(())
}
