//! Generates the gRPC code, without protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["fleet.proto"], ["proto"])?;
    let serialize = "#[derive(serde::Serialize, serde::Deserialize)]";
    tonic_prost_build::configure()
        .bytes(".")
        .type_attribute("brood.v1.Status", serialize)
        .type_attribute("brood.v1.WorkerStatus", serialize)
        .compile_fds(files)?;
    Ok(())
}
