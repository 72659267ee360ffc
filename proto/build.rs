//! Generates the gRPC code, without protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["fleet.proto", "generator.proto", "decoding.proto"], ["proto"])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), prost::Message::encode_to_vec(&files))?;
    let serialize = "#[derive(serde::Serialize, serde::Deserialize)]";
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .type_attribute("brood.v1.Status", serialize)
        .field_attribute("brood.v1.Status.objective", r#"#[serde(skip_serializing_if = "Option::is_none")]"#)
        .field_attribute("brood.v1.Status.round", r#"#[serde(skip_serializing_if = "Option::is_none")]"#)
        .type_attribute("brood.v1.ObjectiveStatus", serialize)
        .type_attribute("brood.v1.RoundStatus", serialize)
        .type_attribute("brood.v1.WorkerStatus", serialize)
        .type_attribute("brood.v1.WorkerStatus", "#[serde(default)]")
        .compile_fds(files)?;
    Ok(())
}
